"""What `policy` decides from: plain facts, as the leader, a scheduler or the run's record has them."""

from __future__ import annotations

from typing import Any, Literal, Mapping, NamedTuple, Sequence

from trainflow.agent.protocol.documents import Action, Cause, Diagnosis, Status, StopRequest

EventKind = Literal[
    "finished", "not_started", "node_lost", "signalled", "deadline", "no_activity", "data_lost", "unhealthy"
]


class Event(NamedTuple):
    """What ended an attempt, other than a failed process or a request to stop."""

    kind: EventKind
    message: str
    host: str | None = None
    tail: str | None = None
    rank: int | None = None


class Sign(NamedTuple):
    """What a failed process's last lines and exit status say of the reason."""

    kind: Literal["", "hardware", "network", "timeout", "rule"] = ""
    evidence: str = ""
    then: Action | None = None
    host: str | None = None
    """Where it happened; None if the process spans several hosts and does not say."""
    peer: str | None = None
    """What it lost its connection to: an address as the node reports it, which the leader turns into a host."""


class Stack(NamedTuple):
    """Where a rank was when its job hung."""

    rank: int
    host: str
    frames: Sequence[str] = ()
    """Those of its main thread, innermost first."""
    line: str = ""
    """The source line of the innermost frame."""
    is_frozen: bool = False
    """It had been stopped, or was stuck in the kernel."""
    collectives: Mapping[str, int] = {}
    """From PyTorch's flight recorder: how many it has entered, in each process group."""
    is_waiting: bool | None = None
    """Whether it is in a collective, where the recorder or a timeout says so."""


class Exit(NamedTuple):
    """A process that has ended. One with no rank is a tool, such as mpirun."""

    name: str
    label: str
    node: int
    host: str
    rank: int | None
    code: int
    at: float
    tail: str = ""
    oom_killed: bool = False
    ranks_started: bool = True
    sign: Sign = Sign()


class JobState(NamedTuple):
    """What a back end sees of a job."""

    phase: Literal["queued", "running", "ended", "unknown"]
    detail: str = ""
    reason: Cause | None = None
    """Why it ended according to the scheduler, in trainflow's words."""
    log: str = ""
    """The last lines of the scheduler's own log."""
    lingers: bool = False
    """The outcome is known, but something of the job is left that `cancel` must remove."""
    saw_exit: bool = False
    """The scheduler saw the agents exit, so there is no need to wait for their leases to run out."""


class ResumePoint(NamedTuple):
    label: str
    name: str
    attempt: int
    """Which attempt wrote it; 0 if that is not known."""
    step: int | None = None
    position: tuple[int, int] | None = None
    written_at: float | None = None


class Observed(NamedTuple):
    """All that is known of the end of one attempt. The leader knows only the first three."""

    event: Event | None = None
    failures: Sequence[Exit] = ()
    stop: StopRequest | None = None
    status: Status | None = None
    job: JobState | None = None
    signal_means_preemption: bool = False
    saved: Diagnosis | None = None
    """What an earlier look concluded, when the scheduler still knew the job."""
    resume_points: Sequence[ResumePoint] = ()
    """The run's, oldest first."""


class Outcome(NamedTuple):
    """The fields of an attempt's record that later decisions depend on. `AttemptRecord` describes them."""

    number: int
    cause: Cause | None = None
    resumed_from: str | None = None
    reached: tuple[int, int] | None = None
    newest: str | None = None
    newest_name: str | None = None
    progress: bool = False
    suspect: str | None = None
    verdict: Literal["relaunch", "stop", "reopened"] | None = None
    then: Action | None = None
    in_job_of: int | None = None
    saved_at: float | None = None

    @classmethod
    def from_json(cls, document: Any) -> Outcome:
        return cls(**{**document, "reached": document["reached"] and tuple(document["reached"])})
