"""Slurm, from a login node over SSH or from this machine. A job is judged by its state, never by an exit code."""

import posixpath
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Cause, Secrets
from trainflow.agent.protocol.launch import Placement
from trainflow.agent.protocol.replies import Completed
from trainflow.agent.serve import attempts, machine, storage
from trainflow.backends.attempt import Attempt
from trainflow.backends.base import Backend, Check, Job
from trainflow.backends.slurm.sbatch import SCHEDULER_LOG, batch_script
from trainflow.errors import TrainflowError, Unreachable, last_line
from trainflow.spec.config import Config
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.channel import LocalTransport
from trainflow.transport.credentials import Credentials
from trainflow.transport.remote import Remote
from trainflow.transport.ssh import SshTransport

_SCRIPT = "job.sbatch"
_QUEUED = "PENDING CONFIGURING POWER_UP_NODE REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING"
_RUNNING = "RUNNING COMPLETING RESIZING SIGNALING STAGE_OUT STOPPED SUSPENDED UPDATE_DB"
_ENDED: dict[str, Cause | None] = {
    "COMPLETED": None,
    "FAILED": None,
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "out_of_memory",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "LAUNCH_FAILED": "node_failure",
    "RECONFIG_FAIL": "node_failure",
}
_NEVER_GRANTED = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|DependencyNeverSatisfied"
    r"|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
)
# What slurmstepd leaves in the job's log, which outlives Slurm's memory of the job.
_IN_LOG: tuple[tuple[str, Cause], ...] = (
    (r"[Ee]xceeded (job )?memory limit|oom[-_]kill", "out_of_memory"),
    (r"DUE TO TIME LIMIT", "time_limit"),
    (r"DUE TO (PREEMPTION|JOB REQUEUE)", "preempted"),
    (r"DUE TO NODE FAILURE", "node_failure"),
    (r"\*\*\* JOB \d+ ON \S+ CANCELLED AT", "cancelled"),
)
_NO_ANSWER = re.compile(
    r"Unable to contact|timed out|Zero Bytes|Connection re|temporarily unable|standby|Communication", re.IGNORECASE
)


class Row(NamedTuple):
    id: str
    state: str
    reason: str


def interpret(row: Row) -> JobState:
    if row.state in _QUEUED.split():
        if _NEVER_GRANTED.fullmatch(row.reason):
            cure = "check 'resources' and 'slurm' against the limits"
            detail = f"Slurm will never start job {row.id}: {row.reason}; {cure}"
            return JobState("ended", detail, "cannot_start", lingers=True)
        return JobState("queued", row.state if row.reason == "None" else f"{row.state} ({row.reason})")
    if row.state in _RUNNING.split():
        return JobState("running", "" if row.state in ("RUNNING", "COMPLETING") else row.state)
    if row.state in _ENDED:
        cause = _ENDED[row.state]
        return JobState("ended", f"Slurm says {row.state}", cause, saw_exit=cause != "node_failure")
    return JobState("unknown", f"Slurm says {row.state}, a state that trainflow does not know")


class SlurmBackend(Backend):
    def __init__(self, cluster: Cluster, credentials: Credentials, start_timeout: int) -> None:
        super().__init__(cluster, credentials, start_timeout)
        connection = cluster.connection
        transport = SshTransport(lambda: credentials.connection(connection)) if connection else LocalTransport()
        self.login = Remote(transport, cluster.python)
        self._needs_profile = False
        self._uid: int | None = None
        self._polling = threading.Lock()
        self._polled = float("-inf")
        self._queue: dict[str, list[Row]] | Unreachable = {}

    @staticmethod
    def render(attempt: Attempt, hosts: Sequence[str]) -> tuple[Placement, dict[str, str]]:
        model = attempt.config.model
        script = model.launcher.is_batch_script
        scancel = ["scancel", f"--signal={model.recovery.signal.removeprefix('SIG')}", "$SLURM_JOB_ID"]
        placement = Placement(
            index_variable="" if script else "SLURM_NODEID",
            identity_variable="SLURM_JOB_ID",
            first_node_only=script,
            time_left=["squeue", "--noheader", "--jobs=$SLURM_JOB_ID", "--format=%L"],
            signal_steps=scancel if script else (),
        )
        return placement, {_SCRIPT: batch_script(attempt)}

    @staticmethod
    def ignored(config: Config) -> Iterator[str]:
        if config.model.launcher.needs.worker_resources:
            yield "Slurm gives all nodes the same resources: the larger of resources and worker_resources"

    def remotes(self, required: Sequence[str] = ()) -> list[Remote]:
        return [self.login]

    def submit(self, job: Job, files: Mapping[str, str], secrets: Secrets) -> str:
        # Slurm accepts duplicate names, so submit under a lock, and look for the name in case a reply was lost.
        with self.login.open(storage.Lock, job.folder.submit_lock):
            if known := self.login.read_json(job.folder.scheduler_id):
                return known
            if rows := self._read_queue(f"--name={job.name}").get(job.name):
                return rows[0].id
            if started := self.login.call(attempts.started_as, folder=job.path):
                return started
            self.login.write_json(job.folder.secrets, secrets, 0o600, replace=False)
            done = self._command("sbatch", "--parsable", _SCRIPT, cwd=job.path, profile=True)
            found: list[str] = re.findall(r"^(\d+)(?:;.*)?$", done.out, re.MULTILINE)
            if done.code or not found:
                raise _refusal(done)
            self.login.write_json(job.folder.scheduler_id, found[-1])
            return found[-1]

    def observe(self, job: Job, max_age: float = 0) -> JobState:
        # A job that an older poll lacks may just have been submitted since.
        rows = self._rows(job, max_age) or (max_age and self._rows(job, 0)) or self._accounting(job)
        seen = [interpret(row) for row in sorted(rows, key=lambda row: row.id != job.id)]
        if live := next((observation for observation in seen if observation.phase != "ended"), None):
            return live
        ended = seen[0] if seen else JobState("ended", "Slurm has forgotten the job")
        log = self.login.call(storage.read_tail, posixpath.join(job.path, SCHEDULER_LOG)) or ""
        logged = next((cause for pattern, cause in _IN_LOG if re.search(pattern, log)), None)
        cause = logged if logged and (logged == "out_of_memory" or not seen) else ended.reason
        return ended._replace(reason=cause, log=log)

    def cancel(self, job: Job, gently: bool = False) -> None:
        state = ["--state=PENDING"] if gently else []
        done = self._command("scancel", f"--user={self._user()}", f"--name={job.name}", *state)
        if done.code:
            raise Unreachable(f"scancel failed: {done.err.strip()}")

    def check_attempt(self, attempt: Attempt) -> None:
        done = self._command("bash", "-c", 'printf %s "$0" | sbatch --test-only', batch_script(attempt), profile=True)
        # Its other complaints may pass by themselves, as when nodes are drained.
        if done.code and re.search(r"invalid|unrecognized|ambiguous|not found", done.err, re.IGNORECASE):
            raise _refusal(done)

    def checks(self) -> Iterator[Check]:
        def scheduler() -> str:
            done = self._command("sinfo", "--noheader", "--format=%P")
            if done.code:
                raise TrainflowError(f"{done.err.strip()}; 'connection' must lead to a login node of a running Slurm")
            self._read_queue()
            return f"{self._command('sinfo', '--version').out.strip()}, partitions {', '.join(done.out.split())}"

        def accounting() -> str:
            return "off, which is fine" if self._command("sacct", "--noheader", "--jobs=1").code else "on"

        yield "scheduler", scheduler
        yield "accounting", accounting

    def close(self) -> None:
        self.login.close()

    def _user(self) -> int:
        if self._uid is None:
            self._uid = self.login.call(machine.describe).uid
        return self._uid

    def _command(self, *argv: str, cwd: str | None = None, profile: bool = False) -> Completed:
        """Some sites put Slurm on the PATH only in a login shell, and a job expects that shell's environment."""
        if not (profile or self._needs_profile):
            done = self.login.run(*argv, cwd=cwd)
            if done.code != 127:
                return done
            self._needs_profile = True
        return self.login.run("bash", "-lc", 'cd "$0" && exec "$@"', cwd or ".", *argv, cwd=cwd)

    def _rows(self, job: Job, max_age: float) -> list[Row]:
        asked = time.monotonic()
        with self._polling:
            if self._polled < asked - max_age:
                self._polled = time.monotonic()
                try:
                    self._queue = self._read_queue()
                except Unreachable as error:
                    self._queue, self._polled = error, time.monotonic()
            if isinstance(self._queue, Unreachable):
                raise self._queue.with_traceback(None)
            return self._queue.get(job.name, [])

    def _read_queue(self, *filters: str) -> dict[str, list[Row]]:
        """All of this user's jobs in one call. Asking by id would make "forgotten" look like "Slurm is down"."""
        everything = ["--all", "--states=all", f"--user={self._user()}"]
        done = self._command("squeue", "--noheader", *everything, "--format=%i|%T|%r|%j", *filters)
        if done.code:
            raise Unreachable(f"Slurm does not answer: {last_line(done.err)}")
        queue: dict[str, list[Row]] = {}
        for *fields, name in (line.split("|", 3) for line in done.out.splitlines() if line.count("|") >= 3):
            queue.setdefault(name, []).append(Row(*fields))
        return queue

    def _accounting(self, job: Job) -> list[Row]:
        """Only a final state counts: accounting lags, and can list a job as running long after its end."""
        if not job.id:
            return []
        columns = "--format=JobName%99,State"
        done = self._command("sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={job.id}", columns)
        states = re.findall(rf"^{re.escape(job.name)}\|([A-Z_]+)", done.out, re.MULTILINE)
        return [Row(job.id, state, "None") for state in states[-1:] if state in _ENDED]


def _refusal(done: Completed) -> TrainflowError:
    words = " ".join(done.err.replace("sbatch: error: ", "").split()) or f"sbatch exited with status {done.code}"
    if _NO_ANSWER.search(words):
        return Unreachable(f"Slurm does not answer: {words}")
    return TrainflowError(f"Slurm refused the job: {words}; check 'resources' and 'slurm'")
