"""The keys of a cluster file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trainflow.plugins import BACKENDS
from trainflow.spec.keys.fields import ClusterPath, Environment, Line, Lines, OneOrMany, Section, matching, one_of
from trainflow.spec.keys.resources import KubernetesOptions, Manifest, SlurmOptions

HostName = Annotated[Line, matching(r"[A-Za-z0-9_][\w.:-]*", "give a host name or address, one per list item")]

_NEEDS = {"ssh": ("hosts",), "kubernetes": ("storage",)}
_ONLY_FOR = {
    "connection": ("ssh", "slurm", "kubernetes"),
    "container": ("local", "ssh", "slurm"),
    "hosts": ("ssh",),
    "shared_filesystem": ("ssh",),
    "namespace": ("kubernetes",),
    "image": ("kubernetes",),
    "storage": ("kubernetes",),
    "options": (),
}


class Container(Section):
    short = "runtime"

    runtime: Line = "apptainer"
    binds: Lines = ()
    args: Lines = ()


class Cluster(Section):
    type: Annotated[Line, one_of(BACKENDS)]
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
    options: Manifest | None = None

    @property
    def has_one_filesystem(self) -> bool:
        return self.shared_filesystem or len(self.hosts) < 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in _NEEDS.get(self.type, ()):
            if not getattr(self, key):
                raise ValueError(f"a cluster of type {self.type} needs '{key}'")
        for key, types in _ONLY_FOR.items():
            if getattr(self, key) and self.type in BACKENDS.built_in and self.type not in types:
                raise ValueError(f"'{key}' means nothing on a cluster of type {self.type}; remove it")
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("'hosts' names a host twice; list each once, and use processes_per_node for more ranks")
        return self
