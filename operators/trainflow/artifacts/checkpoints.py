"""Checkpoints on a cluster and in the store: find, order, fetch, put back."""

import hashlib
import posixpath
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from trainflow.agent.layout import Root, RunFolder
from trainflow.artifacts.download import Folder, Vanished
from trainflow.artifacts.formats import Found, probe_for, recognise
from trainflow.artifacts.sources import Source, SourceFile
from trainflow.artifacts.store import Store
from trainflow.artifacts.upload import upload
from trainflow.errors import TrainflowError
from trainflow.spec.results import Checkpoints
from trainflow.transport.host import Host, in_parallel

_SETTLE_SECONDS = 2


class Stored(BaseModel):
    """A verified checkpoint in the store."""

    path: str
    """What to load: a file, a folder or a prefix."""
    step: int | None = None
    epoch: int | None = None
    format: str
    directory: str
    """The folder that the names in `files` start from."""
    files: dict[str, str]
    bytes: int
    written_at: float
    label: str
    """Its folder under checkpoints/, inside which files lie as they did on the cluster."""
    name: str
    """Its path inside that folder."""
    base: str
    """`directory`, inside that folder."""
    pointer: tuple[str, str] | None = None


class Candidate(BaseModel):
    """A checkpoint on the cluster."""

    found: Found
    label: str
    written_at: float

    @property
    def step(self) -> int | None:
        return self.found.step

    @property
    def epoch(self) -> int | None:
        return self.found.epoch


class Ordered(Protocol):
    @property
    def step(self) -> int | None: ...
    @property
    def epoch(self) -> int | None: ...
    @property
    def written_at(self) -> float: ...


C = TypeVar("C", bound=Ordered)


def position(checkpoint: Ordered) -> tuple[int, int] | None:
    return None if checkpoint.step is None else (checkpoint.epoch or 0, checkpoint.step)


def oldest_first(checkpoints: Sequence[C]) -> list[C]:
    """By step. One without a step follows the highest step that was written before it."""

    def key(checkpoint: C) -> tuple[tuple[int, int], bool, float]:
        if own := position(checkpoint):
            return own, False, checkpoint.written_at
        earlier = [
            found for other in checkpoints if other.written_at <= checkpoint.written_at and (found := position(other))
        ]
        return max(earlier, default=(-1, -1)), True, checkpoint.written_at

    return sorted(checkpoints, key=key)


def to_resume_from(checkpoints: Sequence[C]) -> C | None:
    """The newest, preferring those with a step: beside them, a `best.pt` seldom holds the optimizer."""
    ordered = oldest_first([checkpoint for checkpoint in checkpoints if checkpoint.step is not None] or checkpoints)
    return ordered[-1] if ordered else None


def worth_keeping(checkpoints: Sequence[C], keep: int) -> list[C]:
    """The newest `keep`, and the one to resume from if files without a step have pushed it out."""
    ordered, resumable = oldest_first(checkpoints), to_resume_from(checkpoints)
    return [each for each in ordered[:-keep] if each is resumable] + ordered[-keep:]


def search_folder(run: RunFolder, settings: Checkpoints) -> str:
    return posixpath.normpath(posixpath.join(run.output, settings.path or ""))


class Inventory:
    """The checkpoints that a run has written on a cluster."""

    def __init__(
        self,
        hosts: Sequence[Host],
        run: RunFolder,
        settings: Checkpoints,
        world_size: int | None,
        finished: bool = False,
    ) -> None:
        self.folder = Folder(hosts, search_folder(run, settings), since=run.marker)
        stamps = {
            name: max(copies.values(), key=lambda stamp: stamp.modified) for name, copies in self.folder.copies.items()
        }
        self.complete: list[Candidate] = []
        self.torn: list[Found] = []
        for found in recognise(stamps, self._probe(), settings, world_size):
            if flaw := found.flaw or (None if finished else found.doubt):
                self.torn.append(replace(found, flaw=flaw))
                continue
            version = hashlib.sha256(repr([(name, stamps[name][:2]) for name in found.files]).encode()).hexdigest()[:8]
            label = version if found.step is None else f"step-{found.step}-{version}"
            written_at = max(stamps[name].modified for name in found.files) / 1e9
            self.complete.append(Candidate(found=found, label=label, written_at=written_at))

    def _probe(self) -> dict[str, Any]:
        def on(host: Host) -> dict[str, Any]:
            wanted = {
                name: kind
                for name, copies in self.folder.copies.items()
                if host in copies and (kind := probe_for(name))
            }
            return dict(host.call("probes.probe", folder=self.folder.path, wanted=wanted))

        probed: dict[str, Any] = {}
        for answers in in_parallel(on, self.folder.hosts):
            probed |= {name: probed.get(name, True) and answer for name, answer in answers.items()}
        return probed

    def fetch(self, candidate: Candidate, store: Store, folder: str, live: bool) -> Stored:
        """Copy a checkpoint to `folder`/its label. Raises Vanished, leaving nothing, if the program touched it."""
        found, target = candidate.found, f"{folder}/{candidate.label}"
        names = found.files
        base = found.path if found.is_folder else posixpath.commonpath([posixpath.dirname(name) for name in names])
        # Only a lone file that says where it ends is known to be whole without watching it for a moment.
        self_evident = len(names) == 1 and not found.is_folder and probe_for(names[0])
        settled = time.monotonic() + (_SETTLE_SECONDS if live and not self_evident else 0)
        with store.folder(target) as work:
            hashes = self.folder.fetch(names, store, work, f"checkpoint {found.path}")
            time.sleep(max(0, settled - time.monotonic()))
            after = self.folder.again().copies
            grew = found.is_folder and any(name.startswith(f"{base}/") and name not in hashes for name in after)
            if grew or any(after.get(name) != self.folder.copies[name] for name in names):
                raise Vanished(found.path)
            if found.pointer:
                store.write(f"{work}/{found.pointer[0]}", found.pointer[1].encode())
        return Stored(
            path=store.url(f"{target}/{found.path}"),
            step=found.step,
            epoch=found.epoch,
            format=found.format,
            directory=store.url(f"{target}/{base}"),
            files={name.removeprefix(f"{base}/"): sha256 for name, sha256 in hashes.items()},
            bytes=sum(map(self.folder.size, names)),
            written_at=candidate.written_at,
            label=candidate.label,
            name=found.path,
            base=base,
            pointer=found.pointer,
        )

    def set_aside(self, target: str) -> None:
        """Move torn checkpoints where a framework's own search for its latest cannot find them."""
        paths = [path for found in self.torn for path in ([found.path] if found.is_folder else found.files)]
        in_parallel(
            lambda host: host.call("requests.move", source=self.folder.path, target=target, paths=paths),
            self.folder.hosts,
        )


def as_source(stored: Stored, store: Store, folder: str) -> Source:
    """A checkpoint in the store (under `folder`), ready to stage. Every file is checked against its recorded hash."""
    listed = [
        SourceFile(posixpath.join(stored.base, name), None, sha256, sha256) for name, sha256 in stored.files.items()
    ]
    pointer = dict([stored.pointer] if stored.pointer else [])
    for path, text in pointer.items():
        listed.append(SourceFile(path, len(text), sha256 := hashlib.sha256(text.encode()).hexdigest(), sha256))

    def read(file: SourceFile) -> Iterator[bytes]:
        if file.path in pointer:
            yield pointer[file.path].encode()
            return
        try:
            yield from store.chunks(f"{folder}/{stored.label}/{file.path}")
        except FileNotFoundError:
            raise TrainflowError(f"{stored.path} has lost the file {file.path}; choose another checkpoint") from None

    return Source(store.url(f"{folder}/{stored.label}"), sorted(listed), read, remote=True)


def restore(hosts: Sequence[Host], root: str, run: RunFolder, settings: Checkpoints, source: Source) -> None:
    """Put a stored checkpoint back where the program wrote it, on every host.

    The copies are dated before the run, so that they are never collected again, nor taken to disagree with a host
    whose rank has since overwritten its own.
    """

    def on(host: Host) -> None:
        tree = Root(root).tree(upload(host, root, source, f"checkpoint to {host.name}").name)
        pairs = [(f"{tree}/{file.path}", f"{search_folder(run, settings)}/{file.path}") for file in source.files]
        host.call("requests.copy", pairs=pairs, older_than=run.marker)

    in_parallel(on, hosts)
