"""mpirun, on the first node. The agent adds the hostfile, whose form depends on which MPI `setup` has loaded."""

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.tool import Tool
from trainflow.spec.config import Config
from trainflow.spec.keys.model import Model


class Mpi(Tool):
    tool_name = "mpirun"
    replaces = r"mpi(run|exec)(\.\w+)?|orterun|horovodrun"
    owned_options = r"--?(np?|c|hostfile|machinefile|H|hosts?|f)"
    rank_variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")

    def options(self, model: Model) -> list[list[str]]:
        return [["-np", str(model.world_size)]]

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        return super().configure(launch, config, folder)._replace(mpi_through_agents=True)
