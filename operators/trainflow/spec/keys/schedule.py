"""When a model retrains by itself."""

import zoneinfo
from typing import Annotated

from trainflow.errors import suggest
from trainflow.spec.keys.fields import Line, Lines, Section, checked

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
    """Also run when one of these is updated: a model's name, for its new result, or an Airflow asset's URI."""
    only_if_changed: bool = False
    """Skip a scheduled run whose code, data and settings match those of the last successful run."""
