"""Tells the state of a job on hosts with no scheduler, from what its agents and their files say."""

from collections.abc import Callable, Mapping, Sequence

from trainflow.agent.observations import JobState
from trainflow.agent.processes import in_parallel
from trainflow.agent.serve import attempts, storage
from trainflow.backends.base import Job
from trainflow.backends.hosts import Host
from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.remote import Remote, ask_each


def is_alive(machines: Mapping[str, Host], job: Job, name: str) -> bool | TrainflowError:
    """Whether the job's agent on a host is, or why the host cannot be asked."""
    try:
        state = machines[name].call(attempts.alive, job.path, job.hosts.index(name))
    except TrainflowError as error:
        return error
    machines[name].has_answered()
    return state


def best_informed(remotes: Sequence[Remote], job: Job) -> Remote | None:
    """Where hosts have their own disks, each has a copy of the status. The leader's own is the first to change."""

    def recency(remote: Remote) -> tuple[int, int, bool]:
        status = remote.read_json(job.folder.status) or {}
        return status.get("attempt", 0), status.get("serial", 0), remote.name == status.get("leader", job.hosts[0])

    found = ask_each(remotes, recency)
    return max(found, key=found.__getitem__, default=None)


def observe(machines: Mapping[str, Host], job: Job, with_the_status: Callable[[], Remote | None]) -> JobState:
    leader = job.leader or job.hosts[0]
    if (answer := is_alive(machines, job, leader)) is True:
        return JobState("running")
    names = [name for name in job.hosts if name != leader]
    others = dict(zip(names, in_parallel(lambda name: is_alive(machines, job, name), names), strict=True))
    lingers = True in others.values()
    if len(next_in_line := job.hosts[job.hosts.index(leader) + 1 :]) >= job.nodes:
        status = ((remote := with_the_status()) and remote.read_json(job.folder.status)) or {}
        if status.get("leader") in next_in_line:
            return observe(machines, job.model_copy(update={"leader": status["leader"]}), with_the_status)
        states = [others[name] for name in next_in_line if others[name] is not False]
        if len(states) >= job.nodes and status.get("state") != "ended":
            if True in states:
                return JobState("running", f"{leader} does not answer, and a spare may take its place")
            raise Unreachable(str(states[0]))
    if answer:
        # The host may be dead, or only unreachable from here. It counts as dead if another node has lost it too.
        ended = [name for name, state in others.items() if state is False]
        records = (machines[name].read_json(job.folder.exit_record(job.hosts.index(name))) for name in ended)
        if not any(record and record["gave_up"] for record in records):
            raise Unreachable(str(answer))
        return JobState("ended", f"{leader} answers neither Airflow nor its peers", "node_failure", lingers=lingers)
    log = machines[leader].call(storage.read_tail, job.folder.log(f"agent-{job.hosts.index(leader)}")) or ""
    all_answer = all(isinstance(state, bool) for state in others.values())
    return JobState("ended", log=log, lingers=lingers, saw_exit=all_answer)
