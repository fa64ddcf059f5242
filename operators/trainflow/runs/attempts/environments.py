"""Sees to a model's virtual environment before its job is submitted, and notes what it holds."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence

from trainflow.agent.environments import cache
from trainflow.agent.protocol.environments import Built, Recipe
from trainflow.agent.protocol.layout import CODE_ARCHIVE, Root
from trainflow.backends import open_backend
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import counted
from trainflow.runs.attempts.containers import container_of
from trainflow.runs.attempts.secrets import resolve_secrets
from trainflow.runs.state.parts import EnvironmentRecord
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.spec.config import Config
from trainflow.spec.hiding import FOR_LAUNCHING
from trainflow.spec.templates.jinja import is_template
from trainflow.transport.remote import Remote
from trainflow.transport.spares import on_enough
from trainflow.transport.ssh import SshTransport


def recipe_of(config: Config, archive: str) -> Recipe | None:
    """The model's own `setup` is left out, since it is written for a node that trains."""
    model, cluster, container = config.model, config.cluster, config.container
    if not (environment := model.environment):
        return None
    is_pyxis = bool(container and container.kind == "pyxis")
    return Recipe(
        archive=archive,
        file=environment.file,
        extras=environment.extras,
        python=environment.python,
        default_python=container.python if container else cluster.python,
        system_packages=environment.system_packages,
        may_use_uv=cluster.build.installer != "pip",
        setup=[line for line in (*cluster.setup, *cluster.build.setup) if not is_template(line)],
        env={name: value for name, value in model.env.items() if not is_template(value)},
        image=(model.image or cluster.image) if container or cluster.type == "kubernetes" else None,
        container=container_of(config, for_building=True),
        in_job=cluster.build.where == "job" or is_pyxis,
        activate_after=len(cluster.setup),
    )


def ready_environment(run: Run, record: Record, remotes: Sequence[Remote]) -> None:
    """An evaluation's is built now too, so that it does not fail after days of training."""
    for task in () if record.attempts else run.config.evaluations:
        if run.config.stages[task].model.environment != run.config.model.environment:
            _ready(run, run.with_credentials(run.config.stages[task], FOR_LAUNCHING, task), record, remotes)
    if run.config.model.environment or record.environment:
        run.set(environment=_ready(run, run.with_credentials(run.config, FOR_LAUNCHING), record, remotes))


def _ready(run: Run, config: Config, record: Record, remotes: Sequence[Remote]) -> EnvironmentRecord | None:
    if not config.model.environment:
        return None
    if not record.code:
        raise TrainflowError(f"{config.where('environment')}: it names a file of the code, so give the task 'code'")
    archive = posixpath.join(Root(config.cluster.root).tree(record.code.tree), posixpath.basename(CODE_ARCHIVE))
    recipe, folder = recipe_of(config, archive), run.workspace().folder.path
    assert recipe
    secrets = resolve_secrets(config, run.credentials)

    def ensure(remote: Remote, like: dict[str, str] | None = None) -> Built:
        return remote.call(cache.ensure, _show, folder, recipe, key, secrets, like)

    try:
        key, *others = (remote.call(cache.pin, folder, recipe) for remote in remotes)
        if set(others) - {key}:
            raise TrainflowError("the hosts give this user different ids; give it the same one on each")
        if recipe.in_job:
            return EnvironmentRecord(key=key)
        with _builder(run, config, remotes[0]) as remote:
            built = ensure(remote)
        on_enough(functools.partial(ensure, like=built["packages"]), remotes[1:], len(remotes) - 1)
    except Unreachable:
        raise
    except TrainflowError as error:
        raise TrainflowError(f"{config.where('environment')}: {error}") from None
    log.info("environment: %s, for Python %s", counted(len(built["packages"]), "package"), built["python"])
    return _noted(key, built)


@contextlib.contextmanager
def _builder(run: Run, config: Config, usual: Remote) -> Iterator[Remote]:
    cluster, image = config.cluster, config.model.image
    if connection := cluster.build.connection:
        transport = SshTransport(lambda: run.credentials.connection(connection))
        with contextlib.closing(Remote(transport, cluster.python)) as remote:
            yield remote
    elif cluster.type == "kubernetes" and image:  # Its Python is the image's.
        in_image = cluster.model_copy(update={"image": image})
        yield open_backend(in_image, run.credentials, config.model.recovery.start_timeout).remotes()[0]
    else:
        yield usual


def _show(output: bytes) -> None:
    for line in output.decode(errors="replace").splitlines():
        log.info("[environment] %s", line)


def _noted(key: str, built: Built) -> EnvironmentRecord:
    return EnvironmentRecord(
        key=key, path=built["path"], python=built["python"], installer=built["installer"], packages=built["packages"]
    )


def collect_versions(run: Run, remotes: Sequence[Remote]) -> None:
    """Of an environment that the job has built."""
    record = run.read()
    if record.environment and not record.environment.path:
        marker = run.workspace(record.attempts[-1]).folder.root.environment(record.environment.key)
        if built := next(filter(None, (remote.read_json(marker) for remote in remotes)), None):
            run.set(environment=_noted(record.environment.key, built))
