"""`compare`: what differs between runs."""

import difflib
import io
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from trainflow.admin.listing import differing
from trainflow.errors import ConfigError, TrainflowError
from trainflow.humanize import counted, human_size
from trainflow.runs.inputs import RESUME_POINT, WARM_START
from trainflow.runs.results.metrics import Curves, read_curves
from trainflow.runs.state.best import best_id
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps.package import stored_code
from trainflow.runs.steps.promote import candidate

MAX_RUNS = 10
_MAX_DIFFED_BYTES = 500_000
_NOT_SETTINGS = ("params", "description", "store")

Table = dict[str, list[Any]]
"""For each name, its value in every run."""


class Comparison(BaseModel):
    runs: list[str]
    models: list[str]
    metrics: Table
    params: Table
    config: Table
    data: Table
    environment: Table
    code: dict[str, str]
    """For each run whose code is not the first one's, a unified diff from that."""
    curves: dict[str, Curves]

    @property
    def tables(self) -> dict[str, Table]:
        return {name: getattr(self, name) for name in ("metrics", "params", "config", "data", "environment")}


def compare(runs: Sequence[Run], with_code: bool = True) -> Comparison:
    """One run alone is compared with its model's best. Without `with_code`, the configuration is left out too."""
    runs = list({run.id: run for run in map(candidate, runs)}.values())
    if len(runs) == 1:
        best = best_id(runs[0].store, runs[0].model) or runs[0].id
        if best == runs[0].id:
            raise ConfigError(f"there is no other best run to compare {best} with; name a second run")
        runs.insert(0, runs[0].sibling(best))
    if len(runs) > MAX_RUNS:
        raise ConfigError(f"at most {MAX_RUNS} runs can be compared, and {len(runs)} were named")
    records = [run.read() for run in runs]

    def table(values_of: Callable[[Run, Record], dict[str, Any]]) -> Table:
        values = list(map(values_of, runs, records))
        texts = ({name: json.dumps(value, sort_keys=True) for name, value in each.items()} for each in values)
        return {name: [each.get(name) for each in values] for name in differing(texts)}

    names = dict.fromkeys(name for record in records for name in record.metrics)
    return Comparison(
        runs=[run.id for run in runs],
        models=[run.model for run in runs],
        metrics={name: [record.metrics.get(name) for record in records] for name in names},
        params=table(lambda run, record: record.params),
        config=table(_settings) if with_code else {},
        data=table(_data),
        environment=table(_environment),
        code={run.id: diff for run in runs[1:] if with_code and (diff := _code_diff(runs[0], run))},
        curves={run.id: read_curves(run) for run in runs},
    )


def _settings(run: Run, record: Record) -> dict[str, Any]:
    """As today's trainflow reads them, so that a key which an older release lacked is no difference."""
    config = json.loads(run.config.model_dump_json().replace(run.id, "{{ run.id }}"))

    def own(job: dict[str, Any], without: Sequence[str] = ()) -> dict[str, Any]:
        return {key: value for key, value in job["model"].items() if key not in (*_NOT_SETTINGS, *without)}

    stages = {task: own(stage, ("code", "data", "cluster")) for task, stage in config["stages"].items()}
    found = dict(_flattened({**own(config), **stages, "cluster_file": config["cluster"]}))
    return {name: value for name, value in found.items() if value not in (None, [], "")}


def _flattened(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _data(run: Run, record: Record) -> dict[str, Any]:
    data = {
        name: f"SHA-256 {each.sha256[:12]}, {counted(each.files, 'file')}, {human_size(each.bytes)}"
        for name, each in record.data.items()
        if each.sha256
    }
    return data | {
        name[:-1]: record.inputs[name].run_id for name in (WARM_START, RESUME_POINT) if name in record.inputs
    }


def _environment(run: Run, record: Record) -> dict[str, Any]:
    environment = record.environment
    found = {"Python": environment.python, **environment.packages} if environment else {}
    return found | {"image": record.config["model"].get("image")}


def _code_diff(first: Run, other: Run) -> str:
    codes = [run.read().code for run in (first, other)]
    if len({code and code.sha256 for code in codes}) == 1:
        return ""
    try:
        old, new = (
            _unpacked(stored_code(run, code)) if code else {} for run, code in zip((first, other), codes, strict=True)
        )
    except TrainflowError as error:
        return f"The code differs, but {error}\n"
    return "".join(line for name in sorted({*old, *new}) for line in _file_diff(name, old.get(name), new.get(name)))


def _unpacked(archive: bytes) -> dict[str, tuple[int, bytes]]:
    with zipfile.ZipFile(io.BytesIO(archive)) as package:
        return {each.filename: (each.external_attr >> 16, package.read(each)) for each in package.infolist()}


def _file_diff(name: str, old: tuple[int, bytes] | None, new: tuple[int, bytes] | None) -> Iterator[str]:
    """As git writes it."""
    if old == new:
        return
    yield f"diff --git a/{name} b/{name}\n"
    if not (old and new):
        yield f"{'new' if new else 'deleted'} file mode {(new or old or (0,))[0]:o}\n"
    elif old[0] != new[0]:
        yield f"old mode {old[0]:o}\nnew mode {new[0]:o}\n"
    labels = f"a/{name}" if old else "/dev/null", f"b/{name}" if new else "/dev/null"
    before, after = (each[1] if each else b"" for each in (old, new))
    if before != after and any(b"\0" in data or len(data) > _MAX_DIFFED_BYTES for data in (before, after)):
        yield "Binary or large files {} and {} differ\n".format(*labels)
        return
    a, b = ([line.decode(errors="replace") for line in io.BytesIO(data)] for data in (before, after))
    for line in difflib.unified_diff(a, b, *labels):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
