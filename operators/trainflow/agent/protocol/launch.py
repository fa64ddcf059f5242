"""launch.json: all that a job's agents are told. The launcher and the back end each fill in a part."""

from __future__ import annotations

import json
from typing import Any, Mapping, NamedTuple, Sequence

from trainflow.agent.protocol.environments import Container, Recipe
from trainflow.agent.protocol.layout import FORMAT
from trainflow.agent.protocol.recovery import Restart, Rule

MACHINE_VARIABLE = "TRAINFLOW_MACHINE"
"""Names the machine where the host is only a container on it."""
EVERY_NODE_IS_SHOWN_UP_TO = 8
"""Of a job with more nodes, only the first and the last send their output to the leader. Every rank has its own log."""


class Placement(NamedTuple):
    """What a back end adds to a launch: how each agent learns who and where it is."""

    hosts: Sequence[str] = ()
    """Empty where the scheduler chooses them, and the job passes them in TRAINFLOW_HOSTS."""
    leader: Sequence[str] = ()
    """Addresses to try for the first node, in case its name does not resolve."""
    index_variable: str = ""
    identity_variable: str = ""
    """Distinguishes this job from a duplicate of the same name."""
    secrets: str | None = None
    """Where the secrets' file is mounted, if it is not in the attempt's folder."""
    shared: bool = True
    """All nodes see one attempt folder."""
    first_node_only: bool = False
    """The other nodes run no agent."""
    exclusive: bool = False
    """No scheduler hands out the hosts, so the agents must reserve them."""
    resolve_hosts: bool = False
    """The hosts' names are new, and must be waited for."""
    ssh: bool = False
    """Each node starts an sshd for its peers."""
    time_left: Sequence[str] = ()
    """A command that prints how long the scheduler will let the job run."""
    signal_steps: Sequence[str] = ()
    """A command that signals the ranks which the scheduler started."""
    path: str | None = None
    """A folder to put first on the PATH."""
    defaults: Mapping[str, str] = {}
    """Variables that apply unless something else sets them."""
    assigns_devices: bool = False
    """No scheduler hands out the accelerators, so each agent picks its node's."""
    first_host_is_vital: bool = False
    """The scheduler ends the job if it loses the first host, so that one is the last spare to be used."""
    signal_means_preemption: bool = False


class Limits(NamedTuple):
    """In seconds."""

    time_limit: int | None
    stall_timeout: int | None
    start_timeout: int
    lease: int
    grace: int
    signal: str
    setup_timeout: int | None = None
    cache_timeout: int | None = None
    """None if each node is to find it out from its mounts."""
    health_timeout: int = 60


class Command(NamedTuple):
    """Either `argv`, or a `script` for the agent to save and run with `argv` as its arguments."""

    argv: Sequence[str] = ()
    script: str | None = None


class Process(NamedTuple):
    """`${NAME}` in `argv` or `env` is something that only the agent can know, such as the first node's address."""

    node: int
    name: str
    rank: int | None = None
    command: str | None = None
    """Which of the model's commands it runs. A tool, such as mpirun, has `argv` instead."""
    argv: Sequence[str] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    started_by: str | None = None
    """The tool that asks for this rank, if the agent does not start it at once."""
    before: Sequence[str] = ()
    """A program that is given the command as its last arguments, and starts it."""


class Scratch(NamedTuple):
    folder: str
    copies: Mapping[str, str]
    """Each copy's path, and what it is a copy of."""


class Tracker(NamedTuple):
    """If its server does not answer, the ranks lose the variables `dropped` and get those of `fallback`."""

    name: str
    variable: str
    """Holds its address."""
    default_address: str
    dropped: Sequence[str]
    fallback: Mapping[str, str]
    consequence: str
    error: str
    """A regular expression for what its client raises in an outage. The job then starts again, and asks anew."""


class AscendTable(NamedTuple):
    table: dict[str, Any] | None
    """The user's rank table. Without one, a table is made from each node's `hccn_conf`."""
    hccn_conf: str


class Share(NamedTuple):
    """What the model asks of one node."""

    threads: int = 0
    """For each rank; 0 if the model does not say."""
    device_kind: str = ""
    device_model: str = ""
    devices: int = 0

    @property
    def defaults(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}


class Launch(NamedTuple):
    job: str
    launcher: str
    agents: int
    """Not counting the spares."""
    slots: int
    """Ranks on each node."""
    cores_per_rank: int
    """0 if ranks are not bound to cores."""
    placement: Placement
    limits: Limits
    code: str
    workdir: str
    outputs: Sequence[str]
    """Folders in which a new file shows that the job has not stalled."""
    hostfile: str | None
    env: Mapping[str, str]
    setup: Sequence[str]
    commands: Mapping[str, Command]
    scratch: Scratch | None
    container: Container | None
    trees: Sequence[str] = ()
    """The staged datasets, by their names in the cache."""
    shares: Sequence[Share] = (Share(),)
    """The first node's, and that of the others if it differs."""
    attempt: int = 1
    resumed_from: str | None = None
    spares: int = 0
    """The most that the job may have."""
    health_check: str | None = None
    rules: Sequence[Rule] = ()
    step_patterns: Sequence[str] = ()
    step_files: Sequence[str] = ()
    restart: Restart | None = None
    """None if every attempt needs a job of its own."""
    makes_data: bool = False
    """It is a preprocessing step, whose output must be whole."""
    environment: Recipe | None = None
    environment_key: str = ""
    trackers: Sequence[Tracker] = ()
    # The launcher sets the rest.
    processes: Sequence[Process] = ()
    shims: bool = False
    """Install the programs through which a tool asks the agent to start a process."""
    rank_variables: Sequence[str] = ()
    """Where the tool tells a shim its rank. The first one that is set counts."""
    shim_may_have_no_rank: bool = False
    """A shim that is told no rank stands for all of its node's ranks."""
    taken_from_tool: str = ".*"
    """A regular expression for the names of the variables that a rank gets from its shim."""
    tool_is_srun: bool = False
    """It starts a second step in the job, from outside any container."""
    at_python_start: str = ""
    """Source that every Python of the ranks runs as it starts."""
    roles: Sequence[str] = ()
    """Each rank's role, if each needs a port of its own. `${ADDRESSES_BY_ROLE}` then lists them, as JSON."""
    scheduler_variables: Mapping[str, str] = {}
    """Variables by which the tool asks for a coordinating process that is not a rank."""
    mpi_through_agents: bool = False
    """mpirun starts its daemons through the agents, and not through ssh or the scheduler."""
    hostfile_is_json: bool = False
    stop_workers: bool = False
    ascend: AscendTable | None = None
    format: int = FORMAT

    def share(self, node: int) -> Share:
        return self.shares[-1 if node else 0]

    def following(self, attempt: int, resumed_from: str | None) -> Launch:
        """For a later attempt of the same job."""
        assert self.restart
        text = json.dumps(self.restart.resuming if resumed_from else self.restart.fresh)
        parts = json.loads(text.replace(self.restart.placeholder, json.dumps(resumed_from or "")[1:-1]))
        commands = {name: Command(*command) for name, command in parts["commands"].items()}
        env = {**parts["env"], "TRAINFLOW_ATTEMPT": str(attempt)}
        return self._replace(attempt=attempt, resumed_from=resumed_from, env=env, commands=commands)

    def to_json(self) -> dict[str, Any]:
        restart = self.restart and {name: _named(part) for name, part in self.restart._asdict().items()}
        commands = {name: command._asdict() for name, command in self.commands.items()}
        return {
            **{name: _named(part) for name, part in self._asdict().items()},
            "commands": commands,
            "restart": restart,
        }

    @classmethod
    def from_json(cls, document: Any) -> Launch:
        fields = {
            **document,
            **{name: kind(**document[name]) for name, kind in _PARTS.items() if document[name]},
            "commands": {name: Command(**command) for name, command in document["commands"].items()},
            "processes": [Process(**process) for process in document["processes"]],
            "shares": [Share(**share) for share in document.get("shares", [{}])],
            "rules": [Rule(**rule) for rule in document.get("rules", ())],
            "trackers": [Tracker(**tracker) for tracker in document.get("trackers", ())],
            "environment": document.get("environment") and Recipe.from_json(document["environment"]),
            "restart": document.get("restart") and Restart.from_json(document["restart"]),
        }
        return cls(**fields)


_PARTS = {"placement": Placement, "limits": Limits, "scratch": Scratch, "container": Container, "ascend": AscendTable}


def _named(value: Any) -> Any:
    """JSON would write a named tuple as a list."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    return [_named(item) for item in value] if isinstance(value, (list, tuple)) else value
