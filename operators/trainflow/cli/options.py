"""Arguments that several commands take, and how they are read."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainflow.errors import ConfigError, TrainflowError
from trainflow.events import log

if TYPE_CHECKING:
    from trainflow.artifacts.store import Store
    from trainflow.runs.state.run import Run
    from trainflow.transport.credentials import Credentials

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A file in configs/models, without '.yaml'.")]
ClusterName = Annotated[str, typer.Argument(metavar="CLUSTER", help="A file in configs/clusters, or 'local'.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id or its end, or a model's name for its newest run.")
]
OnCluster = Annotated[
    str | None,
    typer.Option("--cluster", "-c", metavar="NAME", help="Train here, not where the file says. Or a list: A,B."),
]
Params = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="Set a param. May be repeated.")
]
Extra = Annotated[
    list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="More arguments for the model's command.")
]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the run's id and return, while it goes on.")]


def model_name(text: str) -> str:
    """Accepts a file's path too, since that is what shell completion gives."""
    return os.path.splitext(os.path.basename(text))[0] if text.endswith((".yaml", ".yml")) else text


def given(cluster: str | None, params: list[str] | None, extra: list[str] | None) -> dict[str, Any]:
    from trainflow.spec.keys.params import ARGUMENTS

    if extra and "--" not in sys.argv[: -len(extra)]:
        raise ConfigError(f"unexpected '{extra[0]}'; set a param with -p, or put the command's own arguments after --")
    values: dict[str, Any] = {ARGUMENTS: extra} if extra else {}
    for pair in params or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ConfigError(f"-p {pair}: write it as NAME=VALUE")
        values[name] = value
    return values | ({"cluster": cluster} if cluster else {})


def credentials(embedded: bool = False) -> "Credentials":
    """Connections and variables from the Airflow in AIRFLOW_HOME if that is set, or else from the embedded one."""
    from trainflow.airflow.credentials import AirflowCredentials
    from trainflow.cli.embedded import airflow_home

    if embedded or "AIRFLOW_HOME" not in os.environ:
        os.environ["AIRFLOW_HOME"] = str(airflow_home())
    os.environ.update(_AIRFLOW_PROCESS_CONTEXT="server", AIRFLOW__LOGGING__LOGGING_LEVEL="CRITICAL")
    return AirflowCredentials()


def stores(url: str | None = None, connection: str | None = None, keys: "Credentials | None" = None) -> "list[Store]":
    """The one at `url`, or else the project's."""
    from trainflow.artifacts.store import open_store
    from trainflow.spec.keys.results import StoreAddress
    from trainflow.spec.loading.project import Project
    from trainflow.spec.loading.validation import Problem, validate

    keys = keys or credentials()
    if url:
        problems: list[Problem] = []
        place = url if "://" in url else os.path.abspath(os.path.expanduser(url))
        if not (named := validate(StoreAddress, {"url": place, "connection": connection}, problems)):
            raise ConfigError(*(f"store: {message}" for _, message in problems))
        return [open_store(named, keys)]
    opened = {}
    for address in Project().stores():
        try:
            opened[address.url] = open_store(address, keys)
        except TrainflowError as error:
            log.warning("leaving out the store %s: %s", address.url, error)
    return list(opened.values())


def person() -> str:
    """A container may run under an id that has no name."""
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


def duration(flag: str, text: str) -> int:
    from trainflow.spec.keys.units import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def named_run(name: str) -> "Run":
    from trainflow.admin.listing import find_run

    return find_run(stores(), name, credentials())
