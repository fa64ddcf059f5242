"""How a model is run: when it retrains by itself, how a failed job is relaunched, and the settings of its DAG."""

import signal
import zoneinfo
from typing import Annotated

from pydantic import AfterValidator, Field

from trainflow.errors import suggest
from trainflow.spec.keys.fields import Count, Duration, Line, Lines, OneOrMany, Period, Section, checked, matching
from trainflow.spec.keys.resources import Manifest

_PRESETS = ("@once", "@hourly", "@daily", "@weekly", "@monthly", "@quarterly", "@yearly")


def _check_cron(cron: str) -> None:
    from croniter import croniter

    if cron.startswith("@") or cron.isalpha():
        if cron not in _PRESETS:
            raise ValueError(f"unknown preset '{cron}'; {suggest(cron, _PRESETS)}")
    elif len(cron.split()) != 5 or not croniter.is_valid(cron):
        raise ValueError(f"'{cron}' is not a cron line; give five fields, such as \"0 2 * * 0\"")


def _check_timezone(name: str) -> None:
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown time zone '{name}'; write it like Europe/Berlin or UTC") from None


class Schedule(Section):
    short = "cron"

    cron: Annotated[Line, checked(_check_cron)] | None = None
    """A cron line of five fields, or a preset such as @daily."""
    timezone: Annotated[Line, checked(_check_timezone)] = "UTC"
    """The time zone of `cron`, such as Europe/Berlin."""
    assets: Lines = ()
    """Also run when one of these is updated: a model's name, for its promotion, or an Airflow asset's URI."""
    only_if_changed: bool = False
    """Skip a scheduled run whose code, data and settings match those of the last successful run."""


def _signal(name: str) -> str:
    name = "SIG" + name.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"a program cannot catch '{name}'; name a signal such as TERM, INT or USR1")
    return name


class Recovery(Section):
    restarts: Annotated[int, Field(ge=0)] = 3
    """How many relaunches in a row may make no progress. 0 turns relaunching off."""
    max_attempts: Count = 100
    """The most attempts that a run may make, with or without progress."""
    stall_timeout: Period | None = None
    """End an attempt in which no rank has printed or written anything for this long, such as 30m."""
    signal: Annotated[Line, AfterValidator(_signal)] = "SIGTERM"
    """The signal that the ranks get before a time limit, an eviction or a cancel."""
    grace: Duration = 30
    """How long the ranks have to save and exit after `signal`, such as 2m."""
    start_timeout: Period = 600
    """How long the nodes may take to come up and find each other, such as 10m."""
    lease: Annotated[Duration, Field(ge=5)] = 60
    """How long a node may be cut off from the first node, or from the run's folder, before it kills its ranks."""


class Notifier(Section):
    short = "notifier"

    notifier: Annotated[Line, matching(r"\w+(\.\w+)+", "give the notifier's class, as in package.module.Class")]
    """The Airflow notifier's class, as in package.module.Class."""
    args: Manifest = Field(default_factory=dict)
    """The notifier's arguments. They may hold Airflow's templates."""


class AirflowOptions(Section):
    tags: Annotated[tuple[Annotated[Line, Field(max_length=100)], ...], OneOrMany] = ()
    """The DAG's tags."""
    owner: Line = "trainflow"
    """The owner of the DAG's tasks."""
    pool: Line | None = None
    """The pool of the `train` task. It limits running jobs only if it counts deferred tasks."""
    queue: Line | None = None
    """The executor queue of the DAG's tasks."""
    max_active_runs: Count = 1
    """How many runs of this model may be active at once."""
    retries: Annotated[int, Field(ge=0)] = 3
    """How often to retry a task whose worker crashed. `recovery` handles failed training."""
    deferrable: bool = True
    """Wait for the job in the triggerer. With false, the task holds a worker while it waits."""
    execution_timeout: Period | None = None
    """The longest that the `train` task may take, including its time in the cluster's queue."""
    dagrun_timeout: Period | None = None
    """The longest that the whole DAG run may take."""
    notify: Annotated[tuple[Notifier, ...], OneOrMany] = ()
    """Airflow notifiers to call when a run fails."""
