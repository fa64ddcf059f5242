"""Puts an attempt's files on the cluster and submits it. Safe to repeat at any point."""

import posixpath
import time
from collections.abc import Sequence

from trainflow.agent import expiry, files, permissions
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import StopRequest
from trainflow.agent.protocol.layout import CODE_ARCHIVE, Root
from trainflow.agent.serve import archives, storage
from trainflow.artifacts.datasets import list_files
from trainflow.backends.attempt import Attempt
from trainflow.backends.base import Backend
from trainflow.errors import TrainflowError
from trainflow.runs.attempts.plan import plan
from trainflow.runs.attempts.secrets import attempt_secrets
from trainflow.runs.preflight import script_of
from trainflow.runs.results.checkpoints import tell_of_stored
from trainflow.runs.retrying import only_warning, until_reachable
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.tracking.variables import variables
from trainflow.spec.hiding import FOR_LAUNCHING
from trainflow.transport import bundle
from trainflow.transport.remote import Remote

_TIMES_OUT = "times_out_at"


class Purged(TrainflowError):
    """The cluster has lost something that was staged. The next attempt stages it again."""


def trees_of(record: Record) -> list[str]:
    return [part.tree for part in (record.code, record.start_from, *record.data.values()) if part and part.tree]


def remotes_of(backend: Backend, hosts: Sequence[str]) -> list[Remote]:
    """The file systems that a job on `hosts` uses."""
    return [remote for remote in backend.remotes(hosts) if remote.name in hosts] or backend.remotes()


def submit(run: Run, record: Record, entry: AttemptRecord) -> str:
    workspace = run.workspace(entry)
    config = run.with_credentials(workspace.config, FOR_LAUNCHING)
    backend, job = workspace.backend, workspace.job(entry)
    remotes, earlier = remotes_of(backend, job.hosts), record.attempts[: entry.number - 1]
    attempt = Attempt(
        config,
        entry.number,
        entry.code_sha256,
        record.data,
        lambda staged: list_files(remotes[0], config.cluster.root, staged),
        entry.resumed_from or "",
        record.start_from.path if record.start_from else "",
        [each.outcome for each in earlier],
        [each.code_sha256 for each in earlier],
        record.excluded,
        record.environment.key if record.environment else "",
        variables(config, record, run.credentials),
    )
    in_parallel(lambda remote: _lay_out(remote, attempt, record), remotes)
    planned = plan(
        attempt, job.hosts, backend.addresses(job.hosts) if job.nodes + job.spares > 1 and len(job.hosts) != 1 else ()
    )
    texts = planned.files

    def write(remote: Remote) -> None:
        if record.owner:
            remote.write_json(workspace.folder.owner, record.owner, replace=False)
        remote.call(files.write, job.folder.agent, bundle.zipapp(), replace=False)
        for name, text in texts.items():
            remote.write(posixpath.join(job.path, name), text, replace=False)
        if record.checkpoints:
            tell_of_stored(remote, workspace.folder, record.checkpoints)
        if record.airflow.get(_TIMES_OUT):
            _send_expiry(remote, job.path, record)

    in_parallel(write, remotes)
    return backend.submit(job, texts, attempt_secrets(config, run.credentials, planned.launch.placement.ssh))


def expire_at(run: Run, when: float | None) -> None:
    """Have the run's jobs stop themselves when its DAG run times out, since Airflow may not get to stop them."""
    with only_warning("cannot give the job its DAG run's timeout"):
        until_reachable(lambda: _expire_at(run, when))


def _expire_at(run: Run, when: float | None) -> None:
    record = run.read()
    if not when and not record.airflow.get(_TIMES_OUT):
        return
    # A job's request to stop names the owner, so it is sent again for a new one.
    if record.airflow.get(_TIMES_OUT) == when and record.airflow.get("times_out_for") == record.owner:
        return
    told = {_TIMES_OUT: when, "times_out_for": record.owner}
    if (attempt := record.unfinished) and not record.move:
        workspace = run.workspace(attempt)
        for remote in workspace.backend.remotes():
            _send_expiry(remote, workspace.job(attempt).path, record.model_copy(update={"airflow": told}))
    run.update(lambda current: current.airflow.update(told))


def _send_expiry(remote: Remote, folder: str, record: Record) -> None:
    when = record.airflow[_TIMES_OUT]
    reason = StopRequest(cause="cancelled", message="its DAG run's dagrun_timeout has passed", owner=record.owner)
    remote.call(expiry.expire_in, folder, when - time.time() if when else None, reason)


def _lay_out(remote: Remote, attempt: Attempt, record: Record) -> None:
    """Pin the run's inputs, unpack its code, and make the folders that its program expects."""
    config, model, root = attempt.config, attempt.config.model, Root(attempt.config.cluster.root)
    remote.call(permissions.protect_run, root.path, config.run.id)
    for tree in trees_of(record):
        remote.write(posixpath.join(attempt.run.pins, tree), "")
    archive = posixpath.join(root.tree(record.code.tree), posixpath.basename(CODE_ARCHIVE)) if record.code else ""
    if gone := remote.call(storage.missing, [*map(root.tree, trees_of(record)), *filter(None, [archive])]):
        raise Purged(f"{gone[0]} is gone from {remote.name}")
    if record.code:
        remote.call(archives.unpack_once, archive=archive, target=attempt.code, sha256=record.code.sha256)
        copies = [attempt.run.code_archive]
        if model.code and model.code.archive_in_output:
            copies.append(posixpath.join(attempt.run.output, CODE_ARCHIVE))
        remote.call(storage.copy, pairs=[(archive, copy) for copy in copies], older_than=attempt.run.marker)
        script = script_of(config)
        if script and not remote.exists(posixpath.join(attempt.code, script)):
            cure = "check 'code' and 'workdir'"
            raise TrainflowError(f"{config.where('command')}: '{script}' is not in the code package; {cure}")
    remote.call(storage.make_folders, paths=[attempt.code, *attempt.output_folders])
