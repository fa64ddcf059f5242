"""Finds launchers, back ends and checkpoint formats by name. Other packages add theirs through entry points."""

from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Generic, TypeVar

from trainflow.errors import ConfigError
from trainflow.events import log

if TYPE_CHECKING:
    from trainflow.agent.checkpoints.formats import Finder
    from trainflow.backends.base import Backend
    from trainflow.spec.keys.launcher import Launcher

T = TypeVar("T")


class Registry(Generic[T]):
    """Imports an entry only when it is used. A built-in name cannot be replaced."""

    def __init__(self, group: str, **built_in: str) -> None:
        self.group = group
        self.built_in = {name: EntryPoint(name, f"{group}.{value}", group) for name, value in built_in.items()}

    @cached_property
    def _installed(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in entry_points(group=self.group)}

    @cached_property
    def working(self) -> dict[str, T]:
        """Every entry that can be loaded. A broken plugin must not stop the models that do not name it."""
        loaded = {}
        for name in self:
            try:
                loaded[name] = self[name]
            except ConfigError as error:
                log.warning("%s", error)
        return loaded

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._installed

    def __iter__(self) -> Iterator[str]:
        return iter(self.built_in | self._installed)

    def __getitem__(self, name: str) -> T:
        entry = self.built_in.get(name) or self._installed[name]
        try:
            loaded: T = entry.load()
        except Exception as error:
            problem = f"cannot load '{name}' of {self.group} from {entry.value}: {error}"
            raise ConfigError(f"{problem}; repair or uninstall the package that provides it") from None
        return loaded


_LAUNCHERS = "ranks torchrun msrun mpi ascend nodes script accelerate deepspeed jax tensorflow ray srun"
LAUNCHERS: "Registry[type[Launcher]]" = Registry(
    "trainflow.launchers", **{name: f"{name}:{name.title()}" for name in _LAUNCHERS.split()}
)
BACKENDS: "Registry[type[Backend]]" = Registry(
    "trainflow.backends",
    local="local:LocalBackend",
    ssh="ssh:SshBackend",
    slurm="slurm.backend:SlurmBackend",
    kubernetes="kubernetes.backend:KubernetesBackend",
)
FORMATS: "Registry[Finder]" = Registry("trainflow.checkpoint_formats")
