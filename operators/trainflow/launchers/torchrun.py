"""PyTorch's torchrun, on every node."""

from trainflow.launchers.tool import Tool
from trainflow.spec.keys.model import Model


class Torchrun(Tool):
    tool_name = "torchrun"
    replaces = r"torchrun|python[\d.]*( -u)? -m torch\.distributed\.(run|launch)"
    owned_options = r"--(nnodes|nproc.per.node|node.rank|master.(addr|port)|standalone|max.restarts|module|run.path)|-m"
    before_shim = ("--no_python",)
    takes_bare_script = True

    def options(self, model: Model) -> list[list[str]]:
        sizes = [f"--nnodes={model.nodes}", f"--nproc_per_node={model.processes_per_node}"]
        rest = ["--master_addr=${MASTER_ADDR}", "--master_port=${MASTER_PORT}", "--max_restarts=0"]
        return [[*sizes, f"--node_rank={node}", *rest] for node in range(model.nodes)]
