"""Splits a run's wall time by what it was spent on."""

from collections.abc import Iterator, Sequence

from trainflow.runs.state.parts import AttemptRecord, Goodput, now

_SLACK = 30
"""A job may have started by the time that the controller notes its submission."""
_PARTS = ("queue", "start", "training", "lost", "recovery")


def goodput(attempts: Sequence[AttemptRecord]) -> Goodput | None:
    """None if no job reported its times, as under the first release."""
    if not any(attempt.times for attempt in attempts):
        return None
    seconds, clock = dict.fromkeys(_PARTS, 0.0), attempts[0].submitted_at.timestamp()
    for part, until in _spans(attempts):
        seconds[part] += max(0, until - clock)
        clock = max(clock, until)
    ratio = seconds["training"] / (sum(seconds.values()) or 1)
    return Goodput(**{part: round(value, 2) for part, value in seconds.items()}, ratio=round(ratio, 4))


def _spans(attempts: Sequence[AttemptRecord]) -> Iterator[tuple[str, float]]:
    """Each part in turn, with the time at which it ended by the controller's clock."""
    shift, has_started = 0.0, False
    for attempt in attempts:
        if not attempt.in_job_of:
            shift = _clock_shift([each for each in attempts if attempt.number in (each.number, each.in_job_of)])
            yield "recovery", attempt.submitted_at.timestamp()
        times = {name: moment + shift for name, moment in attempt.times.items()}
        end = times.get("ended") or (attempt.ended_at or now()).timestamp()
        failed = end if attempt.cause == "completed" else times.get("failed", end)
        yield "recovery" if attempt.in_job_of else "queue", times.get("opened", end)
        yield "recovery" if has_started else "start", times.get("stepped") or times.get("started", failed)
        has_started |= "started" in times
        if attempt.cause in (None, "completed"):
            yield "training", end
        elif attempt.saved_at:
            yield "training", min(attempt.saved_at + shift, failed)
        yield "lost", failed
        yield "recovery", end


def _clock_shift(job: Sequence[AttemptRecord]) -> float:
    """What to add to the cluster's times. If they do not fit the controller's, the job is taken to end when seen to."""
    moments = [moment for attempt in job for moment in attempt.times.values()]
    submitted, ended = job[0].submitted_at.timestamp(), (job[-1].ended_at or now()).timestamp()
    fits = all(submitted - _SLACK <= moment <= ended + _SLACK for moment in moments)
    return 0 if fits else ended - max(moments)
