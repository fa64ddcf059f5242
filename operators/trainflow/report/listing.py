"""What the list of runs shows: which runs, in which order, and with which params."""

import contextlib
import math
import operator
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from trainflow.admin.listing import differing
from trainflow.errors import suggest
from trainflow.report.templating import spelled
from trainflow.runs.state.catalog import Summary
from trainflow.runs.state.parts import now
from trainflow.runs.steps.promote import is_pending

PAGE_SIZE = 50
STATES = ("running", "succeeded", "failed", "cancelled", "skipped", "pruned", "best", "pending")
_PARAM_COLUMNS = 8
_TERM = re.compile(r"(.+?)(<=|>=|!=|=|<|>)(.*)", re.DOTALL)
_TESTS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

Getter = Callable[[Summary], Any]


class Selection(BaseModel):
    q: str = Field("", max_length=1000)
    """Words that a run must hold, and comparisons such as lr>0.01."""
    state: str = ""
    sort: str = "-started"
    """A minus means descending."""
    page: int = Field(1, ge=1)

    def link(self, **changes: Any) -> str:
        return "?" + urlencode(self.model_copy(update={"page": 1, **changes}).model_dump(exclude_defaults=True))


def seconds(run: Summary) -> float | None:
    if not run.started_at:
        return None
    ended = datetime.fromisoformat(run.ended_at) if run.ended_at else now()
    return (ended - datetime.fromisoformat(run.started_at)).total_seconds()


_FIELDS: dict[str, Getter] = {
    "model": lambda run: run.model,
    "started": lambda run: run.started_at.rstrip("Z"),
    "state": lambda run: run.state,
    "cluster": lambda run: run.cluster,
    "duration": seconds,
    "step": lambda run: run.step,
    "metric": lambda run: run.metrics.get(run.headline or ""),
}


def listing_values(
    runs: list[Summary], selection: Selection, best_of: Callable[[Collection[str]], set[str]]
) -> dict[str, Any]:
    """`best_of` gives the ids of the best runs of some models."""
    fields, mistake = _fields(runs), None
    shown = runs
    if selection.state == "best":
        best = best_of({run.model for run in runs})
        shown = [run for run in runs if run.run_id in best]
    elif selection.state:
        shown = [run for run in runs if selection.state in (run.state, is_pending(run.promotion) and "pending")]
    try:
        for test in [_test(term, fields) for term in shlex.split(selection.q)]:
            shown = list(filter(test, shown))
        shown = _sorted(shown, _field(selection.sort.removeprefix("-"), fields), selection.sort.startswith("-"))
    except ValueError as error:
        shown, mistake = [], str(error)
    rows = shown[(selection.page - 1) * PAGE_SIZE :][:PAGE_SIZE]
    params = defaultdict(list)
    for run in runs:
        if run.cluster and run.role != "sweep":
            params[run.model].append(run.params)
    models = {run.model for run in rows}
    # Those that differ. With nothing to tell apart, all of them.
    names = {model: differing(params[model]) or list(next(iter(params[model]), ())) for model in models}
    return {
        "rows": rows,
        "total": len(shown),
        "pages": max(1, math.ceil(len(shown) / PAGE_SIZE)),
        "selection": selection,
        "mistake": mistake,
        "states": STATES,
        "fields": [name for name in fields if "." in name or name in _FIELDS],
        "params": names,
        "columns": names[rows[0].model][:_PARAM_COLUMNS] if len(models) == 1 else None,
        "best": best_of(models),
        "waiting": sum(is_pending(run.promotion) and run.role != "trial" for run in runs),
        "is_pending": is_pending,
        "seconds": seconds,
        "live": 10 if any(run.state == "running" for run in rows) else 30,
    }


def _fields(runs: list[Summary]) -> dict[str, Getter]:
    """A param or a metric needs its prefix only where its name is taken."""

    def getter(part: str, name: str) -> Getter:
        return lambda run: getattr(run, part).get(name)

    found = [
        (part, name)
        for part in ("metrics", "params")
        for name in sorted({name for run in runs for name in getattr(run, part)})
    ]
    return (
        {name: getter(part, name) for part, name in found}
        | _FIELDS
        | {f"{part}.{name}": getter(part, name) for part, name in found}
    )


def _field(name: str, fields: dict[str, Getter]) -> Getter:
    if name not in fields:
        raise ValueError(f"No run has '{name}'; {suggest(name, fields)}")
    return fields[name]


def _test(term: str, fields: dict[str, Getter]) -> Callable[[Summary], bool]:
    if not (match := _TERM.fullmatch(term)):
        word = term.lower()
        return lambda run: (
            word in f"{run.model} {run.run_id} {run.state} {run.cluster} {[*run.params.values()]}".lower()
        )
    value_of, holds, wanted, amount = _field(match[1], fields), _TESTS[match[2]], match[3], None
    if value_of is _FIELDS["started"]:  # A day stands for all of its moments.
        return lambda run: bool(holds(run.started_at[: len(wanted)], wanted.replace(" ", "T")))
    with contextlib.suppress(ValueError):
        amount = int(wanted) if wanted.isdecimal() else float(wanted)

    def test(run: Summary) -> bool:
        value = value_of(run)
        if type(value) in (int, float) and amount is not None:
            return bool(holds(value, amount))
        is_comparable = value is not None and (amount is None or match[2] in ("=", "!="))
        return is_comparable and bool(holds(spelled(value), wanted))

    return test


def _sorted(runs: list[Summary], value_of: Getter, descending: bool) -> list[Summary]:
    """Numbers, then text, then those without a value. Of equals, the newest first."""
    groups: tuple[list[tuple[Any, Summary]], ...] = ([], [], [])
    for run in sorted(runs, key=_FIELDS["started"], reverse=True):
        value = value_of(run)
        kind = 0 if type(value) in (int, float) else 2 if value is None else 1
        groups[kind].append((value if kind == 0 or isinstance(value, str) else spelled(value), run))
    return [run for group in groups for _, run in sorted(group, key=operator.itemgetter(0), reverse=descending)]
