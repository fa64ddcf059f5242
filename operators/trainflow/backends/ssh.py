"""A list of hosts with no scheduler. Agents run detached, and reserve their hosts themselves."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

from trainflow.agent import files
from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Secrets
from trainflow.agent.protocol.launch import Placement
from trainflow.agent.serve import attempts, machine, storage
from trainflow.backends.attempt import Attempt
from trainflow.backends.base import Backend, Check, Job
from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.credentials import Connection
from trainflow.transport.remote import Remote, in_parallel
from trainflow.transport.ssh import SshTransport


class SshBackend(Backend):
    @staticmethod
    def render(attempt: Attempt, hosts: Sequence[str]) -> tuple[Placement, dict[str, str]]:
        cluster = attempt.config.cluster
        chosen = hosts or cluster.hosts[: attempt.config.model.nodes]
        return Placement(chosen, shared=cluster.shared_filesystem, exclusive=True), {}

    @cached_property
    def machines(self) -> dict[str, Remote]:
        def connection() -> Connection:
            return self.credentials.connection(self.cluster.connection) if self.cluster.connection else Connection()

        return {name: Remote(SshTransport(connection, name), self.cluster.python) for name in self.cluster.hosts}

    def _answering(self, names: Sequence[str], required: Sequence[str] = ()) -> list[str]:
        def failure(name: str) -> Unreachable | None:
            try:
                self.machines[name].call(storage.missing, [])
            except Unreachable as error:
                return error
            return None

        failures = dict(zip(names, in_parallel(failure, names), strict=True))
        for name, error in failures.items():
            if error and (name in required or all(failures.values())):
                raise error
        return [name for name, error in failures.items() if not error]

    def remotes(self, required: Sequence[str] = ()) -> list[Remote]:
        names = list(self.machines)
        if len(names) == 1:
            return list(self.machines.values())
        if self.cluster.shared_filesystem:
            with contextlib.suppress(Unreachable):
                return [self.machines[self._answering(names[:1])[0]]]
            return [self.machines[self._answering(names)[0]]]
        return [self.machines[name] for name in self._answering(names, required)]

    def choose_hosts(self, nodes: int, needs: Sequence[str]) -> tuple[str, ...]:
        answering = self._answering(list(self.machines))
        ready = [name for name in answering if not self.machines[name].call(storage.missing, needs)]
        if len(ready) < nodes and len(answering) < len(self.machines):
            silent = ", ".join(sorted(set(self.machines) - set(answering)))
            raise Unreachable(f"{nodes} hosts are needed, and there is no answer from {silent}")
        # A host that lacks something comes last, and submitting then says what.
        ranked = sorted(answering, key=lambda name: (name not in ready, self.machines[name].call(attempts.busy)))
        return tuple(name for name in self.machines if name in ranked[:nodes])

    def addresses(self, hosts: Sequence[str]) -> list[str]:
        # A host's name here may be an alias that only Airflow's ~/.ssh/config knows.
        facts = self.machines[hosts[0]].call(machine.describe)
        return list(dict.fromkeys(filter(None, (hosts[0], facts.address, facts.hostname))))

    def submit(self, job: Job, files: Mapping[str, str], secrets: Secrets) -> str:
        first = self.machines[job.hosts[0]]
        secrets = first.read_json(job.folder.secrets) or secrets
        first.write_json(job.folder.secrets, secrets, 0o600, replace=False)

        def start(node: int) -> int:
            remote = self.machines[job.hosts[node]]
            remote.write_json(job.folder.secrets, secrets, 0o600, replace=False)
            argv = job.folder.agent_command(self.cluster.python, "node", job.path, str(node))
            return remote.call(attempts.start, job.path, node, argv)

        return f"{job.hosts[0]}:{in_parallel(start, range(job.nodes))[0]}"

    def observe(self, job: Job, max_age: float = 0) -> JobState:
        def alive(node: int) -> bool | None:
            with contextlib.suppress(Unreachable):
                return self.machines[job.hosts[node]].call(attempts.alive, job.path, node)
            return None

        leader = alive(0)
        if leader:
            return JobState("running")
        others = in_parallel(alive, range(1, job.nodes))
        if leader is None:
            # The host may be dead, or only unreachable from here. It counts as dead if another node has lost it too.
            ended = [node for node, state in enumerate(others, 1) if state is False]
            records = (self.machines[job.hosts[node]].read_json(job.folder.exit_record(node)) for node in ended)
            if not any(record and record["gave_up"] for record in records):
                raise Unreachable(f"cannot reach {job.hosts[0]}")
            detail = f"{job.hosts[0]} answers neither Airflow nor its peers"
            return JobState("ended", detail, "node_failure", lingers=any(others))
        log = self.machines[job.hosts[0]].call(storage.read_tail, job.folder.log("agent-0")) or ""
        return JobState("ended", log=log, lingers=any(others), saw_exit=None not in others)

    def cancel(self, job: Job, gently: bool = False) -> None:
        def on(node: int) -> None:
            with contextlib.suppress(Unreachable):
                self.machines[job.hosts[node]].call(attempts.end, job.path, node, job.name, gently)

        in_parallel(on, range(job.nodes))

    def leader_remote(self, job: Job) -> Remote | None:
        hosts = self.remotes()
        if self.cluster.has_one_filesystem:
            return hosts[0]
        return next((remote for remote in hosts if remote.name == job.hosts[0]), None)

    def log_remote(self, job: Job) -> Remote | None:
        return self.machines[job.hosts[0]]

    def check_attempt(self, attempt: Attempt) -> None:
        config, resources = attempt.config, attempt.config.model.resources
        needed = int(resources.cpus_per_process or 0) * config.model.processes_per_node
        for remote in self.remotes() if resources.bind_cpus else ():
            cores = remote.call(machine.describe).cpus
            if cores < needed:
                problem = f"bind_cpus needs {needed} cores, and {remote.name} has {cores}"
                cure = "lower cpus_per_process or processes_per_node"
                raise TrainflowError(f"{config.where('resources')}: {problem}; {cure}")

    def checks(self) -> Iterator[Check]:
        def answers(name: str) -> str:
            return f"Python {self.machines[name].call(machine.describe).python}"

        def sharing() -> str:
            first, *others = self.machines.values()
            probe = f"{self.cluster.root}/.probe-{os.urandom(6).hex()}"
            first.write(probe, "")
            blind = [remote.name for remote in others if not remote.exists(probe)]
            first.call(files.remove, probe)
            if blind and self.cluster.shared_filesystem:
                problem = f"{blind[0]} does not see the files of {first.name}"
                raise TrainflowError(f"{problem}; set 'shared_filesystem: false'")
            if len(blind) < len(others) and not self.cluster.shared_filesystem:
                raise TrainflowError("the hosts do share the root; set 'shared_filesystem: true'")
            return "separate on each host" if blind else "shared"

        if len(self.machines) > 1:
            for name in self.machines:
                yield f"host {name}", partial(answers, name)
            yield "file system", sharing

    def close(self) -> None:
        in_parallel(Remote.close, vars(self).get("machines", {}).values())
