"""The few calls of MLflow's REST API that trainflow makes. MLflow's own client is not needed for them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx

from trainflow.errors import TrainflowError
from trainflow.spec.keys.tracking import Mlflow
from trainflow.transport.credentials import Credentials

_TIMEOUT = httpx.Timeout(20, connect=5)
_IN_A_BATCH = {"metrics": 1000, "params": 100, "tags": 100}


class Server(NamedTuple):
    url: str
    login: str | None = None
    password: str | None = None
    """With no login, a token."""

    @classmethod
    def of(cls, keys: Mlflow, credentials: Credentials) -> "Server":
        if not keys.connection:
            return cls(str(keys.url).rstrip("/"))
        found = credentials.connection(keys.connection)
        if not found.host:
            raise TrainflowError(f"connection '{found.id}' names no host; set it to the MLflow server's address")
        # In an HTTP connection, `schema` is the scheme. In one that was given as a URL, it is the path.
        schemes = [each for each in (found.schema, found.kind) if each in ("http", "https")]
        try:
            url = httpx.URL(found.host if "://" in found.host else f"{[*schemes, 'http'][0]}://{found.host}")
        except httpx.InvalidURL:
            raise TrainflowError(f"the host of connection '{found.id}' is no address; correct it") from None
        path = "" if found.schema in schemes else found.schema or ""
        address = str(url.copy_with(port=found.port or url.port, userinfo=b"")).rstrip("/")
        password = found.password or url.password or found.extra.get("token")
        return cls(f"{address}/{path}".rstrip("/"), found.login or url.username, password)

    @property
    def secrets(self) -> dict[str, str]:
        name = "MLFLOW_TRACKING_PASSWORD" if self.login else "MLFLOW_TRACKING_TOKEN"
        return {name: self.password} if self.password else {}


class Refused(TrainflowError):
    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def connect(server: Server) -> Iterator["Api"]:
    basic = (server.login, server.password or "") if server.login else None
    headers = {"Authorization": f"Bearer {server.password}"} if server.password and not basic else {}
    try:
        with httpx.Client(base_url=f"{server.url}/api/2.0", auth=basic, headers=headers, timeout=_TIMEOUT) as client:
            yield Api(client)
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise TrainflowError(f"{server.url} does not answer ({error})") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise TrainflowError(f"{server.url} does not answer as an MLflow server does") from None


class Api:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def get(self, path: str, **query: str) -> Any:
        return _answer(self._client.get(f"mlflow/{path}", params=query))

    def post(self, path: str, /, **body: Any) -> Any:
        return _answer(self._client.post(f"mlflow/{path}", json=body))

    def create(self, kind: str, name: str) -> None:
        """Unless it exists."""
        try:
            self.post(f"{kind}/create", name=name)
        except Refused as error:
            if error.code != "RESOURCE_ALREADY_EXISTS":
                raise

    def experiment(self, name: str) -> str:
        """Looked for first, since a user may be allowed to use an experiment but not to create one."""
        with contextlib.suppress(Refused):
            return str(self.get("experiments/get-by-name", experiment_name=name)["experiment"]["experiment_id"])
        self.create("experiments", name)
        return str(self.get("experiments/get-by-name", experiment_name=name)["experiment"]["experiment_id"])

    def log(self, run_id: str, kind: str, entries: Sequence[dict[str, Any]]) -> None:
        for start in range(0, len(entries), _IN_A_BATCH[kind]):
            self.post("runs/log-batch", run_id=run_id, **{kind: entries[start : start + _IN_A_BATCH[kind]]})

    def upload(self, file: Path, artifact: str) -> None:
        with file.open("rb") as content:
            path = f"mlflow-artifacts/artifacts/{quote(artifact)}"
            _answer(self._client.put(path, content=content, timeout=httpx.Timeout(600, connect=5)))


def _answer(response: httpx.Response) -> Any:
    if response.is_success:
        return response.json()
    said = response.json() if "json" in response.headers.get("content-type", "") else {}
    raise Refused(
        f"it answered {response.status_code} {said.get('message') or response.reason_phrase}",
        said.get("error_code", ""),
    )
