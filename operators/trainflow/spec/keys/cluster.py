"""The keys of a cluster file."""

import posixpath
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainflow.plugins import BACKENDS
from trainflow.spec.keys.environment import Build
from trainflow.spec.keys.fields import (
    ClusterPath,
    Duration,
    Environment,
    Line,
    Lines,
    OneOrMany,
    Section,
    matching,
    one_of,
)
from trainflow.spec.keys.recovery import Recovery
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
    """What runs the container: apptainer, singularity or enroot, by name or path, or pyxis on Slurm."""
    binds: Lines = ()
    """More paths to mount in the container, each as PATH or SOURCE:TARGET, with the runtime's flags after."""
    args: Lines = ()
    """More arguments for the runtime. For pyxis, they are srun's."""
    python: Line = "python3"
    """The image's Python, on which environments are built. Under pyxis it runs trainflow's agent too."""

    @property
    def kind(self) -> str:
        name = posixpath.basename(self.runtime)
        return name if name in ("pyxis", "enroot") else "apptainer"

    def mounts(self, *paths: str | None) -> list[str]:
        """`paths`, each at its own place, and then `binds`."""
        every = dict.fromkeys(filter(None, (*paths, *self.binds)))
        return [each if ":" in each or self.kind == "apptainer" else f"{each}:{each}" for each in every]


class Cluster(Section):
    type: Annotated[Line, one_of(BACKENDS)]
    """The back end that runs jobs on this cluster."""
    description: str = ""
    """A note for people who read this file."""
    connection: Line | None = None
    """The id of the Airflow connection to log in with: SSH for ssh and slurm, Kubernetes for kubernetes."""
    root: ClusterPath
    """An absolute path on the cluster for datasets, code and runs. Use one per user."""
    scratch: ClusterPath | None = None
    """An absolute path on each node's own disk, for datasets with `scratch: true`."""
    cache_timeout: Duration | None = None
    """How long a node may take to see what another wrote under `root`, such as 90s. By default the mount decides."""
    transfer: Literal["worker", "direct"] = "worker"
    """With direct, the cluster reads datasets from object storage and writes to a store there itself."""
    python: Line = "python3"
    """The Python, 3.8 or later, that runs trainflow's agent on the cluster."""
    container: Container | None = None
    """Run each rank in the model's `image` with this container runtime. Not for Kubernetes."""
    build: Build = Field(default_factory=Build)
    """Where and how the virtual environments of models with `environment` are built: login, job or a mapping."""
    setup: Lines = ()
    """Shell lines that run on each node, before the model's own `setup`."""
    env: Environment = Field(default_factory=dict)
    """Environment variables for every model on this cluster. A model's own values win."""
    slurm: SlurmOptions = Field(default_factory=dict)
    """sbatch options for every model on this cluster. A model's own values win."""
    kubernetes: KubernetesOptions = Field(default_factory=KubernetesOptions)
    """Pod and Job settings for every model on this cluster. A model's own values win."""
    recovery: Recovery | None = None
    """Recovery settings, such as `health_check`, for every model on this cluster. A model's own values win."""
    hosts: Annotated[tuple[HostName, ...], OneOrMany] = ()
    """For type ssh: the names or addresses of the hosts."""
    shared_filesystem: bool = False
    """For type ssh: whether all hosts see the same files under `root`."""
    namespace: Line | None = None
    """For type kubernetes: the namespace to run in. The default is the connection's, or else "default"."""
    image: Line | None = None
    """For type kubernetes: the image of the pod that moves files, and of models that name none."""
    storage: Manifest | None = None
    """For type kubernetes: a volume source that all pods can write at once. It is mounted at `root`."""
    options: Manifest | None = None
    """Free-form settings for a back end from a plugin. The built-in types take none."""

    @property
    def has_one_filesystem(self) -> bool:
        return self.shared_filesystem or len(self.hosts) < 2

    @property
    def cache_seconds(self) -> int | None:
        """None if the agents are to read it from their mounts. A machine sees its own changes at once."""
        is_private = self.type == "local" or len(self.hosts) == 1 or not self.has_one_filesystem
        return 0 if is_private else self.cache_timeout

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in _NEEDS.get(self.type, ()):
            if not getattr(self, key):
                raise ValueError(f"a cluster of type {self.type} needs '{key}'")
        for key, types in _ONLY_FOR.items():
            if getattr(self, key) and self.type in BACKENDS.built_in and self.type not in types:
                raise ValueError(f"'{key}' means nothing on a cluster of type {self.type}; remove it")
        if self.container and self.container.kind == "pyxis":
            if self.type in ("local", "ssh"):
                raise ValueError("Pyxis is a part of Slurm; here, write 'container: enroot'")
            if self.build.connection:
                raise ValueError("under Pyxis, environments are built in the job; remove build.connection")
        if self.build.connection and (self.type in ("local", "kubernetes") or not self.has_one_filesystem):
            raise ValueError("no other machine shares this cluster's root; remove build.connection")
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("'hosts' names a host twice; list each once, and use processes_per_node for more ranks")
        return self
