"""The `launcher` key. Each launcher is a subclass of `Launcher`, chosen by `type`, and its fields are its keys."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, SerializeAsAny
from pydantic.fields import FieldInfo

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.plugins import LAUNCHERS
from trainflow.spec.keys.fields import Section, Text, one_of
from trainflow.spec.keys.resources import NodeResources, Resources

if TYPE_CHECKING:
    from trainflow.spec.config import Config
    from trainflow.spec.keys.cluster import Cluster
    from trainflow.spec.keys.model import Model
    from trainflow.spec.loading.validation import Problem


class Needs(NamedTuple):
    """Features that a launcher can use. It turns one on by declaring a key of the same name."""

    worker_command: str | tuple[str, ...] | None = None
    worker_resources: NodeResources | None = None
    hostfile_path: str | None = None
    rank_table: str | None = None
    ssh: bool = False


class Launcher(Section):
    short = "type"
    calls_srun: ClassVar[bool] = False
    """It needs Slurm's commands where the agent runs."""
    starts_every_rank: ClassVar[bool] = True
    """False if the command may start more ranks, so that trainflow cannot know how many shards a checkpoint has."""
    starts_ranks: ClassVar[bool] = True
    """False if the command is expected to start a launcher of its own."""
    replaces: ClassVar[str] = ""
    """A regular expression for the commands that people type to do what this launcher does."""
    is_batch_script: ClassVar[bool] = False
    """The command runs once, outside any container, and uses the other nodes itself."""
    takes_bare_script: ClassVar[bool] = False
    """A command that starts with `train.py` means `python train.py`."""

    type: Annotated[Text, one_of(LAUNCHERS)] = "ranks"
    """Which launcher starts the ranks."""

    @classmethod
    def known_keys(cls) -> dict[str, FieldInfo]:
        return {key: field for kind in LAUNCHERS.working.values() for key, field in kind.model_fields.items()}

    @property
    def needs(self) -> Needs:
        return Needs(**{key: value for key, value in self if key in Needs._fields})

    def default_processes(self, resources: Resources) -> int:
        """How many ranks a node gets if `processes_per_node` is not given."""
        return 1

    def problems(self, model: "Model") -> Iterator["Problem"]:
        """A problem for each of the model's other keys that this launcher cannot work with."""
        return iter(())

    def misfits(self, cluster: "Cluster") -> Iterator["Problem"]:
        """A problem if this launcher cannot work on that cluster."""
        return iter(())

    def edit(self, script: str) -> str:
        """The template of a command that is written as text, as this launcher runs it."""
        return script

    def configure(self, launch: Launch, config: "Config", folder: AttemptFolder) -> Launch:
        """Return `launch` with its processes, and with whatever else the agents must do for this launcher."""
        raise NotImplementedError


def _choose(value: Any) -> Any:
    if isinstance(value, Launcher):
        return value
    given = dict(value) if isinstance(value, dict) else {"type": value}
    name = Launcher.model_validate({"type": given.get("type")}).type
    for key in [key for key in given if key not in LAUNCHERS[name].model_fields]:
        owners = [other for other, kind in LAUNCHERS.working.items() if key in kind.model_fields]
        if not owners:
            continue
        # Another built-in launcher's key may be present if it is unset. Older records hold them all.
        if owners[0] not in LAUNCHERS.built_in or getattr(LAUNCHERS[owners[0]].model_validate({key: given[key]}), key):
            raise ValueError(f"'{key}' belongs to the {' or '.join(owners)} launcher, not to {name}")
        del given[key]
    return LAUNCHERS[name].model_validate(given)


AnyLauncher = Annotated[SerializeAsAny[Launcher], BeforeValidator(_choose)]
