"""Sends a source to one host's cache as a single verified stream, leaving out what the host already has."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from trainflow.agent import trees
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.replies import Tree
from trainflow.agent.serve import cache
from trainflow.agent.serve.receiving import Staging
from trainflow.artifacts.sources import Source, SourceFile
from trainflow.errors import TrainflowError
from trainflow.events import Progress
from trainflow.humanize import human_size
from trainflow.transport.remote import Remote

_RESUMABLE_FROM = 4 << 20
_BATCH_BYTES = 1 << 20
_REMOTE_BATCH_BYTES = 32 << 20
_BATCH_FILES = 500
_OFFER_FILES = 5000


def upload(
    remote: Remote, root: str, source: Source, label: str, pins: str | None = None, expected: str | None = None
) -> tuple[Tree, int]:
    """Publish `source` as a tree under `root`, unless its hash is not `expected`. Also returns the bytes sent."""
    listing = _sha256("\0".join([f"{file.path}\0{file.version}" for file in source.files]))
    name = _sha256("\0".join([source.address, *source.include]))[:32]
    tree, sent = remote.call(cache.recall, root, name, listing, pins), 0
    if not tree:
        with remote.open(Staging, root, name) as staging:
            sent = _Upload(staging, remote.name, source, label).run()
            tree = staging.finish(listing, source.single, expected, pins)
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


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


class _Upload:
    def __init__(self, staging: Staging, host: str, source: Source, label: str) -> None:
        self.staging = staging
        self.host = host
        self.source = source
        self.progress = Progress(label, 0)

    def run(self) -> int:
        wanted, doubtful = self._offer(self.source.files)
        if self.source.over_network:
            wanted += doubtful
        elif doubtful:
            # The cache may hold these under an older version, as after a `touch` or a fresh checkout.
            wanted += [file for some in self._offer([self._hashed(file) for file in doubtful]) for file in some]
        self.progress.total = sum(file.size or 0 for file in wanted)
        large = [file for file in wanted if file.size is None or file.size >= _RESUMABLE_FROM]
        # The largest file is not counted, since much of it may be there from an interrupted copy.
        free = self.staging.free_bytes()
        if self.progress.total - max((file.size or 0 for file in large), default=0) > free:
            raise TrainflowError(
                f"the disk is full on {self.host}: {human_size(self.progress.total)} to send and "
                f"{human_size(free)} free; free some space, for instance with 'trainflow gc'"
            )
        for batch in self._batches([file for file in wanted if file.size is not None and file.size < _RESUMABLE_FROM]):
            self._send_batch(batch)
        for file in large:
            self._send_large(file)
        return self.progress.done

    def _offer(self, offered: Sequence[SourceFile]) -> tuple[list[SourceFile], list[SourceFile]]:
        """The files that the host lacks, and those that it may have under another name."""
        found: tuple[list[SourceFile], list[SourceFile]] = ([], [])
        for start in range(0, len(offered), _OFFER_FILES):
            for index, size_is_known in self.staging.offer(offered[start : start + _OFFER_FILES]):
                file = offered[start + index]
                found[size_is_known and not file.sha256].append(file)
        return found

    def _hashed(self, file: SourceFile) -> SourceFile:
        digest = hashlib.sha256()
        for chunk in self.source.read(file):
            digest.update(chunk)
        return file._replace(sha256=digest.hexdigest())

    def _batches(self, small: list[SourceFile]) -> Iterator[list[SourceFile]]:
        most_bytes = _REMOTE_BATCH_BYTES if self.source.over_network else _BATCH_BYTES
        batch: list[SourceFile] = []
        size = 0
        for file in small:
            batch.append(file)
            size += file.size or 0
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
        if not self._send_from(file, offset, prefix):
            self.staging.restart_large()
            self._send_from(file, 0, "")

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
            self.staging.end_large(file.path, file.version, self._checked(file, digest.hexdigest()))
        return not offset

    def _checked(self, file: SourceFile, found: str) -> str:
        if file.sha256 not in (None, found):
            path = f"{self.source.address}/{file.path}"
            raise TrainflowError(f"{path} is damaged: its SHA-256 is {found}, not {file.sha256}")
        return found
