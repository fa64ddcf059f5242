"""Gives a resume or a rerun the inputs that the earlier run had, and notices data that has changed since."""

from trainflow.artifacts.datasets import Staged
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.inputs import RESUME_POINT, WARM_START
from trainflow.runs.state.parts import InputCheckpoint
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run


def earlier_run(run: Run) -> Run | None:
    record = run.read()
    return run.sibling(run_id) if (run_id := record.rerun_of or record.resume_of) else None


def _described_alike(run: Run, earlier: Run) -> list[str]:
    """By the record, since a worker's own configuration may name its own checkout."""
    config = run.frozen(run.read().config)
    before = earlier.config.on(config.model.cluster).model.data
    return [name for name, dataset in config.model.data.items() if before.get(name) == dataset]


def kept_inputs(run: Run) -> dict[str, InputCheckpoint | None]:
    """What is not chosen anew, since `best` and `latest` may have moved. None where the earlier run found nothing."""
    if not (earlier := earlier_run(run)):
        return {}
    before, names = earlier.read(), _described_alike(run, earlier)
    names += [WARM_START] if run.config.model.start_from == earlier.config.model.start_from else []
    resumed = InputCheckpoint(**earlier.reference, checkpoint=before.checkpoint)
    point = before.inputs.get(RESUME_POINT) if run.read().rerun_of else resumed
    return {name: before.inputs.get(name) for name in names} | {RESUME_POINT: point}


def earlier_data(run: Run) -> dict[str, Staged]:
    if not (earlier := earlier_run(run)):
        return {}
    data = earlier.read().data
    return {name: data[name] for name in _described_alike(run, earlier) if name in data}


def check_data(run: Run, record: Record) -> None:
    """Stops a rerun whose data has changed, unless a person asked for other data. Any other change is a warning."""
    if not (earlier := earlier_run(run)):
        return
    before, alike = earlier.read(), _described_alike(run, earlier)
    for name, dataset in run.config.model.data.items():
        old, new = before.data.get(name), record.data.get(name)
        if not (old and new) or old.sha256 == new.sha256:
            continue
        change = f"{run.config.where(f'data.{name}')} has changed since run {earlier.id}"
        change += f" ({_described(old)} then, {_described(new)} now)"
        # Data in place is known by its files' times, which differ between clusters.
        is_comparable = not dataset.in_place or dataset.sha256 or before.cluster == record.cluster
        if record.rerun_of and name in alike and is_comparable:
            raise TrainflowError(f"{change}; put it back, or train on the new data with 'trainflow run {run.model}'")
        log.warning("%s", change)


def _described(staged: Staged) -> str:
    return f"SHA-256 {staged.sha256[:12]}" if staged.sha256 else "absent"
