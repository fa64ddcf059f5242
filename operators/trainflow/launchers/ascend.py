"""One rank for each Ascend device, with a rank table, and a copy of the code in a folder of its own."""

from collections.abc import Iterator
from typing import Annotated

from trainflow.agent.protocol.launch import AscendTable, Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.ranks import ranks
from trainflow.spec.config import Config
from trainflow.spec.keys.fields import Line, matching
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.resources import Resources
from trainflow.spec.loading.validation import Problem, at


class Ascend(Launcher):
    rank_table: Line | None = None
    """The rank table's file. Without one, a table is made from each node's hccn.conf."""
    hccn_conf: Line | None = None
    """Where hccn.conf is on each node, if not in /etc."""
    rank_dir: Annotated[Line, matching(r"[\w.-]*\{rank\}[\w.-]*", "give a folder name with {rank} in it")] | None = None
    """The name of each rank's folder in output_dir. The default is rank{rank}."""

    def default_processes(self, resources: Resources) -> int:
        return resources.device_count or 1

    def problems(self, model: Model) -> Iterator[Problem]:
        if model.workdir:
            yield at(("workdir",), "under the ascend launcher each rank starts in its own directory; remove it")

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        common = {
            "RANK_SIZE": str(config.model.world_size),
            "DEVICE_ID": "${DEVICE_ID}",
            "DEVICE_NUM": str(launch.slots),
        }
        common |= dict.fromkeys(("RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH"), "${NODE_DIR}/rank_table.json")
        cwd = f"{folder.run.output}/{self.rank_dir or 'rank{rank}'}"
        processes = [
            each._replace(env={**each.env, "RANK_ID": str(rank), **common}, cwd=cwd.replace("{rank}", str(rank)))
            for rank, each in enumerate(ranks(config.model))
        ]
        table = config.rank_table.model_dump(mode="json") if config.rank_table else None
        return launch._replace(processes=processes, ascend=AscendTable(table, self.hccn_conf or "/etc/hccn.conf"))
