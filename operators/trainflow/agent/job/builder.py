"""Builds the commands that one node starts, from launch.json and from what is known only at run time."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import re
import string
import time
from typing import Any, Mapping, Sequence

from trainflow.agent import devices, files, processes
from trainflow.agent.job import environment, stacks
from trainflow.agent.job.children import Start
from trainflow.agent.job.context import Context
from trainflow.agent.job.link import resolves
from trainflow.agent.job.output import Mask
from trainflow.agent.job.tools import ascend, containers, mpi, python_start, roles, slurm, sshd
from trainflow.agent.protocol.documents import Secrets
from trainflow.agent.protocol.launch import Launch, Process

_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


class Builder:
    def __init__(self, context: Context, secrets: Secrets) -> None:
        """For `setup`, which leaves its shell's state in `env` and `cwd`."""
        launch, index = context.launch, context.agent
        self.context = context
        self.attempt = context.folder
        self.launch = launch
        self.index = index
        """The node's number."""
        self.hosts: list[str] = []
        self.secrets = secrets
        self.mask = Mask(secrets["env"].values())
        self.folder = context.folder.node(index)
        self.cwd = launch.workdir
        self.hostfile = launch.hostfile or os.path.join(self.folder, "hostfile")
        self.own = {
            "TRAINFLOW_NODE_RANK": str(index),
            "TRAINFLOW_HOSTFILE": self.hostfile,
            processes.JOB_VARIABLE: launch.job,
        }
        self.wanted = {**launch.env, **secrets["env"], **self.own}
        self.share = launch.share(index)
        defaults = {**stacks.variables(context), **self.share.defaults, **launch.placement.defaults}
        self.env = {**environment.inherited(defaults), **self.wanted}
        if path := launch.placement.path:
            self._add_to_path(path)
        self.activation = ""
        """A shell line that activates the model's virtual environment."""
        self.values: dict[str, str] = {}
        self.addresses: list[str] = []
        self.by_rank = {process.rank: process for process in launch.processes}

    def for_attempt(self, launch: Launch, node: int) -> Builder:
        """A builder that starts from what `setup` left, with the variables that differ in this attempt."""
        other = copy.copy(self)
        other.launch, other.index, other.attempt = launch, node, self.context.attempt(launch.attempt)
        other.own = {**self.own, "TRAINFLOW_NODE_RANK": str(node)}
        other.wanted = {**launch.env, **self.secrets["env"], **other.own}
        other.env = {**self.env, **dict(other.wanted.items() - self.wanted.items())}
        return other

    @property
    def setup(self) -> list[str]:
        """The environment comes after the cluster's lines, which may load another Python, and before the model's."""
        steps, recipe = list(self.launch.setup), self.launch.environment
        if recipe and not self.launch.container:
            steps.insert(recipe.activate_after, self.activation)
        return steps

    def describe(self) -> dict[str, Any]:
        """Check this node, and say what the others need to know of it."""
        cores, allowed = self.launch.cores_per_rank * self.launch.slots, os.sched_getaffinity(0)
        if cores > len(allowed):
            cure = "lower cpus_per_process or processes_per_node"
            raise files.AgentError(f"bind_cpus needs {cores} cores, but the job may use {len(allowed)} here; {cure}")
        self._await_names(self.context.hosts)
        if self.launch.ascend and not self.launch.ascend.table:
            return {"devices": ascend.read_devices(self.launch.ascend.hccn_conf, self.launch.slots)}
        return roles.describe(self.launch) if self.launch.roles else {}

    def arrange(self, hosts: list[str], peers: list[dict[str, Any]], port: int) -> list[tuple[Process, Start]]:
        """Write what the processes need, and return those that this agent starts itself."""
        if self.context.has_spares:
            self._await_names(hosts)
        self.hosts, self.addresses = hosts, [peer["address"] for peer in peers]
        self.values = self._values(peers, port)
        self._write_hostfile(hosts)
        if self.launch.placement.assigns_devices and not self.launch.ascend:  # A rank table names its own devices.
            self.env.update(devices.assign(self.share, self.env, self.wanted))
        if self.launch.placement.ssh:
            wrappers = os.path.join(self.folder, "bin")
            self._add_to_path(wrappers)
            sshd.start(self.secrets["ssh_key"], self.secrets["ssh_public_key"], self.env, wrappers)
        if self.launch.shims:
            self._add_to_path(self.context.folder.shims)
        if source := self.launch.at_python_start:
            self.env["PYTHONPATH"] = python_start.install(source, os.path.join(self.folder, "python"), self.env)
        if self.launch.mpi_through_agents:
            self.env = mpi.through_agents(self.env)
        for name, command in self.launch.commands.items():
            if command.script:
                files.write(os.path.join(self.folder, name), os.fsencode(command.script), 0o755)
        mine = [p for p in self.launch.processes if p.node == self.index and not p.started_by]
        if settings := self.launch.ascend:
            environment.raise_process_limit()
            pairs = ascend.arrange(settings.table, peers, self.index, os.path.join(self.folder, "rank_table.json"))
            return [self._ascend_rank(self.by_rank[rank], device) for rank, device in pairs]
        return [(process, self._tool(process) if process.rank is None else self._rank(process)) for process in mine]

    def _values(self, peers: list[dict[str, Any]], port: int) -> dict[str, str]:
        """What a launcher may write as `${NAME}`."""
        return {
            "MASTER_ADDR": self.addresses[0],
            "MASTER_PORT": str(port),
            "NODE_ADDR": self.addresses[self.index],
            "NODE_DIR": self.folder,
            "HOST_OF_EACH_RANK": ",".join(host for host in self.hosts for _ in range(self.launch.slots)),
            "JOB_PASSWORD": hashlib.sha256(f"for the program {self.secrets['token']}".encode()).hexdigest(),
            "ADDRESSES_BY_ROLE": roles.addresses_by_role(self.launch.roles, peers) if self.launch.roles else "",
        }

    def _await_names(self, hosts: Sequence[str]) -> None:
        """Of as many of `hosts` as the job has nodes."""
        deadline = time.monotonic() + self.launch.limits.start_timeout
        unknown = hosts if self.launch.placement.resolve_hosts else ()
        while len(unknown := [host for host in unknown if not resolves(host)]) > len(hosts) - self.launch.agents:
            if time.monotonic() > deadline:
                raise files.AgentError(f"the name {unknown[0]} does not resolve; check the cluster's DNS")
            time.sleep(0.1)

    def ranks_for_tool(self, request: dict[str, Any]) -> list[tuple[Process, Start]]:
        """The processes that a tool's shim stands for."""
        given: dict[str, str] = request["env"]
        if self.launch.scheduler_variables.items() & given.items():
            wanted = [self.by_rank[0]._replace(rank=None, name="scheduler", env={})]
        elif ranks := [given[name] for name in self.launch.rank_variables if name in given]:
            wanted = [self.by_rank[int(ranks[0])]]
        elif self.launch.shim_may_have_no_rank:
            wanted = [process for process in self.launch.processes if process.node == self.index and process.command]
        else:
            raise files.AgentError(f"the tool started a rank without setting {self.launch.rank_variables[0]}")
        return [self._rank_for_tool(process, request) for process in wanted]

    def _rank_for_tool(self, process: Process, request: dict[str, Any]) -> tuple[Process, Start]:
        taken = re.compile(self.launch.taken_from_tool, re.DOTALL)
        given = {name: value for name, value in request["env"].items() if taken.fullmatch(name)}
        if self.launch.container and not self.launch.mpi_through_agents:
            given = {name: value for name, value in given.items() if not name.startswith(containers.SET_BY_CONTAINER)}
        if self.launch.mpi_through_agents:
            # mpirun's arguments may map ranks to nodes in another way than the plan's.
            local = next((given[name] for name in _LOCAL_RANK_VARIABLES if name in given), process.env["LOCAL_RANK"])
            given = {**given, **self._fill_all(process.env), "LOCAL_RANK": local}
        if descriptors := request["descriptors"]:
            given["PMI_FD"] = str(descriptors[0])
        start = self._rank(process, given)
        return process, start._replace(cpus=start.cpus or request["cpus"], descriptors=descriptors)

    def helper(self, command: str) -> Start:
        """An MPI daemon that mpirun asked for."""
        env, log = mpi.without_scheduler(self.env), self.attempt.log(f"mpi-{self.index}")
        return Start("mpi", ["sh", "-c", command], env, self.cwd, [log], may_daemonize=True)

    def _add_to_path(self, folder: str) -> None:
        self.env["PATH"] = f"{folder}:{self.env.get('PATH', os.defpath)}"

    def _fill(self, text: str) -> str:
        return string.Template(text).substitute(self.values)

    def _fill_all(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: self._fill(value) for name, value in env.items()}

    def _tool(self, process: Process) -> Start:
        argv = [self._fill(word) for word in process.argv]
        env = {**self.env, **self._fill_all(process.env)}
        start = Start(process.name, argv, env, self.cwd, [self.attempt.log(f"{process.name}-{self.index}")])
        if self.launch.tool_is_srun:
            return start._replace(env=slurm.for_srun(env))
        if not self.launch.mpi_through_agents:
            return self._contained(start)
        env = mpi.without_scheduler(env)
        return start._replace(argv=mpi.complete(argv, env, self.addresses, self.launch.slots, self.folder), env=env)

    def _rank(self, process: Process, given: dict[str, str] | None = None) -> Start:
        env = {**self.env, **self._fill_all(process.env), **(given or {}), **self.own}
        if "SLURM_JOB_ID" in env and "RANK" in process.env:
            env.update(slurm.for_rank(env, self.index, self.launch.agents, self.launch.slots))
        elif "SLURM_JOB_ID" in env and "NODE_RANK" in process.env:
            env.update(slurm.for_node(self.index, self.launch.agents))
        if "SLURM_JOB_ID" in env and self.context.has_spares:
            env.update(slurm.without_spares(self.index, self.hosts))
        cores = self.launch.cores_per_rank
        first = int(env.get("LOCAL_RANK", 0)) * cores
        assert process.command
        command = self.launch.commands[process.command]
        script = [os.path.join(self.folder, process.command)] if command.script else []
        argv = [*process.before, *script, *command.argv]
        cpus = sorted(os.sched_getaffinity(0))[first : first + cores]
        logs = [self.attempt.log(process.name)]
        start = Start(process.name.replace("-", " "), argv, env, process.cwd or self.cwd, logs, cpus)
        return self._contained(start._replace(must_finish=self.launch.makes_data))

    def _ascend_rank(self, process: Process, device: int) -> tuple[Process, Start]:
        self.values["DEVICE_ID"] = str(device)
        start = self._rank(process)
        hidden = {
            containers.PACKED,
            *self.secrets["env"],
            *(f"APPTAINERENV_{name}" for name in self.secrets["env"]),
        }
        shown = {name: self.mask(os.fsencode(value)) for name, value in start.env.items() if name not in hidden}
        ascend.make_rank_folder(start.cwd, self.launch.code, shown)
        return process, start._replace(logs=[*start.logs, os.path.join(start.cwd, "log")])

    def _contained(self, start: Start) -> Start:
        if not (container := self.launch.container):
            return start
        activate = ["sh", "-c", f'{self.activation}; exec "$@"', "sh"] if self.activation else []
        argv, env = containers.entering(container, [*activate, *start.argv], start.env, start.cwd, self.wanted)
        return start._replace(argv=argv, env=env)

    def _write_hostfile(self, hosts: list[str]) -> None:
        if self.launch.hostfile_is_json:
            roles = [{"ip": ip, "role": "slave" if node else "master"} for node, ip in enumerate(self.addresses)]
            text = json.dumps(roles, separators=(",", ":")) + "\n"
        else:
            names = self.addresses if len(self.addresses) == len(hosts) else hosts
            text = "".join(f"{name} slots={self.launch.slots}\n" for name in names)
        try:
            files.make_folder(os.path.dirname(self.hostfile))
            files.touch(self.hostfile)
            # Not replaced or emptied first: the path may be a mount, and other nodes may be writing the same bytes.
            with open(self.hostfile, "r+") as file:
                file.write(text)
                file.truncate()
        except OSError as error:
            raise files.AgentError(f"cannot write {self.hostfile}: {error.strerror}; change hostfile_path") from None
