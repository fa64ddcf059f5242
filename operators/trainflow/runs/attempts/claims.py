"""Keeps two runs from saving to one folder outside their own, where each would take the other's checkpoints."""

from trainflow.agent import files
from trainflow.agent.checkpoints.areas import search_folders
from trainflow.agent.protocol.documents import RunMarker
from trainflow.agent.serve import attempts
from trainflow.artifacts.search import search_for
from trainflow.errors import TrainflowError
from trainflow.runs.state.run import Run, Workspace


def outer_folders(workspace: Workspace) -> list[str]:
    """Where checkpoints are saved outside the run's folder."""
    folder = workspace.folder
    searched = search_folders(folder, search_for(workspace.config.model, [folder.code(None)]))
    return [path for path in searched if not path.startswith(folder.path)]


def claim_checkpoint_folders(run: Run) -> None:
    """Each run says what it claims and then looks at the others, so of two at once at least one is refused."""
    workspace = run.workspace()
    folder, outside = workspace.folder, outer_folders(workspace)
    for remote in workspace.backend.remotes() if outside else ():
        for path, other in remote.call(attempts.claim, folder.path, outside):
            if _may_be_training(run, other):
                remote.call(files.remove, folder.claims)
                cure = "wait until it has been collected, or put {{ run.id }} in the path"
                where = run.config.where("checkpoints")
                raise TrainflowError(f"{where}: run {other['run_id']} saves its checkpoints in {path} too; {cure}")


def _may_be_training(run: Run, marker: RunMarker) -> bool:
    """The record of a run in another store cannot be asked."""
    if marker["store_id"] != run.store.identity():
        return True
    other = Run(run.store, marker["model"], marker["run_id"], run.credentials)
    return other.exists() and ((record := other.read()).state == "running" or bool(record.unfinished))
