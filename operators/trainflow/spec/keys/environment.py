"""A model's Python packages, and where a cluster builds them."""

import posixpath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from trainflow.spec.keys.fields import Line, Lines, Section


def _in_the_code(path: str) -> str:
    path = posixpath.normpath(path)
    if path.startswith(("/", "../")):
        raise ValueError("give the file's path inside 'code', such as requirements.txt")
    if posixpath.basename(path) == "uv.lock":
        return posixpath.join(posixpath.dirname(path), "pyproject.toml")
    if path.endswith((".yml", ".yaml", ".lock", ".py", ".cfg", "Pipfile")) and "requirements" not in path:
        raise ValueError("name a requirements file or a pyproject.toml; activate a conda environment in 'setup'")
    return path


class PythonEnvironment(Section):
    short = "file"

    file: Annotated[Line, AfterValidator(_in_the_code)]
    """A requirements file in the code, or a pyproject.toml, with its uv.lock beside it."""
    extras: Lines = ()
    """With a pyproject.toml: the optional dependencies to install."""
    python: Line | None = None
    """The Python to build on: 3.12, a name or a path. The default is the cluster's, or what a project asks for."""
    system_packages: bool = False
    """With a requirements file: also use the packages that this Python has, such as an image's PyTorch."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_project = posixpath.basename(self.file) == "pyproject.toml"
        if self.extras and not is_project:
            raise ValueError("'extras' needs a pyproject.toml; in a requirements file, write '-e .[extra]'")
        if self.system_packages and is_project:
            raise ValueError("uv installs all that a project needs; for 'system_packages', name a requirements file")
        return self


class Build(Section):
    short = "where"

    where: Literal["login", "job"] = "login"
    """Where environments are built: on the machine that trainflow logs in to, before the queue, or in the job."""
    connection: Line | None = None
    """The SSH connection of another machine to build on. It must see the same `root`, and have the same Python."""
    setup: Lines = ()
    """Shell lines that run before a build, after the cluster's own, such as those that set a proxy."""
    installer: Literal["auto", "pip"] = "auto"
    """auto is uv where it is on the PATH. Choose pip if only pip's settings know the site's package index."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.connection and self.where == "job":
            raise ValueError("a job builds on its own nodes; remove 'connection' or 'where'")
        return self
