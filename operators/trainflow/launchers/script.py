"""The command once, on the first node, as sbatch would run it. It calls srun or mpirun itself."""

from collections.abc import Iterator

from trainflow.agent.protocol.launch import Launch, Process
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.spec.config import Config
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at


class Script(Launcher):
    starts_every_rank = False
    starts_ranks = False
    is_batch_script = True

    def problems(self, model: Model) -> Iterator[Problem]:
        if model.resources.bind_cpus:
            yield at(("resources", "bind_cpus"), "under the script launcher, the script binds its ranks; remove it")

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        # Where only the first node runs an agent, the scheduler lets mpirun reach the others.
        relayed = not launch.placement.first_node_only
        script = Process(0, "rank-0", 0, "command")
        return launch._replace(processes=[script], shims=relayed, mpi_through_agents=relayed)
