"""launch.json: all that a job's agents are told. The launcher and the back end each fill in a part."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from trainflow.agent.protocol.layout import FORMAT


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


class Command(NamedTuple):
    """Either `argv`, or a `script` for the agent to save and run."""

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


class Scratch(NamedTuple):
    folder: str
    copies: Mapping[str, str]
    """Each copy's path, and what it is a copy of."""


class Container(NamedTuple):
    argv: Sequence[str]
    image: str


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


class Search(NamedTuple):
    """Where a model's checkpoints are, and what they look like."""

    format: str = ""
    """Empty if the model has none."""
    pattern: str | None = None
    complete_when: Sequence[str] = ()
    path: str | None = None
    workdir: str = ""
    codes: Sequence[str] = ()
    """The folder of each version of the code that an attempt has run."""
    ignored: Sequence[Sequence[tuple[str, bool]]] = ()
    world_size: int | None = None
    """None if the program starts its own ranks."""


class Launch(NamedTuple):
    job: str
    launcher: str
    agents: int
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
    # The launcher sets the rest.
    processes: Sequence[Process] = ()
    shims: bool = False
    """Install the programs through which a tool asks the agent to start a process."""
    rank_variables: Sequence[str] = ()
    """Where the tool tells a shim its rank. The first one that is set counts."""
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

    def to_json(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            **{name: part._asdict() for name in _PARTS if (part := getattr(self, name))},
            "commands": {name: command._asdict() for name, command in self.commands.items()},
            "processes": [process._asdict() for process in self.processes],
            "shares": [share._asdict() for share in self.shares],
        }

    @classmethod
    def from_json(cls, document: Any) -> Launch:
        fields = {
            **document,
            **{name: kind(**document[name]) for name, kind in _PARTS.items() if document[name]},
            "commands": {name: Command(**command) for name, command in document["commands"].items()},
            "processes": [Process(**process) for process in document["processes"]],
            "shares": [Share(**share) for share in document.get("shares", [{}])],
        }
        return cls(**fields)


_PARTS = {"placement": Placement, "limits": Limits, "scratch": Scratch, "container": Container, "ascend": AscendTable}
