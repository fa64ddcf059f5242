"""Takes a run off its cluster: no job is left, and the store has what the next attempt needs."""

from trainflow.errors import Unreachable
from trainflow.runs.attempts import ending
from trainflow.runs.moves.abandoned import abandon
from trainflow.runs.results import checkpoints
from trainflow.runs.results.logs import collect_logs
from trainflow.runs.results.metrics import collect_metrics
from trainflow.runs.results.outputs import collect_outputs
from trainflow.runs.results.side_files import collect_side_files
from trainflow.runs.stages import lifecycle
from trainflow.runs.state.parts import Move
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run


def farewell(move: Move) -> str:
    return f"the run moves to {move.to}: {move.reason}"


def leave(run: Run, move: Move) -> list[str]:
    """Returns warnings of what stays behind."""
    for task, stage in run.children().items():
        if stage.exists() and not stage.read().collected:
            _end_stage(run, stage, move)
            lifecycle.discard(run, task, farewell(move))
    record = run.read()
    if not record.attempts or record.has_left or record.trained or record.attempts[-1].logs_stored:
        return []
    if move.abandons:
        abandon(run, f"{farewell(move)}, without word from {move.source}")
    elif move.why != "unreachable" and not ending.stop(run, farewell(move), moves=True).trained:
        return [f"on {move.source}, {warning}" for warning in _store_everything(run)]
    return []


def _end_stage(run: Run, stage: Run, move: Move) -> None:
    """Apart from collecting it, which would wait for a silent cluster without end."""
    record = stage.set(state="cancelled", error=farewell(move))
    if record.attempts and (move.abandons or (move.why == "unreachable" and not record.unfinished)):
        run.set(abandoned_stages=list(dict.fromkeys([*run.read().abandoned_stages, stage.id])))
        abandon(stage, farewell(move))
    else:
        ending.stop(stage, farewell(move), moves=True)


def _store_everything(run: Run) -> list[str]:
    last = run.read().attempts[-1]
    remotes, folder = checkpoints.remotes_after(run, last), run.workspace(last).folder
    inventory = checkpoints.take_inventory(run, last)
    saves = checkpoints.worth_storing(run, inventory) if run.config.model.checkpoints else []
    if changed := checkpoints.store(run, inventory, saves):
        raise Unreachable(f"{changed[0].name} is still changing")
    collect_outputs(run, remotes, folder, is_final=False)
    warnings = collect_side_files(run, inventory, run.config.cluster) + collect_metrics(run, remotes)
    collect_logs(run, remotes)
    for remote in remotes:
        remote.write(folder.collected, "")

    def note(record: Record) -> None:
        for attempt in record.attempts:
            attempt.logs_stored |= attempt.cluster == last.cluster

    run.update(note)
    return warnings
