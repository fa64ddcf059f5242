"""The judgements of recovery, as pure functions: why an attempt ended, what it saved, and whether to start another."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from trainflow.artifacts.saves import Save
from trainflow.backends.base import Cause, Observation
from trainflow.humanize import counted
from trainflow.runs.state.record import AttemptRecord
from trainflow.spec.keys.model import Recovery

_ERRORS = ("program_error", "out_of_memory")
_NEVER = ("cannot_start", "cancelled", "completed")


def diagnose(
    status: Mapping[str, Any], stop: Mapping[str, Any], seen: Observation, sigterm_means: Cause
) -> dict[str, Any]:
    """Weigh the leader's last word, a request to stop, and the scheduler's. Returns fields of an AttemptRecord."""
    said = status.get("cause")
    found = {key: status.get(key) for key in ("cause", "message", "failed_rank", "failed_node", "tail")}
    if said == "completed":
        return found
    if stop.get("cause") == "cancelled" and said in (None, "cancelled", "terminated", "killed", "node_failure"):
        return {"cause": "cancelled", "message": stop["message"], "stopped_by": stop.get("owner")}
    # The agent sees only that its ranks or peers were hit; the scheduler knows by what.
    unsure = said in (None, "terminated", "killed", "node_failure")
    if seen.cause and (unsure or (said in ("program_error", "cannot_start") and seen.cause != "cancelled")):
        message = "; ".join(filter(None, (found["message"] if said != "cannot_start" else None, seen.detail)))
        return {**found, "cause": seen.cause, "message": message, "tail": found["tail"] or seen.log}
    if said == "terminated":
        return {**found, "cause": sigterm_means}
    if said:
        return found
    if status:
        return {"cause": "killed", "message": "the first node's agent died without a word", "tail": seen.log}
    message = (
        "the job ended before its agent started; check that the nodes have the cluster's 'python' and see its 'root'"
    )
    return {"cause": "cannot_start", "message": message, "tail": seen.log}


def achievement(before: Sequence[AttemptRecord], ended: AttemptRecord, points: Sequence[Save]) -> dict[str, Any]:
    """What an attempt saved, from the run's resume points after it, oldest first. Returns fields of its record."""
    furthest = max(filter(None, (earlier.reached for earlier in before)), default=None)
    if not points:
        return {"reached": furthest}
    newest = points[-1]
    # Lightning saves to a new version_N after each restart.
    name = re.sub(r"version_\d+", "version_N", newest.name)
    is_its_own = newest.order[0] in (0, ended.number) and newest.label not in (each.newest for each in before)
    if newest.position:
        progress = not furthest or newest.position > furthest
    else:  # A numbered name that comes again shows that training went over the same ground.
        progress = is_its_own and (newest.step is None or name not in (each.newest_name for each in before))
    failing = takewhile(lambda each: each.cause == "program_error", reversed(_since_reopened([*before, ended])))
    suspects = [each.suspect for each in failing]
    may_fall_back = suspects and not any(suspects) and ended.resumed_from and not progress and len(points) > 1
    return {
        "reached": max(filter(None, (furthest, newest.position)), default=None),
        "newest": newest.label,
        "newest_name": name,
        "progress": progress,
        "suspect": newest.label if may_fall_back and not is_its_own else None,
    }


def refusal(attempts: Sequence[AttemptRecord], recovery: Recovery) -> str | None:
    """Why no attempt is to follow the last of these; None if one is."""
    last, recent, restarts = attempts[-1], _since_reopened(attempts), recovery.restarts
    if last.cause in _NEVER:
        return ""
    if restarts == 0:
        return "recovery.restarts is 0"
    if len(recent) >= recovery.max_attempts:
        return f"it has had {counted(len(recent), 'attempt')}, which is recovery.max_attempts"
    if last.progress:
        # Whether a file that is written over holds later weights cannot be seen.
        alike = takewhile(lambda each: (each.cause, each.newest_name) == (last.cause, last.newest_name), recent[::-1])
        if last.cause in _ERRORS and last.newest_name and (count := len(list(alike))) > restarts:
            return f"{count} attempts in a row failed after writing {last.newest_name} again"
        return None
    if last.suspect:
        return None
    if last.cause in (*_ERRORS, "time_limit"):
        return "it saved no new checkpoint, so another attempt would end the same way"
    fruitless = sum(each.cause != "cancelled" for each in takewhile(lambda each: not each.progress, recent[::-1]))
    return f"{fruitless} attempts in a row saved no new checkpoint" if fruitless > restarts else None


def _since_reopened(attempts: Sequence[AttemptRecord]) -> Sequence[AttemptRecord]:
    """A person who asks for a failed run again starts every count afresh."""
    return attempts[max((each.number for each in attempts if each.verdict == "reopened"), default=0) :]
