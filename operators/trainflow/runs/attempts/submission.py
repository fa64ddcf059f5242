"""Puts an attempt's files on the cluster and submits it. Safe to repeat at any point."""

import posixpath

from trainflow.agent import files
from trainflow.agent.protocol.layout import CODE_ARCHIVE, Root
from trainflow.agent.serve import archives, storage
from trainflow.artifacts.datasets import list_files
from trainflow.backends.attempt import Attempt
from trainflow.errors import TrainflowError
from trainflow.runs.attempts.plan import plan
from trainflow.runs.attempts.secrets import attempt_secrets
from trainflow.runs.preflight import script_of
from trainflow.runs.state.record import AttemptRecord, Record
from trainflow.runs.state.run import Run
from trainflow.transport import bundle
from trainflow.transport.remote import Remote, in_parallel


def trees_of(record: Record) -> list[str]:
    return [part.tree for part in (record.code, record.start_from, *record.data.values()) if part and part.tree]


def submit(run: Run, record: Record, entry: AttemptRecord) -> str:
    workspace = run.workspace(entry)
    config, backend, job = workspace.config, workspace.backend, workspace.job(entry)
    remotes = [remote for remote in backend.remotes(job.hosts) if remote.name in job.hosts] or backend.remotes()
    attempt = Attempt(
        config,
        entry.number,
        entry.code_sha256,
        record.data,
        lambda staged: list_files(remotes[0], config.cluster.root, staged),
        entry.resumed_from or "",
        record.start_from.path if record.start_from else "",
    )
    in_parallel(lambda remote: _lay_out(remote, attempt, record), remotes)
    planned = plan(attempt, job.hosts, backend.addresses(job.hosts) if job.nodes > 1 else ())
    texts = planned.files

    def write(remote: Remote) -> None:
        if record.owner:
            remote.write_json(workspace.folder.owner, record.owner, replace=False)
        remote.call(files.write, job.folder.agent, bundle.zipapp(), replace=False)
        for name, text in texts.items():
            remote.write(posixpath.join(job.path, name), text, replace=False)

    in_parallel(write, remotes)
    return backend.submit(job, texts, attempt_secrets(config, run.credentials, planned.launch.placement.ssh))


def _lay_out(remote: Remote, attempt: Attempt, record: Record) -> None:
    """Pin the run's inputs, unpack its code, and make the folders that its program expects."""
    config, model, root = attempt.config, attempt.config.model, Root(attempt.config.cluster.root)
    for tree in trees_of(record):
        remote.write(posixpath.join(attempt.run.pins, tree), "")
    if gone := remote.call(storage.missing, [root.tree(tree) for tree in trees_of(record)]):
        raise TrainflowError(f"{gone[0]} is gone from {remote.name}; clear the tasks that stage the data and the code")
    if record.code:
        archive = posixpath.join(root.tree(record.code.tree), posixpath.basename(CODE_ARCHIVE))
        remote.call(archives.unpack_once, archive=archive, target=attempt.code)
        copies = [attempt.run.code_archive]
        if model.code and model.code.archive_in_output:
            copies.append(posixpath.join(attempt.run.output, CODE_ARCHIVE))
        remote.call(storage.copy, pairs=[(archive, copy) for copy in copies], older_than=attempt.run.marker)
        script = script_of(config)
        if script and not remote.exists(posixpath.join(attempt.code, script)):
            cure = "check 'code' and 'workdir'"
            raise TrainflowError(f"{config.where('command')}: '{script}' is not in the code package; {cure}")
    remote.call(storage.make_folders, paths=[attempt.code, *attempt.output_folders])
