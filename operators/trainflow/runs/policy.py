"""The two judgements of recovery, as pure functions: why an attempt ended, and whether to start another."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainflow.backends.base import Cause, Observation
from trainflow.runs.record import AttemptRecord

_ONLY_AFTER_PROGRESS = ("time_limit", "program_error", "out_of_memory")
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


def refusal(attempts: Sequence[AttemptRecord], restarts: int) -> str | None:
    """Why no attempt is to follow the last of these; None if one is."""
    last = attempts[-1]
    if last.cause in _NEVER:
        return ""
    if restarts == 0:
        return "recovery.restarts is 0"
    if last.progress:
        return None
    if last.cause in _ONLY_AFTER_PROGRESS:
        return "it saved no new checkpoint, so another attempt would end the same way"
    fruitless = 1
    for earlier in reversed(attempts[:-1]):
        if earlier.progress or earlier.verdict == "reopened":
            break
        fruitless += earlier.cause != "cancelled"
    return f"{fruitless} attempts in a row saved no new checkpoint" if fruitless > restarts else None
