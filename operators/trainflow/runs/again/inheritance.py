"""Hands a resumed run the checkpoints, files and curves of the earlier one, as if it were that run's next attempt.

It gets copies in the store, so that nothing that it does later can touch the earlier run's files.
"""

import io
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trainflow.agent.checkpoints.areas import Folder
from trainflow.agent.checkpoints.saves import Stored, choose
from trainflow.agent.processes import in_parallel
from trainflow.artifacts.checkpoints import as_source
from trainflow.artifacts.search import goal_of
from trainflow.errors import TrainflowError
from trainflow.runs.attempts.submission import remotes_of
from trainflow.runs.inputs import RESUME_POINT
from trainflow.runs.results.checkpoints import resume_point
from trainflow.runs.results.metrics import last_steps, read_curves, write_curves
from trainflow.runs.results.side_files import restore_side_files
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps.package import stored_code
from trainflow.transport.remote import Remote


def take_over_files(run: Run, hosts: Sequence[str]) -> str:
    """Put them where the program left them, seen from its output_dir and its code. Returns the path to resume from."""
    record, workspace = run.read(), run.workspace()
    assert record.resume_of
    code = workspace.folder.code(record.code.sha256 if record.code else None)
    _inherit(run, record, run.sibling(record.resume_of), code.rpartition("/")[2])
    restore_side_files(run, remotes_of(workspace.backend, hosts[:1])[0], code)
    return resume_point(run, AttemptRecord(number=0), hosts)


def _inherit(run: Run, record: Record, earlier: Run, code: str) -> None:
    before, wanted = earlier.read(), record.inputs[RESUME_POINT].checkpoint
    choice = choose(before.checkpoints, goal_of(earlier.config.model))
    if not (wanted and choice.newest and choice.newest.label == wanted.label):
        raise TrainflowError(f"run {earlier.id} has trained on since this one was asked for; resume it again")
    needed = {save.label: save for save in (*choice.points, *choice.for_resuming)}
    saves = sorted(needed.values(), key=lambda save: save.order)
    packed = set(zipfile.ZipFile(io.BytesIO(stored_code(run, record.code))).namelist()) if record.code else set()
    files = {
        name: sha256
        for name, sha256 in before.files.items()
        if name.startswith("output_dir/") or (name.startswith("workdir/") and name.partition("/")[2] not in packed)
    }
    paths = [f"checkpoints/{save.label}/{file.path}" for save in saves for file in as_source(save, run.store, "").files]
    _copy(earlier, run, [*paths, *(f"files/{name}" for name in files), *(f"outputs/{name}" for name in before.outputs)])
    metrics = run.config.model.metrics
    curves = {name: points for name, points in read_curves(earlier).items() if name in metrics or not metrics}
    write_curves(run, curves)
    own = {save.label: _as_its_own(run, save, place, code) for place, save in enumerate(saves, 1)}
    kept = {"checkpoints": list(own.values()), "checkpoint": own[wanted.label], "result": None}
    run.set(**kept, files=files, outputs=before.outputs, inherited_steps=last_steps(curves))


def _copy(earlier: Run, run: Run, paths: Iterable[str]) -> None:
    def copy(path: str) -> None:
        try:
            run.store.copy(f"{earlier.path}/{path}", f"{run.path}/{path}")
        except FileNotFoundError:
            raise TrainflowError(f"{run.store.url(earlier.path)} has lost {path}; restore it from a backup") from None

    in_parallel(copy, paths)


def _as_its_own(run: Run, save: Stored, place: int, code: str) -> Stored:
    """It counts as written by attempt 0, and what lay beside the old code lies beside the new."""
    top, area = f"{run.checkpoints}/{save.label}", save.area and re.sub(r"^code(-\w+)?(?=/|$)", code, save.area)
    path, directory = run.store.url(f"{top}/{save.name}"), run.store.url(f"{top}/{save.base}")
    return replace(save, order=(0, place), area=area, path=path, directory=directory)


def leftovers(run: Run, remotes: Sequence[Remote]) -> list[str]:
    """Warnings of what a resumed run has ended with that is still the earlier run's."""
    record = run.read()
    if not (record.resume_of and record.checkpoint):
        return []
    if record.checkpoint.order[0] == 0:
        cure = "if it was meant to train on, raise its limit of steps or epochs"
        return [
            f"it saved nothing newer than {record.checkpoint.name or 'the model'} of run {record.resume_of}; {cure}"
        ]
    folder, earlier = run.workspace(record.attempts[-1]).folder, run.sibling(record.resume_of)
    same = {name for name, _ in record.outputs.items() & earlier.read().outputs.items()} if earlier.exists() else set()
    old = sorted(same - Folder.survey(remotes, folder.output, folder).copies.keys()) if same else []
    listed = ", ".join(old[:5]) + (f" and {len(old) - 5:,} more" if old[5:] else "")
    return [f"it did not write these outputs, which are still those of run {earlier.id}: {listed}"] if old else []
