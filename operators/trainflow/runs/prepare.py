"""A run begins: its configuration is frozen, other runs' checkpoints are pinned, and the cluster is checked."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainflow.agent.layout import FORMAT
from trainflow.artifacts.store import open_store
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.launchers.launch import unused_settings
from trainflow.runs.plan import plan, rehearsal
from trainflow.runs.pointers import pin
from trainflow.runs.record import Pinned, Record
from trainflow.runs.run import Run, assign
from trainflow.runs.secrets import resolve_secrets
from trainflow.spec.config import Config
from trainflow.spec.inputs import Dataset
from trainflow.spec.results import StoreAddress
from trainflow.transport.credentials import Credentials
from trainflow.transport.host import Host, in_parallel

WARM_START = "start_from:"

StoreOf = Callable[[str], StoreAddress | None]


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
                mode="json", include={"checkpoints", "outputs", "metrics"}
            )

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
        run.set(inputs=_pin_inputs(run, store_of))
    hosts = run.backend.hosts()
    open_folder(run, hosts)
    _check_cores(config, hosts)
    run.backend.vet(plan(rehearsal(config)).scheduler_files)


def open_folder(run: Run, hosts: Sequence[Host]) -> None:
    """The marker says whose run this is, and its time is the line between this run's files and older ones."""
    marker = json.dumps({"format": FORMAT, **run.reference, "store_id": run.store.identity()})

    def on(host: Host) -> None:
        host.call("requests.open_root", path=run.config.cluster.root)
        host.write(run.folder.marker, marker, replace=False)
        host.call("requests.remove", paths=[run.folder.collected])

    in_parallel(on, hosts)


def pin_dataset(where: str, dataset: Dataset, store: StoreAddress, credentials: Credentials) -> Pinned | None:
    assert dataset.model
    pinned = pin(open_store(store, credentials), dataset.model, dataset.checkpoint, credentials)
    if not pinned and not dataset.optional:
        cure = "train it, with 'promote' in its file" if dataset.checkpoint == "best" else "train it first"
        raise TrainflowError(
            f"{where}: model '{dataset.model}' has no checkpoint '{dataset.checkpoint}' in {store.url}; {cure}"
        )
    return pinned


def _pin_inputs(run: Run, store_of: StoreOf) -> dict[str, Pinned]:
    config = run.config
    inputs = {
        name: pin_dataset(
            config.where(f"data.{name}"), dataset, store_of(dataset.model) or config.store, run.credentials
        )
        for name, dataset in config.model.data.items()
        if dataset.model
    }
    if which := config.model.start_from:
        inputs[WARM_START] = pin(run.store, run.model, which, run.credentials)
        if not inputs[WARM_START] and which not in ("latest", "best"):
            raise TrainflowError(
                f"{config.where('start_from')}: '{which}' is not a run of {run.model} with a checkpoint; "
                f"give latest, best, none or an id from 'trainflow runs {run.model}'"
            )
        if not inputs[WARM_START]:
            log.info("there is no %s checkpoint yet, so this run starts from scratch", which)
    return {name: pinned for name, pinned in inputs.items() if pinned}


def _check_cores(config: Config, hosts: Sequence[Host]) -> None:
    """Where the hosts that answer are the ones that will train."""
    resources = config.model.resources
    if resources.bind_cpus and config.cluster.type in ("local", "ssh"):
        needed = int(resources.cpus_per_process or 0) * config.model.processes_per_node
        for host in hosts:
            if (cores := host.call("requests.describe")["cpus"]) < needed:
                raise TrainflowError(
                    f"{config.where('resources')}: bind_cpus needs {needed} cores, and {host.name} has {cores}; "
                    "lower cpus_per_process or processes_per_node"
                )
