"""Airflow's connections and variables, for the packages that may not import Airflow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Connection:
    id: str = ""
    host: str | None = None
    port: int | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    schema: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    kind: str | None = None
    """Its type. For one that was given as a URL, the scheme."""

    def flag(self, name: str) -> bool:
        return str(self.extra.get(name)).lower() == "true"

    def for_ssh(self, host: str) -> "Connection":
        """The settings with which to log in to `host`. Connections from Airflow get them from the ssh provider."""
        return self


class Credentials(Protocol):
    """Each method raises TrainflowError, with the cure, if the connection or variable is not defined."""

    def connection(self, connection_id: str) -> Connection: ...

    def variable(self, key: str) -> str: ...

    def kubernetes(self, connection_id: str | None) -> tuple[Any, str | None]:
        """A freshly authenticated `kubernetes.client.ApiClient`, and the connection's namespace."""
