"""The command once on each node, for programs that start their own ranks."""

from trainflow.agent.protocol.launch import Launch, Process
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.ranks import MASTER
from trainflow.spec.config import Config
from trainflow.spec.keys.fields import Command, Line
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.resources import NodeResources


class Nodes(Launcher):
    starts_every_rank = False
    starts_ranks = False

    hostfile_path: Line | None = None
    """Where each node finds the list of nodes, as JSON, if the program expects it at a fixed path."""
    worker_command: Command | None = None
    """What every node but the first runs, if not `command`."""
    worker_resources: NodeResources | None = None
    """The resources of every node but the first, where they differ from `resources`."""
    stop_workers: bool = False
    """End the job as a success when the first node's command exits 0."""
    ssh: bool = False
    """On Kubernetes, let the pods log in to each other with ssh."""

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        processes = []
        for node in range(config.model.nodes):
            command = "worker_command" if node and self.worker_command else "command"
            env = {"NODE_NUM": str(config.model.nodes), "NODE_RANK": str(node), **MASTER}
            processes.append(Process(node, f"rank-{node}", node, command, env=env))
        return launch._replace(processes=processes, stop_workers=self.stop_workers, hostfile_is_json=True)
