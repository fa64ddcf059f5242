"""Puts back what a purge has taken of a run's inputs, so that no attempt trains on a part of them."""

from collections.abc import Sequence

from trainflow.agent import trees
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import CODE_ARCHIVE
from trainflow.agent.serve import in_place
from trainflow.artifacts import made
from trainflow.artifacts.datasets import Staged
from trainflow.artifacts.patterns import rules
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.attempts.submission import remotes_of, trees_of
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps import package, stage
from trainflow.spec.config import Config, step_task
from trainflow.transport.remote import Remote


def restore_inputs(run: Run, record: Record, hosts: Sequence[str]) -> bool:
    """Returns whether anything was staged again. A first attempt's files were checked just now, by staging."""
    check_made(run.config, record)
    remotes, root, is_relaunch = remotes_of(run.workspace().backend, hosts), run.config.cluster.root, record.attempts
    for name, staged in record.data.items() if is_relaunch else ():
        if staged.path and not staged.tree:
            _check_in_place(run, remotes, name, staged)
    names = trees_of(record)
    found = in_parallel(lambda remote: remote.call(trees.incomplete, root, names, bool(is_relaunch)), remotes)
    lost = set().union(*found)
    for name, staged in record.data.items():
        if staged.tree in lost and not staged.key:
            run.set(data={**run.read().data, name: _stage_again(run, record, name)})
    for name, staged in record.data.items():
        if lost and staged.key:  # It may name files of a dataset that was lost, which recalling it puts back.
            run.set(data={**run.read().data, name: _recall_again(run, name, staged, staged.tree in lost)})
    if record.start_from and record.start_from.tree in lost:
        stage.stage_warm_start(run)
    if record.code and record.code.tree in lost:
        if not (archive := run.store.read(f"{run.path}/{CODE_ARCHIVE}")):
            raise TrainflowError("the code is gone from the cluster; clear the task that packages it")
        log.warning("the code is gone from the cluster, so it is sent again")
        run.set(code=record.code.model_copy(update={"tree": package.send_archive(stage.Stager.of(run), archive)}))
    return bool(lost)


def check_made(config: Config, record: Record) -> None:
    if lacking := [name for name in config.made if name not in record.data]:
        raise TrainflowError(f"the dataset '{lacking[0]}' has not been made; clear '{step_task(lacking[0])}'")


def output_of_step(run: Run, key: str) -> made.Output:
    return made.Output(run.config.cluster.root, key, run.workspace().folder.pins, trees_of(run.read()))


def recall_made(run: Run, key: str) -> Staged | None:
    """What a preprocessing step made, pinned for this run on every host."""
    needed = stage.Stager(run.config, run.credentials).needed
    return output_of_step(run, key).recall(run.workspace().backend.remotes(), needed)


def _recall_again(run: Run, name: str, staged: Staged, is_lost: bool) -> Staged:
    again = recall_made(run, staged.key or "")
    if again and again.sha256 == staged.sha256:
        return again
    if again and not is_lost:  # Another run has made it anew since.
        return staged
    raise TrainflowError(
        f"the cluster has lost files of the dataset '{name}'; clear '{step_task(name)}' to make it again"
    )


def _stage_again(run: Run, record: Record, name: str) -> Staged:
    stager, problem = stage.Stager.of(run), f"{run.config.where(f'data.{name}')}: the cluster has lost files of it"
    dataset = stager.config.model.data[name]
    if dataset.in_place:  # A hand-written DAG staged it, and the run does not know from where.
        raise TrainflowError(f"{problem}; clear the task that stages it")
    log.warning("%s, so it is staged again", problem)
    staged = stager.dataset(name, record.data[name].pinning(dataset), record.inputs.get(name))
    if staged.sha256 != record.data[name].sha256:
        raise TrainflowError(f"{problem}, and its source has changed; clear 'stage_data' to go on with the new data")
    return staged


def _check_in_place(run: Run, remotes: Sequence[Remote], name: str, staged: Staged) -> None:
    for remote in remotes:
        found = remote.call(in_place.inspect, staged.path, rules(*staged.select), by_content=False, listed=False)
        if not found or (found.files < staged.files and found.bytes < staged.bytes):
            problem = f"{staged.path} has {found.files if found else 0} of its {staged.files} files on {remote.name}"
            cure = "restore them, or clear 'stage_data' to go on with those that are left"
            raise TrainflowError(f"{run.config.where(f'data.{name}')}: {problem}; {cure}")
