"""Gives a run its inputs on another cluster."""

from typing import NamedTuple

from trainflow.agent.protocol.layout import CODE_ARCHIVE
from trainflow.artifacts.code import Packaged
from trainflow.artifacts.datasets import Staged
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.again.inputs import earlier_data
from trainflow.runs.inputs import WARM_START, choose_datasets
from trainflow.runs.state.parts import InputCheckpoint
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, Workspace
from trainflow.runs.steps import package, stage
from trainflow.runs.steps.prepare import admit
from trainflow.spec.config import Config
from trainflow.spec.hiding import FOR_STAGING


class Arrival(NamedTuple):
    """What the record will say of the run once it has moved."""

    config: Config
    inputs: dict[str, InputCheckpoint]
    data: dict[str, Staged]
    code: Packaged | None


def prepare_arrival(run: Run, cluster: str) -> Arrival:
    """Changes nothing of the run, which can still stay where it is."""
    config, record = _config_on(run, cluster), run.read()
    admit(run, config)
    pins = Workspace(config, run.credentials).folder.pins
    stager = stage.Stager(run.with_credentials(config, FOR_STAGING), run.credentials, pins)
    others = [name for name, dataset in config.model.data.items() if dataset != run.config.model.data.get(name)]
    inputs = {name: chosen for name, chosen in record.inputs.items() if name not in others}
    inputs |= choose_datasets(config, run.store_of, run.credentials, others)
    data, known = {}, earlier_data(run) | record.data
    for name, dataset in stager.config.model.data.items():
        before = Staged() if name in others else known.get(name, Staged())
        data[name] = stager.dataset(name, before.pinning(dataset), inputs.get(name))
    for name in data.keys() & record.data.keys() if _has_trained(record) else ():
        if data[name].sha256 == record.data[name].sha256 or config.model.data[name].in_place:
            continue
        if name not in others:
            cure = "put back what the run began with, or start a new run"
            raise TrainflowError(f"{config.where(f'data.{name}')}: its source has changed since it was staged; {cure}")
        log.warning("%s is not the same on %s as on %s", name, cluster, record.cluster)
    code, archive = None, run.store.read(f"{run.path}/{CODE_ARCHIVE}")
    if record.code and archive and config.model.code == run.config.model.code:
        code = record.code.model_copy(update={"tree": package.send_archive(stager, archive)})
    return Arrival(config, inputs, data, code)


def stage_what_is_lacking(run: Run) -> None:
    """What a move leaves for later, and what the tasks before training left out because the run was to move."""
    record, model = run.read(), run.config.model
    if model.data.keys() - record.data.keys():
        stage.stage_data(run)
    if model.code and not (record.code and record.code.tree):
        run.set(code=package.code_on_cluster(run))
    if WARM_START in record.inputs and not record.start_from and not record.trained:
        stage.stage_warm_start(run)


def _config_on(run: Run, cluster: str) -> Config:
    if cluster in run.config.others:
        return run.config.on(cluster)
    if not run.read_for:
        raise TrainflowError(f"the run does not list {cluster}, and has no model file to read again")
    return run.read_for(cluster)


def _has_trained(record: Record) -> bool:
    return any("started" in attempt.times for attempt in record.attempts)
