"""`get`: copies a run's weights or outputs from the store to a folder, checking each file against its hash."""

import contextlib
import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from trainflow.admin.listing import find_run
from trainflow.agent import files
from trainflow.agent.processes import in_parallel
from trainflow.agent.serve.storage import replacing
from trainflow.artifacts.checkpoints import as_source, outputs_as_source
from trainflow.artifacts.sources import Source, SourceFile
from trainflow.artifacts.store import Store
from trainflow.errors import ConfigError, TrainflowError
from trainflow.events import Progress
from trainflow.runs.inputs import default_run
from trainflow.runs.retrying import FIRST_CONTACT_SECONDS, until_reachable
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.run import Run
from trainflow.runs.steps.promote import candidate
from trainflow.transport.credentials import Credentials

Part = Literal["result", "checkpoint", "outputs"]


@dataclass(frozen=True)
class Fetched:
    """Stands for `path` wherever a path is taken."""

    model: str
    run_id: str
    path: str
    """What to load: a file, a folder or a prefix."""
    directory: str
    files: dict[str, str]
    """The SHA-256 of each, by its path from `directory`."""
    metrics: dict[str, float | None]

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__  # Transformers takes a path that way.


class Offer(NamedTuple):
    source: Source
    names: dict[str, SourceFile]
    """By where each goes in the target folder."""
    to_load: str
    store: Store

    @property
    def sizes(self) -> dict[str, int]:
        stored = self.store.sizes(self.source.address.removeprefix(f"{self.store.base}/"))
        return {name: stored[file.path] for name, file in self.names.items() if file.path in stored}

    def read(self, name: str) -> Iterator[bytes]:
        file = self.names[name]
        return verified(self.source.read(file), file.sha256, f"{self.source.address}/{file.path}")


def wanted_run(stores: list[Store], name: str, credentials: Credentials) -> Run:
    """A model's name means its best run, or its latest if it does not promote. A sweep means its winner."""
    run = find_run(stores, name, credentials)
    if name != run.model:
        return candidate(run)
    which = default_run(run.store, name, credentials)
    if bookmark := read_bookmark(run.store, name, which):
        return run.sibling(bookmark["run_id"])
    lack = "no run has been promoted" if read_bookmark(run.store, name, "latest") else "no run has succeeded"
    raise ConfigError(f"{name} has no best run, since {lack}; name one from 'trainflow runs {name}'")


def offer_of(run: Run, part: Part | None = None) -> Offer:
    """By default the result, or the outputs of a run that has none."""
    record = run.read()
    part = part or ("outputs" if record.outputs and not record.result else "result")
    if part == "outputs" and record.outputs:
        source = outputs_as_source(record.outputs, run.store, f"{run.path}/outputs", ())
        return Offer(source, {file.path: file for file in source.files}, "", run.store)
    if part == "outputs" or not (save := getattr(record, part)):
        key = "outputs" if part == "outputs" else "checkpoints"
        reason = f"its state is {record.state}" if record.config["model"].get(key) else f"its model has no '{key}'"
        raise ConfigError(f"run {run.id} has stored no {part}: {reason}")
    source = as_source(save, run.store, run.checkpoints)
    # A pointer such as DeepSpeed's `latest` lies beside the save's folder, which is then kept as a folder.
    top = posixpath.commonpath([save.base, *(posixpath.dirname(file.path) for file in source.files)])
    names = {posixpath.relpath(file.path, top or "."): file for file in source.files}
    return Offer(source, names, posixpath.relpath(save.name or ".", top or "."), run.store)


def verified(chunks: Iterable[bytes], sha256: str | None, url: str) -> Iterator[bytes]:
    """Holds back the last chunk until the hash is known, so that a damaged file never arrives whole."""
    digest, held = hashlib.sha256(), b""
    for chunk in chunks:
        digest.update(chunk)
        yield held
        held = chunk
    if sha256 not in (None, digest.hexdigest()):
        raise TrainflowError(f"{url} is damaged: its SHA-256 is not the recorded one; restore it from a backup")
    yield held


def fetch(run: Run, target: str | os.PathLike[str] | None, part: Part | None = None, force: bool = False) -> Fetched:
    """No file appears under its name before all are verified. One that is there already is not copied again."""
    offer, folder = offer_of(run, part), Path(os.path.abspath(os.path.expanduser(target or run.id)))
    if not run.store.is_remote and folder.resolve().is_relative_to(Path(run.store.base).resolve()):
        raise ConfigError(f"{folder} is inside the store; name another folder")
    if outside := [name for name in offer.names if name.startswith("/") or ".." in name.split("/")]:
        raise TrainflowError(
            f"run {run.id} lists the file {outside[0]}, which is outside its folder; its record is damaged"
        )
    try:
        present = {name: files.sha256_of(str(folder / name)) for name in offer.names if (folder / name).exists()}
        lacking = [name for name, file in offer.names.items() if present.get(name) != file.sha256]
        if (other := present.keys() & lacking) and not force:
            raise ConfigError(f"{folder / min(other)} holds something else; name another folder, or add --force")
        _copy(run, offer, lacking, folder)
    except OSError as error:
        raise TrainflowError(
            f"cannot write {error.filename or folder}: {error.strerror}; name another folder"
        ) from None
    hashes = {name: str(file.sha256) for name, file in offer.names.items()}
    return Fetched(run.model, run.id, os.path.normpath(folder / offer.to_load), str(folder), hashes, run.read().metrics)


def _copy(run: Run, offer: Offer, names: list[str], folder: Path) -> None:
    sizes = offer.sizes
    progress = Progress(run.id, sum(sizes.get(name, 0) for name in names))

    def copy(name: str, temporary: str) -> None:
        with open(temporary, "wb") as output:
            for chunk in offer.read(name):
                progress.add(output.write(chunk))

    with contextlib.ExitStack() as pending:
        pairs = [(name, pending.enter_context(replacing(str(folder / name), None))) for name in names]
        in_parallel(lambda pair: until_reachable(lambda: copy(*pair), FIRST_CONTACT_SECONDS), pairs)
