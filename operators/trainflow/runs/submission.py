"""Puts an attempt's files on the cluster and submits it. Safe to repeat at any point."""

import json
import posixpath

from trainflow.agent.layout import CODE_ARCHIVE, Root
from trainflow.artifacts.datasets import list_files
from trainflow.errors import TrainflowError
from trainflow.launchers.attempt import Attempt
from trainflow.runs.plan import plan
from trainflow.runs.preflight import script_of
from trainflow.runs.record import AttemptRecord, Record
from trainflow.runs.run import Run
from trainflow.runs.secrets import attempt_secrets
from trainflow.transport import bundle
from trainflow.transport.host import Host, in_parallel


def trees_of(record: Record) -> list[str]:
    return [part.tree for part in (record.code, record.start_from, *record.data.values()) if part and part.tree]


def submit(run: Run, record: Record, entry: AttemptRecord) -> str:
    config, backend, job = run.config, run.backend, run.job(entry)
    hosts = [host for host in backend.hosts(job.hosts) if host.name in job.hosts] or backend.hosts()
    attempt = Attempt(
        config,
        entry.number,
        entry.code_sha256,
        record.data,
        lambda staged: list_files(hosts[0], config.cluster.root, staged),
        entry.resumed_from or "",
        record.start_from.path if record.start_from else "",
    )
    in_parallel(lambda host: _lay_out(host, attempt, record), hosts)
    planned = plan(attempt, job.hosts, backend.addresses(job.hosts) if job.nodes > 1 else ())
    files = planned.files

    def write(host: Host) -> None:
        host.write(run.folder.owner, json.dumps(record.owner), replace=False)
        host.write(job.folder.agent, bundle.zipapp(), replace=False)
        for name, text in files.items():
            host.write(posixpath.join(job.path, name), text, replace=False)

    in_parallel(write, hosts)
    return backend.submit(job, files, attempt_secrets(config, run.credentials, planned.launch.placement.ssh))


def _lay_out(host: Host, attempt: Attempt, record: Record) -> None:
    """Pin the run's inputs, unpack its code, and make the folders that its program expects."""
    config, model, root = attempt.config, attempt.config.model, Root(attempt.config.cluster.root)
    for tree in trees_of(record):
        host.write(posixpath.join(attempt.run.pins, tree), "")
    if gone := host.missing([root.tree(tree) for tree in trees_of(record)]):
        raise TrainflowError(f"{gone[0]} is gone from {host.name}; clear the tasks that stage the data and the code")
    if record.code:
        archive = posixpath.join(root.tree(record.code.tree), posixpath.basename(CODE_ARCHIVE))
        host.call("archives.unpack_once", archive=archive, target=attempt.code)
        copies = [attempt.run.code_archive]
        if model.code and model.code.archive_in_output:
            copies.append(posixpath.join(attempt.run.output, CODE_ARCHIVE))
        host.call("requests.copy", pairs=[(archive, copy) for copy in copies], older_than=attempt.run.marker)
        if (script := script_of(config)) and not host.exists(posixpath.join(attempt.code, script)):
            raise TrainflowError(
                f"{config.where('command')}: '{script}' is not in the code package; check 'code' and 'workdir'"
            )
    host.call("requests.make_folders", paths=[attempt.code, *attempt.output_folders])
