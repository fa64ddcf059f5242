"""MindSpore's msrun, on every node."""

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.tool import Tool
from trainflow.spec.config import Config
from trainflow.spec.keys.model import Model


class Msrun(Tool):
    tool_name = "msrun"
    replaces = "msrun"
    owned_options = r"--((local_)?worker_num|master_(addr|port)|node_rank|join)"
    rank_variables = ("MS_NODE_ID",)
    # msrun can only start Python, so Python starts the shim.
    before_shim = ("python", "-ISc", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])")
    takes_bare_script = True

    def options(self, model: Model) -> list[list[str]]:
        sizes = [f"--worker_num={model.world_size}", f"--local_worker_num={model.processes_per_node}"]
        master = ["--master_addr=${MASTER_ADDR}", "--master_port=${MASTER_PORT}"]
        rest = ["--join=True", "--log_dir=${NODE_DIR}/msrun"]
        return [[*sizes, f"--node_rank={node}", *master, *rest] for node in range(model.nodes)]

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        return super().configure(launch, config, folder)._replace(scheduler_variables={"MS_ROLE": "MS_SCHED"})
