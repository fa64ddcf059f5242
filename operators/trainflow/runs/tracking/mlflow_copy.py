"""Brings a run's MLflow run up to date with its record. Safe to repeat, and never fails the run."""

import math
import re
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.state.best import best_id
from trainflow.runs.state.parts import Tracked
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.tracking.mlflow_api import Api, Server, connect
from trainflow.spec.keys.tracking import Mlflow
from trainflow.spec.templates import hydra

_STATUS = {"running": "RUNNING", "succeeded": "FINISHED", "failed": "FAILED"}
_WARNING = "MLflow: "


def tell_mlflow(run: Run, is_starting: bool = False) -> None:
    if not (keys := run.config.model.tracking.mlflow) or not ((record := run.read()).attempts or is_starting):
        return
    warnings = []
    try:
        with connect(server := Server.of(keys, run.credentials)) as api:
            if not (record.mlflow and record.mlflow.url.startswith(f"{server.url}/")):
                record = run.set(mlflow=_open(api, server, keys, record))
            _copy(api, run, record, keys)
    except TrainflowError as error:
        cure = "it is tried again" if record.state == "running" else f"run 'trainflow collect {run.id}' to try again"
        log.warning("%s", warning := f"{_WARNING}{error}; {cure}")
        warnings = [warning]

    def note(record: Record) -> None:
        record.warnings = [each for each in record.warnings if not each.startswith(_WARNING)] + warnings

    if warnings or any(each.startswith(_WARNING) for each in record.warnings):
        run.update(note)


def _open(api: Api, server: Server, keys: Mlflow, record: Record) -> Tracked:
    """The run is looked for first, in case the answer to its creation was lost."""
    experiment = api.experiment(keys.experiment or record.model)
    query = f"tags.`trainflow.run_id` = '{record.run_id}'"
    found = api.post("runs/search", experiment_ids=[experiment], filter=query).get("runs")
    new = {"experiment_id": experiment, "run_name": record.run_id, "tags": _pairs({"trainflow.run_id": record.run_id})}
    started = int(record.started_at.timestamp() * 1000)
    run_id = (found[0] if found else api.post("runs/create", start_time=started, **new)["run"])["info"]["run_id"]
    log.info("its MLflow run is %s", url := f"{server.url}/#/experiments/{experiment}/runs/{run_id}")
    return Tracked(run_id=run_id, experiment_id=experiment, url=url)


def _copy(api: Api, run: Run, record: Record, keys: Mlflow) -> None:
    assert record.mlflow
    run_id = record.mlflow.run_id
    theirs = api.get("runs/get", run_id=run_id)["run"]
    known = {
        kind: {each["key"]: each["value"] for each in theirs["data"].get(kind, ())} for kind in ("metrics", "params")
    }
    api.log(run_id, "tags", _pairs(_lineage(record)))
    if datasets := _datasets(record):
        api.post("runs/log-inputs", run_id=run_id, datasets=datasets)
    _copy_metrics(api, run, record, known["metrics"])
    if record.state != "running":
        # Only now, since MLflow would refuse the program's own spelling of a param that it has already.
        api.log(run_id, "params", [each for each in _pairs(record.params) if each["key"] not in known["params"]])
    ended = {"end_time": int(record.ended_at.timestamp() * 1000)} if record.ended_at else {}
    api.post("runs/update", run_id=run_id, status=_STATUS.get(record.state, "KILLED"), **ended)
    if record.promotion == "promoted" and record.result:
        name = keys.register_as or record.model
        version = record.mlflow.version or _register(api, record, name, theirs["info"]["artifact_uri"])
        if best_id(run.store, run.model) == run.id:
            api.post("registered-models/alias", name=name, alias="best", version=version)
        run.update(lambda current: setattr(current.mlflow, "version", version))


def _lineage(record: Record) -> dict[str, Any]:
    code = record.code
    own = {
        "state": record.state,
        "cluster": record.cluster,
        "attempts": len(record.attempts),
        "directory": record.directory,
        "arguments": shlex.join(record.arguments),
        "sweep": record.parent,
        "code_sha256": code and code.sha256,
        "uncommitted_changes": code and code.dirty,
        "environment": record.environment and record.environment.key,
        "start_from": record.start_from and record.start_from.origin,
        "result": record.result and record.result.path,
        **{f"data.{name}": staged.sha256 for name, staged in record.data.items()},
    }
    tags = {"mlflow.source.git.commit": code and code.git_commit} | {
        f"trainflow.{key}": each for key, each in own.items()
    }
    return {key: value for key, value in tags.items() if value}


def _datasets(record: Record) -> list[dict[str, Any]]:
    return [
        {
            "dataset": {
                "name": name,
                "digest": each.sha256[:32],
                "source_type": "trainflow",
                "source": each.origin or each.path,
            }
        }
        for name, each in record.data.items()
        if each.sha256
    ]


def _copy_metrics(api: Api, run: Run, record: Record, known: Mapping[str, Any]) -> None:
    """Only points past the last that was sent. A metric that the program logs itself is left to it."""
    assert record.mlflow
    curves, sent = read_curves(run), dict(record.mlflow.sent)
    for name, value in record.metrics.items() if record.state != "running" else ():
        if name not in curves or curves[name][-1][1] != value:  # An evaluation's, or that of the best checkpoint.
            key = f"result.{name}" if name in curves else name
            curves[key] = [(0, value)]
            if key in sent and str(known.get(key)).lower() != str(math.nan if value is None else value):
                sent[key] = -1  # An evaluation that was cleared has a new value.
    ours = {name: points for name, points in curves.items() if name in sent or _key(name) not in known}
    now = int(time.time() * 1000)
    entries = [
        {"key": _key(name), "value": "NaN" if value is None else value, "step": int(step), "timestamp": now}
        for name, points in ours.items()
        for step, value in points
        if step > sent.get(name, -1)
    ]
    if entries:
        run.update(lambda current: setattr(current.mlflow, "sent", dict.fromkeys(ours, -1) | sent))
        api.log(record.mlflow.run_id, "metrics", entries)
        reached = {name: max(sent.get(name, -1), *(step for step, _ in points)) for name, points in ours.items()}
        run.update(lambda current: setattr(current.mlflow, "sent", sent | reached))


def _register(api: Api, record: Record, name: str, artifacts: str) -> str:
    """MLflow takes no path on this machine as a model's source, so a result in such a store is uploaded."""
    assert record.mlflow and record.result
    run_id, source = record.mlflow.run_id, record.result.path
    if "://" not in source:
        source = f"{artifacts}/trainflow-result"
        if served := re.fullmatch(r"mlflow-artifacts:(?://[^/]*)?/(.*)", source):
            for file in record.result.files:
                api.upload(Path(record.result.directory, file), f"{served[1]}/{file}")
    api.create("registered-models", name)
    versions = api.get("model-versions/search", filter=f"run_id = '{run_id}'").get("model_versions", ())
    found = [each for each in versions if (each["name"], each["source"]) == (name, source)]
    new = {"name": name, "source": source, "run_id": run_id, "tags": _pairs({"trainflow.result": record.result.path})}
    version = str((found[0] if found else api.post("model-versions/create", **new)["model_version"])["version"])
    log.info("it is version %s of %s in MLflow", version, name)
    return version


def _pairs(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    texts = {key: value if isinstance(value, str) else hydra.spelled(value) for key, value in values.items()}
    return [{"key": _key(key), "value": text[:5000]} for key, text in texts.items()]


def _key(name: str) -> str:
    """MLflow takes only some characters, and nothing that looks like a path out of a folder."""
    return re.sub(r"[^\w./ -]|^[./]|(?<=/)[./]|/$", "_", name)[:250]
