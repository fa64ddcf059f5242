"""Checks before each attempt that a purge has taken none of its inputs."""

from __future__ import annotations

import os
import time
from typing import Sequence

from trainflow.agent import trees
from trainflow.agent.checkpoints.reading import written
from trainflow.agent.job.context import Context
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.protocol.replies import InPlace
from trainflow.agent.protocol.requests import SCAN, Disk, request
from trainflow.agent.serve import in_place


def lost(context: Context, disks: Sequence[Disk], is_restart: bool) -> str | None:
    """What is missing, if anything is. Ask before any node's `setup`, which may move files itself."""

    def look() -> str | None:
        return next(filter(None, in_parallel(lambda disk: _lost_on(disk, context, is_restart), disks)), None)

    if (found := look()) and context.cache:
        time.sleep(context.cache)
        return look()
    return found


def _lost_on(disk: Disk, context: Context, is_restart: bool) -> str | None:
    launch, run = context.launch, context.folder.run
    if launch.code != run.code(None) and (path := disk.call(lost_code, run.path, launch.code)):
        return f"{path} is gone since the code was unpacked"
    if launch.trees and (names := disk.call(trees.incomplete, run.root.path, launch.trees)):
        return f"{run.root.tree(names[0])} has lost files on {disk.name} since it was staged"
    for data in launch.restart.data if is_restart and launch.restart else ():
        answer = disk.call(in_place.inspect, data.path, data.selection, by_content=False, listed=False)
        found = answer and InPlace(*answer)
        if not found or (found.files < data.files and found.bytes < data.bytes):
            return f"{data.path} has lost files on {disk.name}"
    return None


@request(SCAN)
def lost_code(run_folder: str, code: str) -> str | None:
    paths = (os.path.join(code, name) for name in written.packed_sizes(RunFolder(run_folder)))
    return next((path for path in paths if not os.path.lexists(path)), None)
