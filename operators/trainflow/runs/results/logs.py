"""Copies what a run's attempts printed, and what was submitted for them, from one cluster to the store."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.serve import storage
from trainflow.artifacts.download import Vanished, download
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.run import Run
from trainflow.transport.remote import Remote

_LOG = re.compile(r"logs/.+|[^/]+\.(log|out|sbatch|yaml)")


def collect_logs(
    run: Run, remotes: Sequence[Remote], attempt: AttemptRecord | None = None, place: RunFolder | None = None
) -> None:
    """From the cluster of `attempt`, or else of the last one. `remotes` are that cluster's, or see it at `place`."""
    attempts = run.read().attempts
    attempt = attempt or attempts[-1]
    folder = (place or run.workspace(attempt).folder).attempts
    # An abandoned job may have gone on to attempts of its own, whose numbers the run has used elsewhere.
    own = {str(each.number): each for each in attempts if each.cluster == attempt.cluster}
    for remote in remotes:
        for name, (size, *_) in remote.call(storage.survey, folder=folder).items():
            number, _, rest = name.partition("/")
            if size and _LOG.fullmatch(rest) and number in own:
                suffix = "-abandoned" if own[number].abandoned else ""
                target = f"{run.path}/logs/attempt-{number}{suffix}/{posixpath.basename(rest)}"
                with contextlib.suppress(Vanished):
                    download(remote, posixpath.join(folder, name), size, run.store, target)
