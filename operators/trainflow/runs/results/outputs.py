"""Copies the files that a model lists in `outputs` to the store."""

from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.areas import Folder
from trainflow.agent.protocol.layout import RunFolder
from trainflow.artifacts.download import fetch
from trainflow.artifacts.patterns import rules
from trainflow.events import log
from trainflow.humanize import counted
from trainflow.runs.state.run import Run
from trainflow.transport.remote import Remote


def collect_outputs(run: Run, remotes: Sequence[Remote], place: RunFolder, is_final: bool = True) -> None:
    if not (patterns := run.config.model.outputs):
        return
    record, selection = run.read(), rules(patterns)
    # Those that came from another cluster are in the store, and one host may have an older copy than another.
    has_moved = len(record.stay) < len(record.attempts)
    earlier = record.outputs if has_moved or not is_final else {}
    folder = Folder.survey(remotes, place.output, place if has_moved and earlier else None)
    names = [name for name in sorted(folder.copies) if files.selected(name, selection)]
    fetched = fetch(folder, names, run.store, f"{run.path}/outputs", "outputs", run.config.cluster)
    stored = run.set(outputs=earlier | fetched).outputs
    if stored:
        log.info("%s in the store", counted(len(stored), "output file"))
    elif is_final:
        log.warning("no file in output_dir matches 'outputs' (%s)", ", ".join(patterns))
