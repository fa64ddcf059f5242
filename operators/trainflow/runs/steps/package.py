"""Packs a run's code, and puts it on its cluster. `send_code` also works without a run, for a hand-written DAG."""

import hashlib
import posixpath

from trainflow.agent.protocol.layout import CODE_ARCHIVE
from trainflow.artifacts.code import Packaged, build_package
from trainflow.artifacts.sources import in_memory
from trainflow.artifacts.upload import agree_on_name, upload
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.humanize import counted, human_size
from trainflow.runs.retrying import STAGING_SECONDS, until_reachable
from trainflow.runs.state.run import Run
from trainflow.runs.steps.stage import Stager, is_fixed
from trainflow.transport.remote import Remote
from trainflow.transport.spares import on_enough


def package_code(run: Run) -> Packaged | None:
    if is_fixed(run):
        return run.read().code
    return run.set(code=code_on_cluster(run)).code


def code_on_cluster(run: Run) -> Packaged | None:
    """Packs it anew, unless the run is to use the package that it was opened with."""
    record, stager = run.read(), Stager.of(run)
    if record.code and (record.rerun_of or not record.code.tree):
        return record.code.model_copy(update={"tree": send_archive(stager, stored_code(run, record.code))})
    return send_code(stager, run)


def stored_code(run: Run, code: Packaged) -> bytes:
    archive = run.store.read(path := f"{run.path}/{CODE_ARCHIVE}")
    if archive is None or hashlib.sha256(archive).hexdigest() != code.sha256:
        raise TrainflowError(
            f"{run.store.url(path)} is {'damaged' if archive else 'missing'}; restore it from a backup"
        )
    return archive


def send_code(stager: Stager, run: Run | None = None) -> Packaged | None:
    config = stager.config
    if not (code := config.model.code):
        log.info("the model has no 'code'")
        return None
    try:
        data, summary = until_reachable(lambda: build_package(code), STAGING_SECONDS)
    except TrainflowError as error:
        raise TrainflowError(f"{config.where('code')}: {error}") from None
    tree = send_archive(stager, data)
    if run:
        run.store.write(f"{run.path}/{CODE_ARCHIVE}", data)
    commit = f", commit {summary.git_commit[:8]}" if summary.git_commit else ""
    commit += " with uncommitted changes" if commit and summary.dirty else ""
    log.info("model.zip: %s, %s%s", counted(summary.files, "file"), human_size(summary.bytes), commit)
    return summary.model_copy(update={"tree": tree})


def send_archive(stager: Stager, data: bytes) -> str:
    """Returns the name of its tree."""
    source, root = in_memory(posixpath.basename(CODE_ARCHIVE), data), stager.config.cluster.root

    def to(remote: Remote) -> tuple[Remote, str]:
        return remote, upload(remote, root, source, "code", stager.pins)[0]["tree"]

    def to_all() -> str:
        return agree_on_name(dict(on_enough(to, stager.remotes(), stager.needed)), root, stager.pins)

    return until_reachable(to_all, STAGING_SECONDS)
