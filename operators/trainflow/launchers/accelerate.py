"""Hugging Face's `accelerate launch`, on every node. It turns its options and configuration file into variables."""

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.tool import Tool
from trainflow.spec.config import Config
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.resources import Resources

_ON_CPUS = "ACCELERATE_USE_CPU"


class Accelerate(Tool):
    tool_name = "accelerate"
    replaces = r"accelerate[ -]launch|python[\d.]* -m accelerate\.commands\.launch"
    owned_options = (
        r"--(num.(processes|machines)|machine.rank|main.process.(ip|port)|rdzv.backend|max.restarts|module"
        r"|deepspeed.multinode.launcher|mpirun.hostfile)|-m"
    )
    before_shim = ("--no_python",)
    takes_bare_script = True

    def default_processes(self, resources: Resources) -> int:
        return resources.device_count or 1

    def options(self, model: Model) -> list[list[str]]:
        sizes = [f"--num_machines={model.nodes}", f"--num_processes={model.world_size}"]
        master = ["--main_process_ip=${MASTER_ADDR}", "--main_process_port=${MASTER_PORT}", "--rdzv_backend=static"]
        rest = ["--max_restarts=0", "--deepspeed_multinode_launcher=standard"]
        return [["launch", *sizes, f"--machine_rank={node}", *master, *rest] for node in range(model.nodes)]

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        # Unless it finds several GPUs, the tool starts one process on a node, however many it was asked for.
        launch = super().configure(launch, config, folder)._replace(shim_may_have_no_rank=True)
        if config.model.resources.devices or config.model.world_size == 1:
            return launch
        # Ranks that find no device join one group only if they are told to use CPUs.
        processes = [each._replace(env={**each.env, _ON_CPUS: "true"}) for each in launch.processes]
        return launch._replace(processes=processes, taken_from_tool=rf"(?!{_ON_CPUS}$).*")
