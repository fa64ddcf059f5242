"""Other runs' checkpoints as a run's inputs. Each is chosen once, at the start, since `latest` and `best` move."""

from collections.abc import Callable

from trainflow.artifacts.store import Store
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.patient_store import PatientStore
from trainflow.runs.state.record import InputCheckpoint
from trainflow.runs.state.run import Run
from trainflow.spec.config import Config
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Credentials

WARM_START = "start_from:"
"""The warm start's key among a record's inputs, which no dataset can have as its name."""

StoreOf = Callable[[str], StoreAddress | None]
"""Where a model keeps its runs, if its file says."""


def choose_datasets(config: Config, store_of: StoreOf, credentials: Credentials) -> dict[str, InputCheckpoint]:
    inputs = {}
    for name, dataset in config.model.data.items():
        if not dataset.model:
            continue
        store = store_of(dataset.model) or config.store
        if chosen := _result_of(PatientStore(store, credentials), dataset.model, dataset.checkpoint, credentials):
            inputs[name] = chosen
        elif not dataset.optional:
            cure = "train it, with 'promote' in its file" if dataset.checkpoint == "best" else "train it first"
            problem = f"model '{dataset.model}' has no checkpoint '{dataset.checkpoint}' in {store.url}"
            raise TrainflowError(f"{config.where(f'data.{name}')}: {problem}; {cure}")
    return inputs


def choose_warm_start(run: Run) -> dict[str, InputCheckpoint]:
    if not (which := run.config.model.start_from):
        return {}
    if chosen := _result_of(run.store, run.model, which, run.credentials):
        return {WARM_START: chosen}
    if which not in ("latest", "best"):
        problem = f"'{which}' is not a run of {run.model} with a checkpoint"
        cure = f"give latest, best, none or an id from 'trainflow runs {run.model}'"
        raise TrainflowError(f"{run.config.where('start_from')}: {problem}; {cure}")
    log.info("there is no %s checkpoint yet, so this run starts from scratch", which)
    return {}


def _result_of(store: Store, model: str, which: str, credentials: Credentials) -> InputCheckpoint | None:
    """The result that `latest`, `best` or a run's id stands for now."""
    run_id = (read_bookmark(store, model, which) or {}).get("run_id") if which in ("latest", "best") else which
    if not run_id or "/" in run_id:
        return None
    run = Run(store, model, run_id, credentials)
    checkpoint = run.read().result if run.exists() else None
    return InputCheckpoint(**run.reference, checkpoint=checkpoint) if checkpoint else None
