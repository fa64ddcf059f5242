"""`move`: a person sends a run to another cluster. The run's own task does the work; this notes it and wakes that."""

from collections.abc import Iterator

from trainflow.agent.serve import storage
from trainflow.errors import ConfigError, TrainflowError, Unreachable
from trainflow.runs import preflight
from trainflow.runs.attempts.claims import outer_folders
from trainflow.runs.attempts.watch import request_cancel
from trainflow.runs.moves.abandoned import shares_folder
from trainflow.runs.moves.leaving import farewell
from trainflow.runs.moves.making import stay
from trainflow.runs.retrying import BLIP_SECONDS, until_reachable
from trainflow.runs.state.parts import AttemptRecord, Move
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, Workspace
from trainflow.runs.steps.prepare import admit
from trainflow.spec.config import Config
from trainflow.spec.hiding import HIDDEN
from trainflow.spec.loading.project import Project

_REASON = "'trainflow move' was run"


def ask_to_move(run: Run, cluster: str, project: Project, abandon: bool = False) -> Iterator[str]:
    """Yields what to tell the person."""
    record = run.read()
    _check_movable(run, record)
    if record.trials is None and cluster == record.cluster:
        if not record.move:
            raise ConfigError(f"{run.id} is on {cluster} already; name another cluster")
        stay(run, record.move, "its move was called off")
        yield f"{run.id} goes on at {cluster}"
        return
    try:
        admit(run, target := _config_on(run, cluster, project))
    except ConfigError:
        raise
    except TrainflowError as error:
        raise TrainflowError(f"{cluster} does not take the run, which was left as it is: {error}") from None
    if record.trials is None:
        yield from _ask(run, target, abandon)
        return
    is_silent = abandon or bool(_silence(run))
    run.set(move=Move(source=record.cluster, to=cluster, why="asked", reason=_REASON, abandons=is_silent))
    yield f"the later trials of {run.id} will run on {cluster}"
    for trial in run.opened_children():
        if (own := trial.read()).state == "running" and own.cluster != cluster and not own.trained:
            yield from _ask(trial, _config_on(trial, cluster, project), abandon)


def _check_movable(run: Run, record: Record) -> None:
    if run.config.stage:
        raise ConfigError(f"{run.id} is a stage; move its run, {record.parent}")
    if record.state in ("succeeded", "skipped", "pruned") or (record.trained and not record.verified):
        raise TrainflowError(f"{run.id} has nothing left to do on a cluster, other than being collected")
    if not run.config.places.get("", "").rpartition(":")[0].endswith((".yaml", ".yml")):
        raise TrainflowError(f"{run.id} is of a hand-written DAG, whose other tasks know only {record.cluster}")


def _config_on(run: Run, cluster: str, project: Project) -> Config:
    if cluster == run.config.model.cluster or cluster in run.config.others:
        return run.config.on(cluster)
    project.cluster(cluster)
    params = {name: value for name, value in run.config.params.items() if HIDDEN not in str(value)}
    config = project.model(run.model).preview({**params, "cluster": cluster}).model_copy(update={"run": run.config.run})
    preflight.check(config)
    return config


def _ask(run: Run, target: Config, abandon: bool) -> Iterator[str]:
    silence, source, cluster = _silence(run), run.config.model.cluster, target.model.cluster
    move = Move(source=source, to=cluster, why="asked", reason=_REASON, abandons=abandon or bool(silence))
    if silence and run.read().unfinished:
        _check_apart(run, Workspace(target, run.credentials))
    # First the record, so that no further job starts. A stage's says that it need not wait for its cluster.
    family = [run, *(child for child in run.opened_children() if not child.read().collected)]
    records = [each.set(move=move) for each in family]
    for each, record in zip(family, records, strict=True):
        if (attempt := record.unfinished) and not silence:
            workspace = each.workspace(attempt)
            request_cancel(workspace.backend, workspace.job(attempt), farewell(move), moves=True)
    if move.abandons:
        start = f"{records[0].checkpoint.name}, the newest in the store" if records[0].checkpoint else "the beginning"
        yield (
            f"{source} does not answer ({silence}), so " * bool(silence) + f"{run.id} goes on at {cluster} from {start}"
        )
        if job := next(filter(None, (record.live_job for record in records)), None):
            yield f"job {job} may still be running; it is stopped once {source} answers, and its output is not used"
    else:
        yield f"{run.id} is moving from {source} to {cluster}; 'trainflow runs {run.model}' shows when it has left"
    if records[0].state != "running":
        yield f"its state is {records[0].state}, so it moves when you clear the task that ended it"


def _check_apart(run: Run, target: Workspace) -> None:
    """A job that cannot be stopped must not save where the next one does."""
    source, began = run.config.model.cluster, run.read().started_at.timestamp()
    for path in set(outer_folders(run.workspace())) & set(outer_folders(target)):
        stamps = target.backend.remotes()[0].call(storage.survey, path).values()
        if any(stamp.modified / 1e9 > began for stamp in stamps) and not shares_folder(target, source):
            problem = (
                f"{source} does not answer, and its job saves in {path}, which {target.config.model.cluster} uses too"
            )
            raise TrainflowError(f"{problem}; wait until it answers, or name a cluster with another checkpoints.path")


def _silence(run: Run) -> str | None:
    """Why the run's job, or else its cluster, cannot be seen."""

    def look() -> None:
        workspace, attempt = run.workspace(), run.read().unfinished
        try:
            workspace.backend.remotes(attempt.hosts_with_files[:1] if attempt else ())[0].exists(workspace.folder.path)
            if attempt or workspace.backend.known_hosts() is None:
                workspace.backend.observe(workspace.job(attempt or AttemptRecord(number=0)))
        except TrainflowError as error:
            raise Unreachable(str(error)) from None

    try:
        until_reachable(look, BLIP_SECONDS)
    except Unreachable as error:
        return str(error.__cause__ or error)
    return None
