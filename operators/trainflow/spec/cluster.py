"""The keys of a cluster file."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainflow.spec.fields import ClusterPath, Environment, Line, Lines, OneOrMany, Section, matching
from trainflow.spec.placement import KubernetesOptions, Manifest, SlurmOptions

HostName = Annotated[Line, matching(r"[A-Za-z0-9_][\w.:-]*", "give a host name or address, one per list item")]

_NEEDS = {"local": (), "ssh": ("hosts",), "slurm": (), "kubernetes": ("storage",)}
_ONLY_FOR = {
    "connection": ("ssh", "slurm", "kubernetes"),
    "container": ("local", "ssh", "slurm"),
    "hosts": ("ssh",),
    "shared_filesystem": ("ssh",),
    "namespace": ("kubernetes",),
    "image": ("kubernetes",),
    "storage": ("kubernetes",),
}


class Container(Section):
    short = "runtime"

    runtime: Line = "apptainer"
    binds: Lines = ()
    args: Lines = ()


class Cluster(Section):
    type: Literal["local", "ssh", "slurm", "kubernetes"]
    description: str = ""
    connection: Line | None = None
    root: ClusterPath
    scratch: ClusterPath | None = None
    python: Line = "python3"
    container: Container | None = None
    setup: Lines = ()
    env: Environment = Field(default_factory=dict)
    slurm: SlurmOptions = Field(default_factory=dict)
    kubernetes: KubernetesOptions = Field(default_factory=lambda: KubernetesOptions())
    hosts: Annotated[tuple[HostName, ...], OneOrMany] = ()
    shared_filesystem: bool = False
    namespace: Line | None = None
    image: Line | None = None
    storage: Manifest | None = None

    @property
    def has_one_filesystem(self) -> bool:
        return self.shared_filesystem or len(self.hosts) < 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in _NEEDS[self.type]:
            if not getattr(self, key):
                raise ValueError(f"a cluster of type {self.type} needs '{key}'")
        for key, types in _ONLY_FOR.items():
            if getattr(self, key) and self.type not in types:
                raise ValueError(f"'{key}' means nothing on a cluster of type {self.type}; remove it")
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("'hosts' names a host twice; list each once, and use processes_per_node for more ranks")
        return self
