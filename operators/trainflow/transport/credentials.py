"""What the lower floors need of Airflow's connections and variables, without importing Airflow."""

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

    def flag(self, name: str) -> bool:
        return str(self.extra.get(name)).lower() == "true"


class Credentials(Protocol):
    """Each method raises TrainflowError, with the cure, for what is not defined."""

    def connection(self, connection_id: str) -> Connection: ...

    def variable(self, key: str) -> str: ...

    def kubernetes(self, connection_id: str | None) -> tuple[Any, str | None]:
        """A freshly authenticated `kubernetes.client.ApiClient`, and the connection's namespace."""
