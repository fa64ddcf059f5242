"""What a person or a schedule has asked for, resolved and checked: a plain run, a resume or a rerun."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from trainflow.agent.protocol.layout import CODE_ARCHIVE
from trainflow.artifacts.code import Package, build_package
from trainflow.artifacts.store import FORMAT, open_store
from trainflow.errors import ConfigError
from trainflow.events import log
from trainflow.runs.again.earlier import obstacle_to_rerunning, obstacle_to_resuming, refuse, values_chosen
from trainflow.runs.again.repeating import repeated
from trainflow.runs.state.patient_store import PatientStore
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps.package import stored_code
from trainflow.runs.steps.prepare import open_run
from trainflow.spec.config import Config, RunStamp
from trainflow.spec.hiding import hidden, hide
from trainflow.spec.keys.params import RERUN, RESUME
from trainflow.spec.loading.project import Project
from trainflow.spec.loading.snapshot import take_snapshot
from trainflow.transport.credentials import Credentials


class Request(BaseModel):
    config: Config
    snapshot: dict[str, Any] | None = None
    values: dict[str, Any] = {}
    """The `conf` of its DAG run."""
    resume_of: str | None = None
    rerun_of: str | None = None
    has_stored_code: bool = False
    bundle: str | None = None
    """For a rerun, the checkout of a DAG bundle in which its configuration names files."""


def resolve_request(
    project: Project, model: str, given: Mapping[str, Any], stamp: RunStamp, credentials: Credentials
) -> Request:
    own = {name: value for name, value in given.items() if name not in (RESUME, RERUN)}
    if given.get(RESUME) and given.get(RERUN):
        raise ConfigError(f"a run takes '{RESUME}' or '{RERUN}', and not both")
    if given.get(RERUN):
        return _rerun(_find(project, model, str(given[RERUN]), credentials), own, project, stamp)
    file = project.model(model)
    if not given.get(RESUME):
        config = file.resolve(own, stamp)
        return Request(config=config, snapshot=take_snapshot(file, config, own), values=file.bind(own))
    earlier = _find(project, model, str(given[RESUME]), credentials)
    refuse(earlier, "resume", obstacle_to_resuming(earlier.read()))
    values = {**values_chosen(earlier, file.declared), **own, RESUME: earlier.id}
    config = file.resolve(values, stamp)
    if config.store != earlier.store.address:
        refuse(earlier, "resume", f"it is in {earlier.store.base}; make that the 'store' in {config.places['']} again")
    if not config.model.checkpoints:
        refuse(earlier, "resume", f"{config.places['']} has no 'checkpoints' any more; put that key back")
    snapshot = take_snapshot(file, config, values)
    return Request(config=config, snapshot=snapshot, values=file.bind(values), resume_of=earlier.id)


def _rerun(earlier: Run, own: dict[str, Any], project: Project, stamp: RunStamp) -> Request:
    refuse(earlier, "rerun", obstacle_to_rerunning(record := earlier.read()))
    config, snapshot = repeated(earlier, own, project, stamp.id)
    return Request(
        config=config,
        snapshot=snapshot,
        values={**own, RERUN: earlier.id},
        resume_of=record.resume_of,
        rerun_of=earlier.id,
        has_stored_code=hide(repr(config.model.code)) == repr(earlier.config.model.code),
        bundle=record.airflow.get("bundle"),
    )


def _find(project: Project, model: str, run_id: str, credentials: Credentials) -> Run:
    own = project.store_of(model)
    for address in dict.fromkeys([own, *project.stores()] if own else project.stores()):
        if "/" not in run_id and (run := Run(open_store(address, credentials), model, run_id, credentials)).exists():
            return run
    raise ConfigError(f"{model} has no run '{run_id}'; give a whole id from 'trainflow runs {model}'")


def open_request(request: Request, credentials: Credentials, airflow: dict[str, Any], packs: bool = False) -> Run:
    """`open_run`, and what a later rerun needs. With `packs`, the code is packed now and not by its task."""
    config, earlier, package = request.config, None, None
    if run_id := request.rerun_of or request.resume_of:
        earlier = Run(PatientStore(config.store, credentials), config.name, run_id, credentials)
    # Before there is a record, which nobody would end if this failed.
    if earlier and request.has_stored_code and (code := earlier.read().code):
        package = Package(stored_code(earlier, code), code)
    elif packs and config.model.code:
        package = build_package(config.model.code)
    record = (run := open_run(config, credentials, airflow)).read()
    if request.snapshot and record.config == hidden(config.model_dump(mode="json")):
        run.store.write(run.snapshot, json.dumps({"format": FORMAT, **request.snapshot}).encode())
    if package and not record.code:
        run.store.write(f"{run.path}/{CODE_ARCHIVE}", package.data)
        run.set(code=package.summary.model_copy(update={"tree": ""}))
    if earlier and not (record.resume_of or record.rerun_of):
        _say_what_differs(run.set(resume_of=request.resume_of, rerun_of=request.rerun_of), earlier.read())
    return run


def _say_what_differs(record: Record, before: Record) -> None:
    log.info("it %s run %s", "repeats" if record.rerun_of else "resumes", before.run_id)
    for name in sorted(record.params.keys() & before.params.keys()):
        if record.params[name] != before.params[name]:
            log.info("%s was %s, and is now %s", name, before.params[name], record.params[name])
    if not (record.rerun_of or before.collected):
        log.warning("run %s was not collected whole, so its cluster may hold a newer checkpoint", before.run_id)
