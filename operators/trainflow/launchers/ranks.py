"""The default launcher. It starts the command once for each rank, with the variables that PyTorch reads."""

from collections.abc import Iterator

from trainflow.agent.protocol.launch import Launch, Process
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.spec.config import Config
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model

MASTER = {"MASTER_ADDR": "${MASTER_ADDR}", "MASTER_PORT": "${MASTER_PORT}"}


class Ranks(Launcher):
    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        return launch._replace(processes=list(ranks(config.model)))


def ranks(model: Model, started_by: str | None = None) -> Iterator[Process]:
    sizes = {"WORLD_SIZE": str(model.world_size), "LOCAL_WORLD_SIZE": str(model.processes_per_node)}
    for rank in range(model.world_size):
        node, local = divmod(rank, model.processes_per_node)
        env = {"RANK": str(rank), "LOCAL_RANK": str(local), "GROUP_RANK": str(node), **sizes, **MASTER}
        yield Process(node, f"rank-{rank}", rank, "command", env=env, started_by=started_by)
