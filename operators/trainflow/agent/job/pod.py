"""The first process of a Kubernetes pod: waits for the other pods, runs the node, and then ends any sidecars."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import Collection, Sequence

from trainflow.agent import expiry, files
from trainflow.agent.job import keeper, link
from trainflow.agent.protocol import pods
from trainflow.agent.protocol.layout import AttemptFolder

_FILES_ALONE_SECONDS = 5


def main(arguments: list[str]) -> int:
    """`ATTEMPT_FOLDER FIRST_INDEX`, as for the keeper."""
    try:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        attempt = AttemptFolder(arguments[0])
        launch = keeper.read_launch(attempt)
        if len(launch.placement.hosts) > 1:
            index = int(arguments[1]) + int(os.environ[launch.placement.index_variable])
            _await_peers(attempt, index, launch.placement.hosts, launch.agents)
        return keeper.main(arguments)
    finally:
        with contextlib.suppress(OSError), open(pods.EXIT_FILE, "wb") as file:
            file.write(os.urandom(2 * pods.EXIT_VOLUME_BYTES))


def _await_peers(attempt: AttemptFolder, index: int, hosts: Sequence[str], needed: int) -> None:
    """Pods get their nodes one by one. The controller limits that wait, and `start_timeout` counts from its end.

    With spares, the first pod and any others that make up the `needed` number are enough.
    """

    def are_enough(indices: Collection[str]) -> bool:
        return "0" in indices and len(set(indices) & set(map(str, range(len(hosts))))) >= needed

    folder, began = os.path.join(attempt.path, "arrived"), time.monotonic()
    mark = os.path.join(folder, str(index))
    while (waited := time.monotonic() - began) < pods.ROOM_SECONDS:
        with contextlib.suppress(OSError):
            files.write(mark, b"", replace=False)
            expiry.enforce(attempt)
            if are_enough(files.names(folder)) or os.path.exists(attempt.stop):
                return
            # A network file system may hide new files for a minute. A pod's name resolves once it has a node.
            if waited > _FILES_ALONE_SECONDS and are_enough(
                [str(n) for n, host in enumerate(hosts) if link.resolves(host)]
            ):
                return
        time.sleep(min(0.05 + waited / 20, 3))
