"""Decides why an attempt ended, and whether another one follows. Nothing here reads a file or a clock.

Three parties see an attempt end, and each sees only a part:

- The leader sees processes exit and nodes fall silent. When several processes fail, the earliest is the cause, unless
  it only lost its connection to another. The leader calls `diagnose` with that event, and reports the result.
- The controller may have asked the job to stop.
- The scheduler knows why it ended a job, where the leader only saw a signal.

`decide` weighs all three, and compares the checkpoints with those of earlier attempts. An attempt that saved a new
checkpoint is followed by another. One that did not is repeated only if the cause lay outside the program. The leader
calls it to learn whether to start that attempt within the job, and the controller calls it when a job has ended.
"""

from __future__ import annotations

import collections
import re
import signal
from itertools import takewhile, zip_longest
from typing import NamedTuple, Sequence

from trainflow.agent.observations import EventKind, Exit, Observed, Outcome, ResumePoint
from trainflow.agent.protocol.documents import Cause, Diagnosis

_CAUSE_OF: dict[EventKind, Cause] = {
    "finished": "completed",
    "not_started": "cannot_start",
    "node_lost": "node_failure",
    "signalled": "terminated",
    "deadline": "time_limit",
    "no_activity": "stalled",
    "data_lost": "data_lost",
    "unhealthy": "node_failure",
}
_ERRORS = ("program_error", "out_of_memory")
_FROM_OUTSIDE = (None, "terminated", "killed", "node_failure")
"""What a leader reports, if anything, when something outside the job has hit it."""
_LOST_PEER = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|ncclRemoteError|remote process exited|Read error \[",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|MemoryError|ResourceExhaustedError|std::bad_alloc", re.IGNORECASE
)


class Rules(NamedTuple):
    restarts: int
    max_attempts: int
    shortage: str | None = None
    """Why the cluster has too few hosts for another attempt, if it has."""
    fruitless: str = "saved no new checkpoint"
    """What to say of an attempt that made no progress."""


class Decision(NamedTuple):
    diagnosis: Diagnosis
    outcome: Outcome
    refusal: str | None
    """Why no attempt follows, where the cause alone does not explain it."""


def decide(observed: Observed, attempts: Sequence[Outcome], rules: Rules, owner: str | None = None) -> Decision:
    """For the last of `attempts`, which has just ended. `owner` is the try of the training task that is asking."""
    diagnosis, earlier = diagnose(observed), attempts[:-1]
    ended = attempts[-1]._replace(cause=diagnosis["cause"], then=diagnosis.get("then"))
    ended = _with_progress(ended, earlier, observed.resume_points)
    refusal = _refusal(_since_reopened([*earlier, ended]), rules)
    # A task that was cleared cancels its job, and the task that replaces it carries on.
    if refusal is None or (owner and diagnosis.get("stopped_by") not in (None, owner)):
        return Decision(diagnosis, ended._replace(verdict="relaunch"), None)
    return Decision(diagnosis, ended._replace(verdict="stop", suspect=None), refusal)


def diagnose(observed: Observed) -> Diagnosis:
    """The first half of `decide`, for those who must act on the cause before the checkpoints can be listed."""
    if observed.saved:
        return observed.saved
    if observed.failures:
        return _of_failures(observed.failures)
    if event := observed.event:
        where = Diagnosis(failed_node=event.host, failed_rank=event.rank)
        return {**where, "cause": _CAUSE_OF[event.kind], "message": event.message, "tail": event.tail}
    status, stop, job = observed.status or {}, observed.stop or {}, observed.job
    if not job:  # The leader is asking, and has been told to stop.
        return Diagnosis(cause=stop["cause"], message=stop["message"])
    said = status.get("cause")
    if stop.get("cause") == "cancelled" and said in (*_FROM_OUTSIDE, "cancelled"):
        if stop.get("moves"):
            return Diagnosis(cause="moved", message=stop["message"])
        return Diagnosis(cause="cancelled", message=stop["message"], stopped_by=stop.get("owner"))
    rank, node, message = status.get("failed_rank"), status.get("failed_node"), status.get("message")
    found = Diagnosis(message=message, failed_rank=rank, failed_node=node, tail=status.get("tail"))
    may_be_a_symptom = said in ("program_error", "cannot_start") and job.reason != "cancelled"
    is_old_news = said and job.reason in status.get("survived", ())
    if job.reason and not is_old_news and (said in _FROM_OUTSIDE or may_be_a_symptom):
        message = "; ".join(filter(None, (message if said != "cannot_start" else None, job.detail)))
        return {**found, "cause": job.reason, "message": message, "tail": found["tail"] or job.log}
    if said == "terminated":
        return {**found, "cause": "preempted" if observed.signal_means_preemption else "killed"}
    if said:
        return {**found, "cause": said, "then": status.get("then")}
    if status:
        return Diagnosis(cause="killed", message="the first node's agent died without a word", tail=job.log)
    cure = "check that the nodes have the cluster's 'python' and see its 'root'"
    return Diagnosis(cause="cannot_start", message=f"the job ended before its agent started; {cure}", tail=job.log)


def suspects(attempts: Sequence[Outcome]) -> set[str]:
    """The labels of checkpoints that an attempt failed to resume from. One is cleared if the one before fails too."""
    pairs = zip_longest(attempts, attempts[1:])
    return {each.suspect for each, then in pairs if each.suspect and not (then and then.cause == "program_error")}


def is_consequence(failure: Exit) -> bool:
    """Whether it may have failed only because another process did."""
    if failure.sign.kind == "hardware":
        return False
    lost_a_peer = failure.sign.kind in ("network", "timeout") or bool(_LOST_PEER.search(failure.tail))
    return failure.rank is None or (_signal(failure.code) != signal.SIGKILL and lost_a_peer)


def may_follow_from_a_lost_node(diagnosis: Diagnosis) -> bool:
    """The ranks of a node that is dying may be missed before its agent is."""
    is_explained = diagnosis.get("blamed") or diagnosis.get("then")
    return diagnosis["cause"] in ("killed", "stalled", "node_failure") and not is_explained


def _of_failures(failures: Sequence[Exit]) -> Diagnosis:
    def precedence(failure: Exit) -> tuple[bool, bool, bool, bool, float]:
        suffered, kind = is_consequence(failure), failure.sign.kind
        return kind != "hardware", suffered, failure.rank is None, suffered and kind != "rule", failure.at

    first = min(failures, key=precedence)
    found, sign = _of_exit(first), first.sign
    if not sign.kind or (sign.kind in ("network", "timeout") and found["cause"] != "program_error"):
        return found
    found["message"] = message = f"{found['message']}: {sign.evidence}"
    if sign.then in ("restart", "stop"):
        cause = "program_error" if found["cause"] == "cannot_start" else found["cause"]
        return {**found, "cause": cause, "then": sign.then}
    if sign.kind == "timeout":
        return {**found, "cause": "stalled"}
    culprit = _lost_by_most(failures) if sign.kind == "network" else sign.host
    if sign.kind == "network" and culprit:
        found.update({"failed_rank": None, "message": f"ranks on several nodes lost their connection to {culprit}"})
    blamed = {culprit: found["message"] or message} if culprit else {}
    return {**found, "cause": "node_failure", "failed_node": culprit or first.host, "then": sign.then, "blamed": blamed}


def _lost_by_most(failures: Sequence[Exit]) -> str | None:
    """The host that most others name, and at least two: between two hosts, either may be at fault."""
    pairs = {(each.host, each.sign.peer) for each in failures if each.sign.peer not in (None, each.host)}
    (host, count), (_, rival), *_ = *collections.Counter(peer for _, peer in pairs).most_common(), (None, 0), (None, 0)
    return host if count > max(rival, 1) else None


def _of_exit(first: Exit) -> Diagnosis:
    number, last_lines = _signal(first.code), "\n".join(first.tail.split("\n")[-5:])
    cause: Cause = "program_error"
    if (number == signal.SIGKILL and first.oom_killed) or _OUT_OF_MEMORY.search(last_lines):
        cause = "out_of_memory"
    elif number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
        cause = "killed"
    elif first.code in (126, 127) or (first.rank is None and not first.ranks_started):
        cause = "cannot_start"
    how = f"was killed by {signal.Signals(number).name}" if number else f"exited with status {first.code}"
    message = f"{first.label} on node {first.node} ({first.host}) {how if first.code else 'raised an exception'}"
    return Diagnosis(cause=cause, message=message, failed_rank=first.rank, failed_node=first.host, tail=first.tail)


def _signal(code: int) -> int | None:
    """The signal behind an exit status, whether it hit the process or the program under its shell."""
    number = -code if code < 0 else code - 128
    return number if 0 < number < 32 else None


def _with_progress(ended: Outcome, earlier: Sequence[Outcome], points: Sequence[ResumePoint]) -> Outcome:
    furthest = max(filter(None, (each.reached for each in earlier)), default=None)
    if not points:
        return ended._replace(reached=furthest)
    newest = points[-1]
    name = re.sub(r"version_\d+", "version_N", newest.name)  # Lightning saves to a new one after each restart.
    is_its_own = newest.attempt in (0, ended.number) and newest.label not in (each.newest for each in earlier)
    if newest.position:
        progress = not furthest or newest.position > furthest
    else:  # A numbered name that comes again shows that training repeated those steps.
        progress = is_its_own and (newest.step is None or name not in (each.newest_name for each in earlier))
    # A program that fails straight after resuming may have been given a bad checkpoint. The one before is tried once.
    failing = takewhile(lambda each: each.cause == "program_error", reversed(_since_reopened([*earlier, ended])))
    suspects = [each.suspect for each in failing]
    may_fall_back = suspects and not any(suspects) and ended.resumed_from and not progress and len(points) > 1
    suspect = newest.label if may_fall_back and not is_its_own and not ended.then else None
    reached = max(filter(None, (furthest, newest.position)), default=None)
    ended = ended._replace(saved_at=newest.written_at if progress else None)
    return ended._replace(reached=reached, newest=newest.label, newest_name=name, progress=progress, suspect=suspect)


def _refusal(attempts: Sequence[Outcome], rules: Rules) -> str | None:
    """None if another attempt is to follow. Otherwise why not, which is empty if the cause says it all."""
    last, newest_first = attempts[-1], attempts[::-1]
    if last.cause in ("cannot_start", "cancelled", "completed"):
        return ""
    if last.cause == "moved":
        return None
    if last.then == "stop":
        return "recovery.rules says to stop"
    if rules.shortage:
        return rules.shortage
    if rules.restarts == 0:
        return "recovery.restarts is 0"
    if len(attempts) >= rules.max_attempts:
        return f"it has had {len(attempts):,} attempt{'s' * (len(attempts) > 1)}, which is recovery.max_attempts"
    if last.progress:
        # A file that is overwritten looks like progress every time, so repeated errors are counted too.
        alike = takewhile(lambda each: (each.cause, each.newest_name) == (last.cause, last.newest_name), newest_first)
        repeats = len(list(alike))
        if last.cause in _ERRORS and not last.then and last.newest_name and repeats > rules.restarts:
            return f"{repeats} attempts in a row failed after writing {last.newest_name} again"
        return None
    if last.suspect:
        return None
    had_a_whole_job = last.cause == "time_limit" and not last.in_job_of
    if (last.cause in _ERRORS or had_a_whole_job) and not last.then:
        return f"it {rules.fruitless}, so another attempt would end the same way"
    in_a_row = takewhile(lambda each: not each.progress, newest_first)
    fruitless = sum(each.cause not in ("cancelled", "moved", "cannot_start") for each in in_a_row)
    return f"{fruitless} attempts in a row {rules.fruitless}" if fruitless > rules.restarts else None


def _since_reopened(attempts: Sequence[Outcome]) -> Sequence[Outcome]:
    """When a person asks for a failed run again, every count starts from zero."""
    return attempts[max((each.number for each in attempts if each.verdict == "reopened"), default=0) :]
