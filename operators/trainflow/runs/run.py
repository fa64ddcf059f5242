"""One run: its record in the store, its frozen configuration, and its cluster."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from trainflow.agent.layout import Root, RunFolder
from trainflow.artifacts.store import Store, open_store
from trainflow.backends import open_backend
from trainflow.backends.base import Backend, Job
from trainflow.errors import TrainflowError
from trainflow.launchers.attempt import job_name
from trainflow.runs.record import AttemptRecord, Record
from trainflow.spec.config import Config
from trainflow.spec.results import StoreAddress
from trainflow.transport.credentials import Credentials


class Run:
    def __init__(self, store: Store, model: str, run_id: str, credentials: Credentials) -> None:
        self.store = store
        self.model = model
        self.id = run_id
        self.credentials = credentials
        self.path = f"{model}/runs/{run_id}"
        self.checkpoints = f"{self.path}/checkpoints"

    @classmethod
    def at(cls, reference: dict[str, Any], credentials: Credentials) -> "Run":
        store = open_store(StoreAddress.model_validate(reference["store"]), credentials)
        return cls(store, reference["model"], reference["run_id"], credentials)

    @property
    def reference(self) -> dict[str, Any]:
        """What tasks hand to each other."""
        return {"store": self.store.address.model_dump(), "model": self.model, "run_id": self.id}

    def exists(self) -> bool:
        return self.store.read(f"{self.path}/run.json") is not None

    def read(self) -> Record:
        return self._decode(self.store.read(f"{self.path}/run.json"))

    def update(self, change: Callable[[Record], object], blank: Record | None = None) -> Record:
        """Apply `change` to the record as it is now, or to `blank` if there is none. It may be called twice."""
        records = []

        def rewrite(data: bytes | None) -> bytes:
            records.append(record := blank if blank and data is None else self._decode(data))
            change(record)
            return record.model_dump_json(indent=1).encode()

        self.store.update(f"{self.path}/run.json", rewrite)
        return records[-1]

    def set(self, **fields: Any) -> Record:
        return self.update(lambda record: assign(record, **fields))

    def _decode(self, data: bytes | None) -> Record:
        if data is None:
            raise TrainflowError(
                f"{self.store.url(self.path)}/run.json is missing; every worker must see the same store"
            )
        try:
            return Record.model_validate(self.store.decode(f"{self.path}/run.json", data))
        except ValueError:
            raise TrainflowError(f"{self.store.url(self.path)}/run.json is damaged; restore or remove it") from None

    @cached_property
    def config(self) -> Config:
        return Config.model_validate(self.read().config)

    @property
    def backend(self) -> Backend:
        return open_backend(self.config.cluster, self.credentials, self.config.model.recovery.start_timeout)

    @property
    def folder(self) -> RunFolder:
        return Root(self.config.cluster.root).run(self.id)

    def job(self, attempt: AttemptRecord) -> Job:
        return Job(
            name=job_name(self.id, attempt.number),
            path=self.folder.attempt(attempt.number).path,
            nodes=self.config.model.nodes,
            hosts=attempt.hosts,
            id=attempt.job_id,
        )


def assign(target: object, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(target, name, value)
