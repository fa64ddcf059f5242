"""What an agent is told of a virtual environment and of a container, and what it notes of an environment."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, TypedDict


class Container(NamedTuple):
    argv: Sequence[str]
    image: str
    is_enroot: bool = False


class Recipe(NamedTuple):
    archive: str
    """The code package."""
    file: str
    extras: Sequence[str]
    python: str | None
    default_python: str
    system_packages: bool
    may_use_uv: bool
    setup: Sequence[str]
    env: Mapping[str, str]
    image: str | None
    container: Container | None
    """How to enter the image, if the agent is not inside it."""
    in_job: bool
    activate_after: int
    """How many lines of the job's `setup` are the cluster's."""

    @classmethod
    def from_json(cls, document: Any) -> Recipe:
        recipe = cls(**document) if isinstance(document, dict) else cls(*document)
        return recipe._replace(container=recipe.container and Container(*recipe.container))


class Built(TypedDict):
    """environments/KEY.json. It is written last, so an environment without one was never finished."""

    format: int
    path: str
    python: str
    installer: str
    packages: dict[str, str]
    importable: list[str]
    """The folders of the code that stand in for its editable packages."""
    sample: list[str]
    """Some of its files, by which a purge is noticed."""
    like: dict[str, str] | None
    """The versions that another host has, if it was built to match them."""
