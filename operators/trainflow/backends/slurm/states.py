"""What a job's state, its reason for waiting and its log mean."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Cause

_QUEUED = "PENDING CONFIGURING POWER_UP_NODE REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING"
_RUNNING = "RUNNING COMPLETING RESIZING SIGNALING STAGE_OUT STOPPED SUSPENDED UPDATE_DB"
ENDED: dict[str, Cause | None] = {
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
# What slurmstepd leaves in the job's log, which outlives Slurm's memory of the job.
_IN_LOG: tuple[tuple[str, Cause], ...] = (
    (r"[Ee]xceeded (job )?memory limit|oom[-_]kill", "out_of_memory"),
    (r"DUE TO TIME LIMIT", "time_limit"),
    (r"DUE TO (PREEMPTION|JOB REQUEUE)", "preempted"),
    (r"DUE TO NODE FAILURE", "node_failure"),
    (r"\*\*\* JOB \d+ ON \S+ CANCELLED AT", "cancelled"),
)
# Slurm holds such a job and does not look at it again. InvalidAccount and InvalidQOS are looked at again, and pass.
_NEVER_GRANTED = ("BadConstraints", "DependencyNeverSatisfied")
# These depend only on the request and the limits, but Slurm reports them for whichever partition or QOS it tried last.
_OVER_A_LIMIT = re.compile(
    r"PartitionTimeLimit|MaxMemPerLimit|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
)
# Slurm also gives these while nodes are down or drained.
_MAYBE_TOO_LARGE = ("PartitionNodeLimit", "PartitionConfig")


class Row(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def may_never_start(self) -> bool:
        """If so, `never_starts` can tell."""
        return self.state == "PENDING" and bool(self.reason in _MAYBE_TOO_LARGE or _OVER_A_LIMIT.fullmatch(self.reason))


class Request(NamedTuple):
    """As squeue prints it with REQUEST_FORMAT."""

    partitions: str
    qos: str
    time: str
    nodes: str
    cpus: str


class Partition(NamedTuple):
    """As sinfo prints it with PARTITION_FORMAT. `nodes` and `cpus` count those that are down too."""

    name: str
    time: str
    job_size: str
    nodes: str
    cpus: str

    def is_too_small(self, request: Request) -> bool:
        least, _, most = self.job_size.partition("-")
        if _count(self.nodes) == 0:  # Emptied for maintenance.
            return False
        return (
            _seconds(request.time) > (_seconds(self.time) or float("inf"))
            or not _count(least) <= _count(request.nodes) <= min(_count(most or least), _count(self.nodes))
            or _count(request.cpus) > _count(self.cpus.rpartition("/")[2])
        )


REQUEST_FORMAT = "--format=%P|%q|%l|%D|%C"
PARTITION_FORMAT = "--format=%R|%l|%s|%D|%C"


def never_starts(row: Row, request: Request, partitions: Sequence[Partition]) -> bool:
    """Whether the limit that holds a job back applies wherever the job may run."""
    if _OVER_A_LIMIT.fullmatch(row.reason) and "," not in request.partitions + request.qos:
        return True
    allowed = [partition for partition in partitions if partition.name in request.partitions.split(",")]
    return bool(allowed) and all(partition.is_too_small(request) for partition in allowed)


def interpret(row: Row, is_hopeless: bool = False) -> JobState:
    if row.state in _QUEUED.split():
        if is_hopeless or row.reason in _NEVER_GRANTED:
            cure = "check 'resources' and 'slurm' against the limits"
            detail = f"Slurm will never start job {row.id}: {row.reason}; {cure}"
            return JobState("ended", detail, "cannot_start", lingers=True)
        return JobState("queued", row.state if row.reason == "None" else f"{row.state} ({row.reason})")
    if row.state in _RUNNING.split():
        return JobState("running", "" if row.state in ("RUNNING", "COMPLETING") else row.state)
    if row.state in ENDED:
        cause = ENDED[row.state]
        return JobState("ended", f"Slurm says {row.state}", cause, saw_exit=cause != "node_failure")
    return JobState("unknown", f"Slurm says {row.state}, a state that trainflow does not know")


def cause_in(log: str) -> Cause | None:
    return next((cause for pattern, cause in _IN_LOG if re.search(pattern, log)), None)


def _seconds(clock: str) -> float:
    """0 if it is not set."""
    if match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", clock):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return float("inf") if clock.lower() in ("unlimited", "infinite") else 0


def _count(text: str) -> float:
    """Slurm may print 2048 as 2K, and a request as a range."""
    if match := re.match(r"([\d.]+)([KM]?)", text):
        return float(match[1]) * {"": 1, "K": 1 << 10, "M": 1 << 20}[match[2]]
    return float("inf")
