"""A list of hosts with no scheduler. Agents run detached, and reserve their hosts themselves."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

from trainflow.agent import caching, files
from trainflow.agent.observations import JobState
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import Secrets
from trainflow.agent.protocol.launch import Placement
from trainflow.agent.serve import attempts, machine, storage
from trainflow.backends import ssh_jobs
from trainflow.backends.attempt import Attempt
from trainflow.backends.base import Backend, Caveat, Check, Job
from trainflow.backends.hosts import Fault, Host, faults_of, shortage
from trainflow.errors import Busy, TrainflowError, Unreachable
from trainflow.spec.config import Config
from trainflow.transport.credentials import Connection
from trainflow.transport.remote import Remote
from trainflow.transport.ssh import SshTransport


class SshBackend(Backend):
    @staticmethod
    def render(attempt: Attempt, hosts: Sequence[str]) -> tuple[Placement, dict[str, str]]:
        cluster, model = attempt.config.cluster, attempt.config.model
        chosen = hosts or cluster.hosts[: model.nodes + model.recovery.spares]
        return Placement(chosen, shared=cluster.shared_filesystem, exclusive=True, assigns_devices=True), {}

    @cached_property
    def machines(self) -> dict[str, Host]:
        def connection() -> Connection:
            return self.credentials.connection(self.cluster.connection) if self.cluster.connection else Connection()

        transports = {name: SshTransport(connection, name) for name in self.cluster.hosts}
        return {name: Host(each, self.cluster, each.connect_seconds) for name, each in transports.items()}

    def remotes(self, required: Sequence[str] = ()) -> list[Remote]:
        """A host whose root is full or read-only is left out too, unless it is required or all are like that."""
        first, *others = self.machines
        shared = self.cluster.shared_filesystem
        if not others or (shared and not faults_of({first: self.machines[first]})):
            return [self.machines[first]]
        required = () if shared else required
        faults = self._faults(required)
        for name in required:
            if name in faults and not faults[name].answers:
                raise Unreachable(str(faults[name].error))  # Even a refused login may pass, since others are let in.
        usable = [name for name in self.machines if name not in faults or name in required]
        if len(faults) == len(self.machines):
            usable = [name for name, fault in faults.items() if fault.answers]
        for name in faults.keys() - usable:
            self.machines[name].warn(f"going on without {name}: {faults[name].error}")
        return [self.machines[name] for name in usable[: 1 if shared else None]]

    def readable_remotes(self) -> list[Remote]:
        if self.cluster.has_one_filesystem:
            return self.remotes()
        faults = self._faults()
        return [host for name, host in self.machines.items() if name not in faults or faults[name].answers]

    def _faults(self, needed: Sequence[str] = ()) -> dict[str, Fault]:
        """Raises if no host answers."""

        def none_answers() -> bool:
            return sum(not fault.answers for fault in faults.values()) == len(self.machines)

        faults = faults_of(self.machines, needed)
        if none_answers():
            faults = faults_of(self.machines, self.machines)
        if none_answers():
            errors = [fault.error for fault in faults.values()]
            raise next((error for error in errors if isinstance(error, Unreachable)), errors[0]).with_traceback(None)
        return faults

    def known_hosts(self) -> Sequence[str]:
        return list(self.machines)

    def hosts_for(self, config: Config, needs: Sequence[str]) -> tuple[str, ...]:
        def standing(name: str) -> tuple[bool, bool, bool]:
            host = self.machines[name]
            return bool(shortage(host, config)), bool(host.call(storage.missing, needs)), host.call(attempts.busy)

        nodes = config.model.nodes
        for patiently in (False, True):
            faults = self._faults(list(self.machines) if patiently else ()) if len(self.machines) > 1 else {}
            usable = [name for name in config.cluster.hosts or self.machines if name not in faults]
            standings = dict(zip(usable, in_parallel(standing, usable), strict=True))
            fit = sum(not short and (patiently or not unstaged) for short, unstaged, _ in standings.values())
            if not faults or fit >= nodes:
                # A host that lacks something comes last. Its files are staged again, or submitting says what it is.
                ranked = sorted(usable, key=lambda name: standings[name])
                spares = [name for name in ranked[nodes:] if not any(standings[name])]  # None is worth a wait.
                return (*(name for name in usable if name in ranked[:nodes]), *spares[: config.model.recovery.spares])
        raise _too_few(nodes, faults)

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

        leader = start(0)  # Alone, so that hosts with one file system do not race to create the attempt's files.
        in_parallel(start, range(1, len(job.hosts)))
        return f"{job.hosts[0]}:{leader}"

    def observe(self, job: Job, max_age: float = 0) -> JobState:
        return ssh_jobs.observe(self.machines, job, lambda: self.leader_remote(job))

    def cancel(self, job: Job, gently: bool = False) -> None:
        if gently and not self.cluster.has_one_filesystem:
            # No stop file can have reached a leader whose disk is full.
            leader = job.leader or job.hosts[0]
            fault = faults_of({leader: self.machines[leader]}).get(leader)
            gently = not (fault and fault.answers)

        def on(node: int) -> None:
            with contextlib.suppress(TrainflowError):
                self.machines[job.hosts[node]].call(attempts.end, job.path, node, job.name, gently)

        in_parallel(on, range(len(job.hosts)))

    def leader_remote(self, job: Job) -> Remote | None:
        if self.cluster.has_one_filesystem:
            return self.remotes()[0]
        faults = self._faults([job.leader or job.hosts[0]])
        answering = [name for name in job.hosts if name not in faults or faults[name].answers]
        return ssh_jobs.best_informed([self.machines[name] for name in answering], job)

    def log_remote(self, job: Job) -> Remote | None:
        leader = job.leader or job.hosts[0]
        if len(job.hosts) == job.nodes or ssh_jobs.is_alive(self.machines, job, leader) is True:
            return self.machines[leader]
        return self.leader_remote(job)

    def check_attempt(self, attempt: Attempt) -> None:
        config, nodes = attempt.config, attempt.config.model.nodes
        for patiently in (False, True):
            faults = self._faults(list(self.machines) if patiently else ()) if len(self.machines) > 1 else {}
            usable = [host for name, host in self.machines.items() if name not in faults]
            lacking = list(filter(None, in_parallel(lambda host: shortage(host, config), usable)))
            if len(usable) - len(lacking) >= nodes:
                return
        silent = sum(isinstance(fault.error, Unreachable) for fault in faults.values())
        if len(usable) - len(lacking) + silent >= nodes:
            raise _too_few(nodes, faults)
        wrong = [str(fault.error) for fault in faults.values() if not isinstance(fault.error, Unreachable)]
        raise TrainflowError(f"{config.where('resources')}: {lacking[0]}" if lacking else wrong[0])

    @contextlib.contextmanager
    def second_remote(self) -> Iterator[Remote | None]:
        if not self.cluster.shared_filesystem or len(self.machines) < 2:
            yield None
            return
        first = self.remotes()[0]
        others = {name: host for name, host in self.machines.items() if host is not first}
        faults = faults_of(others)
        answering = [host for name, host in others.items() if name not in faults or faults[name].answers]
        if not answering:
            raise Caveat(f"no second host answers: {next(iter(faults.values())).error}")
        yield answering[0]

    def checks(self) -> Iterator[Check]:
        def answers(name: str) -> str:
            self.machines[name].call(storage.open_root, self.cluster.root)
            return f"Python {self.machines[name].call(machine.describe).python}"

        def sharing() -> str:
            first, *others = self.machines.values()
            probe = f"{self.cluster.root}/.probe-{os.urandom(6).hex()}"
            first.write(probe, "")
            blind = [remote for remote in others if not remote.exists(probe)]
            if blind and self.cluster.shared_filesystem:
                time.sleep(blind[0].call(caching.seconds, probe, self.cluster.cache_seconds))
                blind = [remote for remote in blind if not remote.exists(probe)]
            first.call(files.remove, probe)
            if blind and self.cluster.shared_filesystem:
                problem = f"{blind[0].name} does not see the files of {first.name}"
                raise TrainflowError(f"{problem}; set 'shared_filesystem: false'")
            if len(blind) < len(others) and not self.cluster.shared_filesystem:
                raise TrainflowError("the hosts do share the root; set 'shared_filesystem: true'")
            return "separate on each host" if blind else "shared"

        if len(self.machines) > 1:
            for name in self.machines:
                yield f"host {name}", partial(answers, name)
            yield "file system", sharing

    def close(self) -> None:
        in_parallel(Host.close, vars(self).get("machines", {}).values())


def _too_few(nodes: int, faults: Mapping[str, Fault]) -> Busy:
    needed = "1 host is needed" if nodes == 1 else f"{nodes} hosts are needed"
    return Busy(f"{needed}, and too few can be used: {'; '.join(str(fault.error) for fault in faults.values())}")
