"""The last collection of a run's checkpoints, and whether they let the run be called a success."""

from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.saves import Candidate, oldest_first
from trainflow.runs.results import checkpoints
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.run import Run

_TRIES = 3


def collect_checkpoints(run: Run, last: AttemptRecord) -> tuple[Inventory, str | None]:
    """Returns what is on the cluster, and why the store lacks the run's last checkpoint or its model, if it does."""
    changed: list[Candidate] = []
    # Repeat until nothing is left to copy: something that outlived the ranks may still be writing.
    for tries_left in range(_TRIES, -1, -1):
        inventory, record = checkpoints.take_inventory(run, last), run.read()
        lacking = [
            save for save in checkpoints.worth_storing(run, inventory) if not checkpoints.is_stored(record, save)
        ]
        if not lacking or not tries_left:
            break
        changed += checkpoints.store(run, inventory, lacking)
    checkpoints.settle(run, inventory, final=True)
    kept = run.read().checkpoints
    for name in set(run.store.names(run.checkpoints)) - {checkpoint.label for checkpoint in kept}:
        run.store.remove(f"{run.checkpoints}/{name}")  # What a killed collection left.
    lost = [save for save in changed if not any(other.order >= save.order for other in kept)]
    if unsteady := [*lacking, *lost]:
        return inventory, (
            f"every rank exited 0, but {unsteady[0].name} changed or vanished while it was being collected; "
            f"stop whatever writes to it, then run 'trainflow collect {run.id}'"
        )
    if not run.read().checkpoint:
        return inventory, _no_checkpoint(inventory)
    if torn := unreplaced_torn(run, inventory):
        return inventory, (
            f"every rank exited 0, but {torn[-1].name or 'the model in output_dir'} is not whole: {torn[-1].flaw}; "
            "have the program finish its saves before it exits, and check that the disk was not full"
        )
    return inventory, None


def unreplaced_torn(run: Run, inventory: Inventory) -> list[Candidate]:
    """Torn saves that would have been the newest checkpoint, or the best or final model."""
    whole, newest = checkpoints.trusted(run.read(), inventory), checkpoints.chosen(run, inventory).newest
    ordered, found = oldest_first([*whole, *inventory.torn]), []
    for place, save in enumerate(ordered):
        if not (isinstance(save, Candidate) and save.flaw) or save.role == "other":
            continue
        later = [other for other in ordered[place + 1 :] if not (isinstance(other, Candidate) and other.flaw)]
        if save.role in ("best", "final"):
            is_replaced = any(other.role == save.role for other in later)
        else:
            is_replaced = any(other is newest for other in later) or (save.role == "state" and not save.wanted)
        found += [] if is_replaced else [save]
    return found


def _no_checkpoint(inventory: Inventory) -> str:
    searched = [area.folder for area in inventory.areas.values() if area.searched]
    start = f"every rank exited 0, but there is no complete checkpoint under {searched[0].path}"
    start += " or the working directory" if len(searched) > 1 else ""
    if inventory.torn:
        return f"{start}: " + "; ".join(f"{save.name}: {save.flaw}" for save in oldest_first(inventory.torn)[-3:])
    if inventory.complete:
        other = oldest_first(inventory.complete)[-1]
        where = f"{inventory.folder_of(other).path}/{other.name}"
        return f"{start}. The program saved {where} ({other.format}), which 'checkpoints' does not describe; correct it"
    if names := sorted(name for folder in searched for name in folder.copies):
        return f"{start}. It holds {', '.join(names[:5])}; describe your layout with checkpoints.pattern"
    cure = "correct" if inventory.search.path else "set"
    return f"{start}; have the program save to {{{{ output_dir }}}}, or {cure} checkpoints.path"
