"""The jobs before and after training. `loading/stages.py` turns each into a configuration of its own."""

from typing import Annotated

from pydantic import Field

from trainflow.spec.keys.environment import PythonEnvironment
from trainflow.spec.keys.fields import Command, Environment, Line, Lines, Name, NoNulls, Section
from trainflow.spec.keys.inputs import Secret
from trainflow.spec.keys.launcher import AnyLauncher
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.recovery import Recovery
from trainflow.spec.keys.resources import KubernetesOptions, Resources, SlurmOptions
from trainflow.spec.keys.results import Metric


class Stage(Section):
    short = "command"

    command: Command
    """What to run. A string runs in bash, or as its #! line says. A list runs with no shell."""
    resources: Resources = Field(default_factory=Resources)
    """What this job needs. The default is one process, whatever training needs."""
    launcher: AnyLauncher = Field(default="ranks", validate_default=True)
    """How its ranks start. The model's launcher is not inherited."""
    image: Line | None = None
    """The container image, in place of the model's."""
    environment: PythonEnvironment | None = None
    """Its Python packages, in place of the model's. null means none."""
    workdir: Line | None = None
    """The folder in which the command starts, in place of the model's."""
    setup: Lines = ()
    """Shell lines that run after the cluster's, in place of the model's."""
    env: Environment = Field(default_factory=dict)
    """Environment variables, merged over the model's. null removes one."""
    secrets: Annotated[dict[Name, Secret], NoNulls] = Field(default_factory=dict)
    """Secret variables, merged over the model's."""
    slurm: SlurmOptions = Field(default_factory=dict)
    """sbatch options, merged over those of the model that do not size its job."""
    kubernetes: KubernetesOptions = Field(default_factory=KubernetesOptions)
    """Pod and Job settings, merged over the model's."""
    recovery: Recovery = Field(default_factory=Recovery)
    """When this job is relaunched. The cluster's settings are inherited, and the model's are not."""


class Evaluation(Stage):
    metrics: Annotated[dict[Line, Metric], NoNulls] = Field(default_factory=dict)
    """Values to read from its output or files. They join the run's, and `promote` and `sweep` can use them."""
    outputs: Lines = ()
    """Files in its output_dir to store whatever their size, as .gitignore patterns."""


class ModelWithStages(Model):
    """All the keys of a model file."""

    cluster: Lines = ("local",)  # type: ignore[assignment]
    """Where to train: a file in configs/clusters, local for this machine, or several in order of preference."""
    preprocess: Annotated[dict[Name, Stage], NoNulls] = Field(default_factory=dict)
    """Steps before training, by name. What each writes to its output_dir is the dataset {{ data.NAME }}."""
    evaluate: Evaluation | None = None
    """A job after training, which is given the verified result as {{ checkpoint }}."""
