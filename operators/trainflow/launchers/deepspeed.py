"""Ranks with the variables and the argument that the `deepspeed` command gives them.

That command itself is not used, since it replaces the devices that the cluster has assigned with its own numbering.
"""

import re

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.ranks import ranks
from trainflow.spec.config import Config
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.resources import Resources

_PROGRAM = re.compile(r"\A\s*(\w+=\S* +|exec +)*\S*python[\d.]*( +-[uOB]+)* +(-m +[\w.]+|\S+\.py)(?=\s|$)")


class Deepspeed(Launcher):
    replaces = "deepspeed"
    takes_bare_script = True

    no_local_rank: bool = False
    """Do not give the program the argument --local_rank, as with the option of that name."""

    def default_processes(self, resources: Resources) -> int:
        return resources.device_count or 1

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        sizes = {"CROSS_SIZE": str(config.model.nodes), "LOCAL_SIZE": str(launch.slots)}
        processes = [
            each._replace(env={**each.env, **sizes, "CROSS_RANK": str(each.node)}) for each in ranks(config.model)
        ]
        return launch._replace(processes=processes)

    def edit(self, script: str) -> str:
        """Only a script that starts with the call of Python. A longer one passes the argument itself."""
        if self.no_local_rank or "--local_rank" in script:
            return script
        return _PROGRAM.sub(r'\g<0> --local_rank="$LOCAL_RANK"', script)
