"""Puts a run's datasets on its cluster. `Stager` also works without a run, for a hand-written DAG."""

import posixpath
from collections.abc import Mapping

from trainflow.agent.processes import in_parallel
from trainflow.agent.serve import storage
from trainflow.artifacts import checkpoints, datasets
from trainflow.artifacts.datasets import Staged
from trainflow.artifacts.sources import Missing, open_source
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.humanize import counted, human_size
from trainflow.runs import retrying
from trainflow.runs.again.inputs import check_data, earlier_data
from trainflow.runs.inputs import WARM_START
from trainflow.runs.state.parts import InputCheckpoint
from trainflow.runs.state.run import Run, Workspace
from trainflow.spec.config import Config
from trainflow.spec.hiding import FOR_STAGING
from trainflow.spec.keys.inputs import Dataset
from trainflow.transport.credentials import Credentials
from trainflow.transport.remote import Remote


class Stager:
    def __init__(self, config: Config, credentials: Credentials, pins: str | None = None) -> None:
        self.config = config
        self.credentials = credentials
        self.pins = pins
        self.needed = 1 if config.cluster.has_one_filesystem else config.model.nodes

    @classmethod
    def of(cls, run: Run) -> "Stager":
        return cls(run.with_credentials(run.config, FOR_STAGING), run.credentials, run.workspace().folder.pins)

    def remotes(self) -> list[Remote]:
        remotes = Workspace(self.config, self.credentials).backend.remotes()
        if not self.pins:
            in_parallel(lambda remote: remote.call(storage.open_root, path=self.config.cluster.root), remotes)
        for remote in remotes:
            remote.dial()
        return remotes

    def data(self, inputs: Mapping[str, InputCheckpoint], as_before: Mapping[str, Staged] = {}) -> dict[str, Staged]:
        return {
            name: self.dataset(name, as_before.get(name, Staged()).pinning(dataset), inputs.get(name))
            for name, dataset in self.config.model.data.items()
        }

    def dataset(self, name: str, dataset: Dataset, chosen: InputCheckpoint | None) -> Staged:
        try:
            staged = retrying.until_reachable(lambda: self._stage(name, dataset, chosen), retrying.STAGING_SECONDS)
        except TrainflowError as error:
            if isinstance(error, Missing) and dataset.optional:
                log.info("%s: left out, since it is optional: %s", name, str(error).partition(";")[0])
                return Staged()
            raise type(error)(f"{self.config.where(f'data.{name}')}: {error}") from None
        how = "in place" if dataset.in_place else f"{human_size(staged.bytes_sent)} sent"
        log.info("%s: %s, %s, %s", name, counted(staged.files, "file"), human_size(staged.bytes), how)
        return staged

    def _stage(self, name: str, dataset: Dataset, chosen: InputCheckpoint | None) -> Staged:
        remotes, cluster = self.remotes(), self.config.cluster
        if dataset.in_place:
            return datasets.check_in_place(remotes, dataset)
        if not chosen:
            source = open_source(dataset, self.credentials)
            return datasets.stage(remotes, cluster, name, dataset, source, self.pins, self.needed)
        other = Run.at(chosen.model_dump(), self.credentials)
        if not chosen.checkpoint:
            source = checkpoints.outputs_as_source(
                chosen.outputs, other.store, f"{other.path}/outputs", dataset.include
            )
            return datasets.stage(remotes, cluster, name, dataset, source, self.pins, self.needed)
        source = checkpoints.as_source(chosen.checkpoint, other.store, other.checkpoints)
        staged = datasets.stage(remotes, cluster, name, dataset, source, self.pins, self.needed)
        path = posixpath.join(staged.path, chosen.checkpoint.name).rstrip("/")
        # A prefix, as TensorFlow has, is not a file that could be copied to scratch.
        scratch = staged.scratch and chosen.checkpoint.format != "tensorflow"
        return staged.model_copy(update={"path": path, "scratch": scratch})


def stage_data(run: Run) -> dict[str, Staged]:
    if is_fixed(run):
        return run.read().data
    data = Stager.of(run).data(run.read().inputs, earlier_data(run))
    stage_warm_start(run)
    check_data(run, run.set(data=data))
    return data


def stage_warm_start(run: Run) -> None:
    if chosen := run.read().inputs.get(WARM_START):
        name = "checkpoint" if run.config.evaluates else "start_from"
        if not run.config.evaluates:
            log.info("starting from run %s", chosen.run_id)
        run.set(start_from=Stager.of(run).dataset(name, Dataset(model=run.model), chosen))


def is_fixed(run: Run) -> bool:
    """Whether the inputs must stay as they are, because a job is using them or has completed with them."""
    record = run.read()
    fixed = bool(record.unfinished or record.trained)
    if fixed:
        log.info("keeping the inputs that attempt %d was given", len(record.attempts))
    return fixed
