"""The `tracking` key: experiment trackers that are told of a run."""

from typing import Annotated, Self

from pydantic import model_validator

from trainflow.spec.keys.fields import Line, Section, matching


class Mlflow(Section):
    short = "connection"

    connection: Line | None = None
    """The id of the Airflow connection with the server's address, and its login and password or token."""
    url: (
        Annotated[Line, matching(r"https?://[^\s@]+", "give an http(s) address; put a login in a 'connection'")] | None
    ) = None
    """The server's address, in place of `connection`."""
    experiment: Line | None = None
    """The experiment, which is created if need be. The default is the model's name."""
    register_as: Line | None = None
    """The registered model that gets a version for each promoted run. The default is the model's name."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.connection) == bool(self.url):
            raise ValueError("give either 'connection' or 'url'")
        return self


class Wandb(Section):
    short = "project"

    project: Line | None = None
    """The project. The default is the model's name."""
    entity: Line | None = None
    """The team or user that owns the project."""


class Tracking(Section):
    mlflow: Mlflow | None = None
    """Give the program one MLflow run, log to it, and register promoted models."""
    wandb: Wandb | None = None
    """Give the program one Weights & Biases run, which each attempt resumes."""
