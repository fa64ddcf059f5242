"""Gets into one host's cache what it lacks of a source: as a single verified stream, or fetched by the host itself."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import chain

from trainflow.agent import trees
from trainflow.agent.files import MAKE_ROOM
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.replies import Tree
from trainflow.agent.protocol.transfers import Download, Network
from trainflow.agent.serve import cache
from trainflow.agent.serve.direct.transfers import Transfers
from trainflow.agent.serve.objects import LARGE
from trainflow.agent.serve.receiving import Staging
from trainflow.artifacts.direct import Task, work_through
from trainflow.artifacts.offering import Wanted
from trainflow.artifacts.sources import Links, Source, SourceFile
from trainflow.errors import TrainflowError
from trainflow.events import Progress
from trainflow.humanize import human_size
from trainflow.transport.remote import Remote

_BATCH_BYTES = 1 << 20
_REMOTE_BATCH_BYTES = 32 << 20
_BATCH_FILES = 500


def upload(
    remote: Remote, root: str, source: Source, label: str, pins: str | None = None, expected: str | None = None
) -> tuple[Tree, int]:
    """Publish `source` as a tree under `root`, unless its hash is not `expected`. Also returns the bytes sent."""
    shape = map(repr, sorted(source.shape.items()))
    listing = _sha256(chain((f"{file.path}\0{file.version}" for file in source.files), shape))
    name = _sha256([source.address, *source.include])[:32]
    tree, sent = remote.call(cache.recall, root, name, listing, pins), 0
    if not tree:
        with remote.open(Staging, root, name) as staging:
            sent = _Upload(staging, remote, root, source, label).run()
            tree = staging.finish(listing, source.single, expected, pins, source.shape)
    if expected and tree["sha256"] != expected:
        cure = "fetch it again, or update 'sha256'"
        raise TrainflowError(f"{source.address} has SHA-256 {tree['sha256']}, not {expected}; {cure}")
    return tree, sent


def agree_on_name(names: Mapping[Remote, str], root: str, pins: str | None) -> str:
    """Hosts with a cache each may have come to different editions of a tree, and a job needs one path on all."""
    while len(set(names.values())) > 1:
        number = max(trees.edition(name)[1] for name in names.values())
        names = {remote: remote.call(cache.catch_up, root, name, number, pins) for remote, name in names.items()}
    return next(iter(names.values()))


def _sha256(parts: Iterable[str]) -> str:
    """Of the parts with a zero between them."""
    digest, between = hashlib.sha256(), ""
    for part in parts:
        digest.update((between + part).encode(errors="surrogateescape"))
        between = "\0"
    return digest.hexdigest()


class _Upload:
    def __init__(self, staging: Staging, remote: Remote, root: str, source: Source, label: str) -> None:
        self.staging = staging
        self.remote = remote
        self.root = root
        self.source = source
        self.progress = Progress(label, 0)
        self.hashes: dict[str, str] = {}
        """Of the large files that have been sent, by version."""

    def run(self) -> int:
        wanted = Wanted(self.staging, self.source)
        self.progress.total, (work, free) = wanted.bytes, self.staging.place(list(wanted.large_versions))
        if wanted.bytes_on_disk > free:
            lack = f"{human_size(wanted.bytes_on_disk)} to send and {human_size(free)} free"
            raise TrainflowError(f"the disk is full on {self.remote.name}: {lack}; {MAKE_ROOM}")
        links, network = self.source.links, self.source.network
        if links and network and wanted.indices:
            self._have_fetched((file for file in wanted if links.covers(file)), work, links, network)
            wanted.keep(lambda file: not links.covers(file))
        else:
            self.remote.widen_for(wanted.bytes)
        large: list[SourceFile] = []
        for batch in self._batches(wanted, large):
            self._send_batch(batch)
        for file in large:  # A link has its original's version.
            if file.version not in self.hashes or self.staging.offer([(*file[:3], self.hashes[file.version])]):
                self._send_large(file)
        return self.progress.done

    def _have_fetched(self, wanted: Iterable[SourceFile], work: str, links: Links, network: Network) -> None:
        def start(some: list[Task[SourceFile]]) -> None:
            files = (task.subject for task in some)
            downloads = [
                Download(each.path, f"{work}/{each.path}", each.size, each.version, each.etag) for each in files
            ]
            node.download(downloads, Root(self.root).partial)

        tasks = (Task(file.path, file, functools.partial(links.url, file)) for file in wanted)
        with self.remote.open(Transfers, network) as node:
            for ended in work_through(node, tasks, start, self.progress.add):
                self.staging.fetched([(file.path, file.version, self._checked(file, sha256)) for file, sha256 in ended])

    def _batches(self, wanted: Iterable[SourceFile], large: list[SourceFile]) -> Iterator[list[SourceFile]]:
        """Of the small files. The others are added to `large`."""
        most_bytes = _REMOTE_BATCH_BYTES if self.source.over_network else _BATCH_BYTES
        batch: list[SourceFile] = []
        size = 0
        for file in wanted:
            if file.size is None or file.size >= LARGE:
                large.append(file)
                continue
            self.source.read_ahead(file)
            batch.append(file)
            size += file.size
            if size >= most_bytes or len(batch) == _BATCH_FILES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _send_batch(self, batch: list[SourceFile]) -> None:
        def whole(file: SourceFile) -> bytes:
            return b"".join(self.source.read(file))

        contents = in_parallel(whole, batch) if self.source.over_network else [whole(file) for file in batch]
        entries = [
            (file.path, len(data), file.version, self._checked(file, hashlib.sha256(data).hexdigest()))
            for file, data in zip(batch, contents, strict=True)
        ]
        self.staging.batch(entries, b"".join(contents))
        self.progress.add(sum(map(len, contents)))

    def _send_large(self, file: SourceFile) -> None:
        offset, prefix = self.staging.begin_large(file.version)
        own = Future[str | None]()
        try:
            first = own if self.source.over_network else self.source.hashing.setdefault(file.version, own)
            if first is not own and not offset:
                self._send_unhashed(file, first)
            elif not self._send_from(file, offset, prefix):
                self.staging.restart_large()
                self._send_from(file, 0, "")
        finally:
            own.set_result(self.hashes.get(file.version))
        self.staging.end_large(file.path, file.version, self.hashes[file.version])

    def _send_unhashed(self, file: SourceFile, first: Future[str | None]) -> None:
        """The host checks it against the hash that the `first` copy finds, unless that one fails."""
        for chunk in self.source.read(file):
            self.staging.append(chunk)
            self.progress.add(len(chunk))
        self.hashes[file.version] = first.result() or self._checked(file, self.source.sha256_of(file))

    def _send_from(self, file: SourceFile, offset: int, prefix: str) -> bool:
        """False, with nothing sent, if the file does not begin with the `offset` bytes that the host has."""
        digest = hashlib.sha256()
        for chunk in self.source.read(file):
            if offset:
                held = chunk[:offset]
                digest.update(held)
                offset, chunk = offset - len(held), chunk[len(held) :]  # noqa: PLW2901
                if not offset and digest.hexdigest() != prefix:
                    return False
            if chunk:
                digest.update(chunk)
                self.staging.append(chunk)
                self.progress.add(len(chunk))
        if not offset:
            self.hashes[file.version] = self._checked(file, digest.hexdigest())
        return not offset

    def _checked(self, file: SourceFile, found: str) -> str:
        if file.sha256 not in (None, found):
            path = f"{self.source.address}/{file.path}"
            raise TrainflowError(f"{path} is damaged: its SHA-256 is {found}, not {file.sha256}")
        return found
