"""An attempt ends: learn why, make sure that nothing of it is alive, and see what it saved."""

import posixpath
import time
from typing import Any

from trainflow.artifacts.saves import resume_points
from trainflow.backends.base import Backend, Job, Observation
from trainflow.errors import Unreachable
from trainflow.events import log
from trainflow.runs.attempts import policy
from trainflow.runs.attempts.watch import relay, request_cancel
from trainflow.runs.results.checkpoints import is_offered, take_inventory, trusted
from trainflow.runs.retrying import only_warning
from trainflow.runs.state.record import AttemptRecord, Record, now
from trainflow.runs.state.run import Run, assign

# How long after its ranks a job may take to leave the scheduler before it is removed by force.
_EXIT_SECONDS = 15


def status_of(backend: Backend, job: Job) -> dict[str, Any]:
    remote = backend.leader_remote(job)
    return (remote.read_json(job.folder.status) if remote else None) or {}


def is_over(backend: Backend, job: Job) -> bool:
    return status_of(backend, job).get("state") == "ended" or backend.observe(job).phase == "ended"


def is_carrying_on(backend: Backend, job: Job) -> bool:
    """Alive, and nobody has told it to stop."""
    return not is_over(backend, job) and not backend.remotes()[0].exists(job.folder.stop)


def await_end(backend: Backend, job: Job, seconds: float) -> Observation:
    started = time.monotonic()
    while True:
        seen, waited = backend.observe(job), time.monotonic() - started
        if seen.phase not in ("running", "unknown") or waited >= seconds:
            return seen
        time.sleep(min(0.2 + waited / 5, 3))


def cancel(run: Run) -> Record:
    """Stop a run for good, from outside Airflow. Its tasks then fail, and `collect` brings home what it saved."""
    message = "cancelled with 'trainflow cancel'"
    for child in run.children().values():
        if child.exists():
            cancel(child)
    record = run.read()
    if record.trained or (record.state != "running" and not record.unfinished):
        return record
    run.set(state="cancelled", error=message)
    if stop(run, message).trained:  # It finished first.
        return run.set(state="running", error=None)
    return run.set(ended_at=now())


def stop(run: Run, message: str, owner: str | None = None) -> Record:
    """Cancel the run's job if it has one, give its ranks their time to save, and record the end."""
    record = run.read()
    if not record.attempts or owner not in (None, record.owner):
        return record
    attempt = record.attempts[-1]
    workspace = run.workspace(attempt)
    job = workspace.job(attempt)
    if attempt.cause:
        confirm_gone(workspace.backend, job, run.config.model.recovery.lease)
        return record
    if workspace.backend.observe(job).phase != "ended":
        request_cancel(workspace.backend, job, message, owner)
        await_end(workspace.backend, job, run.config.model.recovery.grace + _EXIT_SECONDS)
    return conclude(run, attempt, owner)


def conclude(run: Run, attempt: AttemptRecord, owner: str | None) -> Record:
    workspace = run.workspace(attempt)
    backend, job, recovery = workspace.backend, workspace.job(attempt), workspace.config.model.recovery
    seen = Observation("ended")
    if (status := status_of(backend, job)).get("cause") != "completed":
        seen = await_end(backend, job, _EXIT_SECONDS)
        status = status_of(backend, job)
    remote = backend.leader_remote(job)
    requested = backend.remotes()[0].read_json(job.folder.stop) or {}
    found = policy.diagnose(status, requested, seen, backend.sigterm_means)
    if found["cause"] == "completed":
        _forget_secrets(backend, job)
        backend.cancel(job, gently=True)
    else:
        # Kept on the cluster, since removing the job also removes the scheduler's account of it.
        found = backend.remotes()[0].call("attempts.save_once", path=job.folder.diagnosis, value=found)
        confirm_gone(backend, job, recovery.lease, seen.saw_exit)
    offset = None
    while remote and (answer := relay(remote, job, offset))["more"]:
        offset = answer["offset"]
    return record_end(run, attempt, owner, **found)


def record_end(run: Run, attempt: AttemptRecord, owner: str | None, **found: Any) -> Record:
    ended = attempt.model_copy(update={**found, "ended_at": now()})
    may_go_on = run.config.model.checkpoints and ended.job_id and ended.cause != "completed"
    saves = trusted(run.read(), take_inventory(run, ended)) if may_go_on else []
    points = [save for save in resume_points(saves) if is_offered(save)]

    def finish(record: Record) -> None:
        before = record.attempts[: attempt.number - 1]
        if record.attempts[attempt.number - 1].cause:
            return
        assign(ended, **policy.achievement(before, ended, points))
        reason = policy.refusal([*before, ended], run.config.model.recovery)
        # A task that was cleared cancels its job, and the task that replaces it carries on.
        superseded = ended.stopped_by not in (None, owner) and owner is not None
        verdict = {"verdict": "relaunch"} if reason is None or superseded else {"verdict": "stop", "suspect": None}
        final = ended.model_copy(update=verdict)
        record.attempts[attempt.number - 1] = final
        if final.verdict == "stop" and final.cause != "completed":
            record.error = describe_failure(final, reason)

    return run.update(finish)


def describe_failure(attempt: AttemptRecord, refusal: str | None = None) -> str:
    lines = [f"attempt {attempt.number} ended as {attempt.cause}: {attempt.message}"]
    if attempt.tail and attempt.tail.strip():
        lines += ["Its last lines:", *(f"  | {line}" for line in attempt.tail.strip("\n").split("\n")[-20:])]
    return "\n".join([*lines, *([f"Not relaunched: {refusal}."] if refusal else [])])


def confirm_gone(backend: Backend, job: Job, lease: int, saw_exit: bool = False) -> None:
    """Returns only when no process of the job can still write."""
    started = time.monotonic()
    # The fence: for agents that the scheduler has lost sight of, and for a job that has yet to start.
    fence = {"cause": "killed", "message": "the scheduler gave up on the job", "at_once": True}
    for remote in backend.remotes():
        with only_warning("cannot fence the job off", unless=(Unreachable,)):
            remote.call("attempts.request_stop", folder=job.path, reason=fence)
    while True:
        waited = time.monotonic() - started
        seen = backend.observe(job)
        backend.cancel(job, gently=waited < _EXIT_SECONDS)
        released = seen.phase == "ended" and not seen.lingers
        if released and (saw_exit or seen.saw_exit or _leases_ended(backend, job, lease, waited)):
            break
        if 5 < waited < 8:
            log.info("waiting until job %s is surely gone", job.id or job.name)
        time.sleep(min(0.2 + waited / 2, 3))
    _forget_secrets(backend, job)


def _leases_ended(backend: Backend, job: Job, lease: int, waited: float) -> bool:
    try:
        return not any(
            remote.call("attempts.leases", folder=job.path, lease=lease) for remote in backend.remotes(job.hosts)
        )
    except Unreachable:
        return waited > lease  # A host that answers nobody has stopped its ranks by now.


def _forget_secrets(backend: Backend, job: Job) -> None:
    for remote in backend.remotes():
        remote.remove(posixpath.dirname(job.folder.secrets))
