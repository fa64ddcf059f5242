"""A run begins: its configuration is frozen, other runs' checkpoints are pinned, and the cluster is checked."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from trainflow.agent.layout import FORMAT
from trainflow.artifacts.store import open_store
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.inputs import StoreOf, pin_datasets, pin_warm_start
from trainflow.runs.plan import rehearsal, unused_settings
from trainflow.runs.record import Record
from trainflow.runs.run import Run, assign
from trainflow.runs.secrets import resolve_secrets
from trainflow.spec.config import Config
from trainflow.transport.credentials import Credentials
from trainflow.transport.host import Host, in_parallel


def open_run(config: Config, credentials: Credentials, airflow: dict[str, Any]) -> Run:
    """Create the record, or take up the one that an earlier try left.

    A run that is tried again takes the configuration as it is now, so that a fix applies. That is not done while a
    job may be alive, once the run has succeeded, or if its checkpoints lie on another cluster.
    """
    run = Run(open_store(config.store, credentials), config.name, config.run.id, credentials)
    frozen = {"config": config.model_dump(mode="json"), "params": config.params, "cluster": config.model.cluster}

    def freeze(record: Record) -> None:
        last = record.attempts[-1] if record.attempts else None
        moved = (record.cluster, record.config["cluster"]["root"]) != (config.model.cluster, config.cluster.root)
        if not last or (last.cause not in (None, "completed") and not moved):
            assign(record, **frozen, state="running", error=None, ended_at=None, collected=False)
            return
        log.info("keeping the configuration that run %s began with", run.id)
        if last.cause == "completed" and record.state == "failed":  # It trained, and only collecting needs a fix.
            record.config["model"] |= config.model.model_dump(
                mode="json", include={"checkpoints", "outputs", "collect", "metrics"}
            )
            record.collected = False

    run.update(
        freeze, Record(model=config.name, run_id=run.id, directory=run.store.url(run.path), airflow=airflow, **frozen)
    )
    log.info("run %s on %s", run.id, run.config.model.cluster, extra={"kind": "run", "run": run.reference})
    return run


@contextlib.contextmanager
def recording_failure(run: Run) -> Iterator[None]:
    """Leaves a step's error in the record, for `collect` and the run's page."""
    try:
        yield
    except TrainflowError as error:
        with contextlib.suppress(TrainflowError):
            run.set(error=str(error))
        raise


def prepare(run: Run, store_of: StoreOf) -> None:
    config = run.config
    for note in unused_settings(config):
        log.info("%s", note)
    resolve_secrets(config, run.credentials)
    if not run.read().attempts:
        run.set(inputs=pin_datasets(config, store_of, run.credentials) | pin_warm_start(run))
    open_folder(run, run.backend.hosts())
    run.backend.vet(rehearsal(config))


def open_folder(run: Run, hosts: Sequence[Host]) -> None:
    """The marker says whose run this is, and its time is the line between this run's files and older ones."""
    marker = json.dumps({"format": FORMAT, **run.reference, "store_id": run.store.identity()})

    def on(host: Host) -> None:
        host.call("requests.open_root", path=run.config.cluster.root)
        host.write(run.folder.marker, marker, replace=False)
        host.remove(run.folder.collected)

    in_parallel(on, hosts)
