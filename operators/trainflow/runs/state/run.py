"""One run: its record in the store, its frozen configuration, and its workspace on each cluster that it uses."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from trainflow.agent.protocol.layout import Root, RunFolder
from trainflow.artifacts.store import Store, having, open_store
from trainflow.backends import open_backend
from trainflow.backends.attempt import job_name
from trainflow.backends.base import Backend, Job
from trainflow.errors import Busy, ConfigError, TrainflowError
from trainflow.runs.state import catalog
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.patient_store import PatientStore
from trainflow.runs.state.record import Record
from trainflow.spec import hiding
from trainflow.spec.config import Config, is_stage
from trainflow.spec.keys.results import StoreAddress
from trainflow.spec.loading.snapshot import check_snapshot
from trainflow.spec.loading.validation import describe_frozen
from trainflow.transport.credentials import Credentials

_SNAPSHOT = having(path=str, model=dict, clusters=dict[str, dict[str, Any]], given=dict, named=list[str] | None)


@dataclass(frozen=True)
class Workspace:
    """A run on one cluster: its configuration there, its folder, and the back end that reaches it."""

    config: Config
    credentials: Credentials

    @property
    def backend(self) -> Backend:
        return open_backend(self.config.cluster, self.credentials, self.config.model.recovery.start_timeout)

    @property
    def folder(self) -> RunFolder:
        return Root(self.config.cluster.root).run(self.config.run.id)

    def job(self, attempt: AttemptRecord) -> Job:
        first, model = attempt.in_job_of or attempt.number, self.config.model
        return Job(
            name=job_name(self.config.run.id, first),
            path=self.folder.attempt(first).path,
            nodes=model.nodes,
            hosts=attempt.hosts,
            id=attempt.job_id,
            spares=model.recovery.spares,
            attempt=attempt.number,
            leader=attempt.leader,
        )


class Run:
    def __init__(self, store: Store, model: str, run_id: str, credentials: Credentials) -> None:
        self.store = store
        self.model = model
        self.id = run_id
        self.credentials = credentials
        self.path = f"{model}/{'stages' if is_stage(run_id) else 'runs'}/{run_id}"
        self.checkpoints = f"{self.path}/checkpoints"
        self.read_again: Callable[[], Config] | None = None
        """Resolves the model's file as it is now, for the credentials that the record does not hold."""
        self.read_for: Callable[[str], Config] | None = None
        """The same for one cluster, which the file need not name."""
        self.store_of: Callable[[str], StoreAddress | None] = lambda model: None
        """Where another model keeps its runs, if its file says."""
        self.snapshot = f"{self.path}/model.json"
        """The model's file as the run read it."""
        self.tombstone = f"{model}/pruned/{run_id}.json"
        self._file = f"{self.path}/run.json"

    @classmethod
    def at(cls, reference: dict[str, Any], credentials: Credentials, is_patient: bool = True) -> "Run":
        store = (PatientStore if is_patient else open_store)(
            StoreAddress.model_validate(reference["store"]), credentials
        )
        return cls(store, reference["model"], reference["run_id"], credentials)

    @property
    def reference(self) -> dict[str, Any]:
        """What tasks hand to each other."""
        return {"store": self.store.address.model_dump(), "model": self.model, "run_id": self.id}

    def exists(self) -> bool:
        return self.store.read(self._file) is not None

    def was_pruned(self) -> bool:
        """Its folder may be listed still: a prune may have been cut, and some S3 servers keep empty folders."""
        return self.store.read(self.tombstone) is not None and not self.exists()

    def read(self) -> Record:
        return self._decode(self.store.read(self._file))

    def read_snapshot(self) -> dict[str, Any] | None:
        def parse(document: Any) -> dict[str, Any]:
            check_snapshot(_SNAPSHOT(document))
            return dict(document)

        return self.store.read_json(self.snapshot, parse)

    def update(self, change: Callable[[Record], object], blank: Record | None = None) -> Record:
        """Apply `change` to the record as it is now, or to `blank` if there is none. It may be called twice."""
        records, was_running = [], []

        def rewrite(data: bytes | None) -> bytes | None:
            record = blank if blank and data is None else self._decode(data)
            records.append(record)
            was_running.append(data is not None and record.state == "running")
            change(record)
            changed = record.model_dump_json(indent=1).encode()
            return None if changed == data else changed

        self.store.update(self._file, rewrite)
        if not (all(was_running) or is_stage(self.id)):
            catalog.mark_changed(self.store, self.model, self.id)
        return records[-1]

    def set(self, **fields: Any) -> Record:
        return self.update(lambda record: assign(record, **fields))

    def _decode(self, data: bytes | None) -> Record:
        if data is None:
            raise TrainflowError(f"{self.store.url(self._file)} is missing; every worker must see the same store")
        return self.store.decode(self._file, data, Record.from_stored)

    @cached_property
    def config(self) -> Config:
        """As resolved for the cluster that gets the next attempt."""
        return self.frozen(self.read().config)

    def with_credentials(self, config: Config, keys: Sequence[str], stage: str | None = None) -> Config:
        """One of this run's configurations, or its `stage`'s, with the credentials back in the addresses under `keys`.

        Raises Busy if the model's file no longer has them, so that a relaunch waits until it is put right.
        """
        frozen, place = config.on_each[0].model_dump(mode="json"), config.places.get("", config.name)
        if not hiding.is_hidden_in(frozen, keys):
            return config
        try:
            written = self.read_again().on(config.model.cluster).model_dump(mode="json") if self.read_again else None
            frozen = hiding.revealed(frozen, written["stages"].get(stage) if written and stage else written)
        except ConfigError as error:
            raise Busy(f"an address with a credential is not stored, and its file cannot be read: {error}") from None
        if hiding.is_hidden_in(frozen, keys):
            problem = "an address with a credential is not stored, and has changed since the run began"
            raise Busy(f"{place}: {problem}; put it back, or clear 'prepare'")
        return self.frozen(frozen)

    def workspace(self, attempt: AttemptRecord | None = None) -> Workspace:
        """On the cluster of `attempt`, or else on the one that gets the next attempt."""
        if not attempt or attempt.cluster == self.config.model.cluster:
            return Workspace(self.config, self.credentials)
        return Workspace(self.frozen(self.read().config_on(attempt.cluster)), self.credentials)

    def sibling(self, run_id: str) -> "Run":
        """Another run of the same model."""
        return Run(self.store, self.model, run_id, self.credentials)

    def children(self) -> dict[str, "Run"]:
        return {name: self.sibling(run_id) for name, run_id in self.read().children.items()}

    def opened_children(self) -> list["Run"]:
        return [child for child in self.children().values() if child.exists()]

    def child(self, name: str) -> "Run | None":
        """None until it has a record."""
        child = self.children().get(name)
        return child if child and child.exists() else None

    def frozen(self, document: dict[str, Any]) -> Config:
        try:
            return Config.model_validate(document)
        except ValidationError as error:
            raise TrainflowError(f"{self.store.url(self._file)}: {describe_frozen(error)}") from None


def has_begun(reference: dict[str, Any], credentials: Credentials) -> bool:
    """For a run that is being stopped. A store that does not answer may be the reason, so it is not waited for."""
    with contextlib.suppress(TrainflowError):
        return Run.at(reference, credentials, is_patient=False).exists()
    return False


def assign(target: object, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(target, name, value)
