"""Sends a source to one host's cache as a single verified stream, leaving out what the host already has."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainflow.artifacts.sources import Source, SourceFile
from trainflow.errors import TrainflowError
from trainflow.events import Progress
from trainflow.humanize import human_size
from trainflow.transport.remote import Remote, Session, in_parallel

_RESUMABLE_FROM = 4 << 20
_BATCH_BYTES = 1 << 20
_REMOTE_BATCH_BYTES = 32 << 20
_BATCH_FILES = 500
_OFFER_FILES = 5000


class Tree(NamedTuple):
    name: str
    sha256: str
    bytes: int
    bytes_sent: int


def upload(
    remote: Remote, root: str, source: Source, label: str, pins: str | None = None, expected: str | None = None
) -> Tree:
    """Publish `source` as a tree under `root`, pinned in the folder `pins`. A tree with an unexpected hash is not."""
    listing = "\0".join([f"{file.path}\0{file.version}" for file in source.files])
    request = {
        "root": root,
        "source": _sha256("\0".join([source.address, *source.include]))[:32],
        "listing": _sha256(listing),
        "pins": pins,
    }
    sent = 0
    if not (result := remote.call("cache.recall", **request)):
        with remote.session() as session:
            session.ask("receiving.receive", request, streams=True)
            sent = _Upload(session, source, label).run()
            session.send(["finish", source.single, expected])
            result = session.reply()
    if expected and result["sha256"] != expected:
        raise TrainflowError(
            f"{source.address} has SHA-256 {result['sha256']}, not {expected}; fetch it again, or update 'sha256'"
        )
    return Tree(result["tree"], result["sha256"], result["bytes"], sent)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


class _Upload:
    def __init__(self, session: Session, source: Source, label: str) -> None:
        self.session = session
        self.source = source
        self.progress = Progress(label, 0)
        self.free = 0

    def run(self) -> int:
        wanted, doubtful = self._offer(self.source.files)
        if self.source.over_network:
            wanted += doubtful
        elif doubtful:
            # The cache holds something of the same size, as after a `touch` or a fresh checkout. Hashing tells.
            wanted += [file for some in self._offer([self._hashed(file) for file in doubtful]) for file in some]
        self.progress.total = sum(file.size or 0 for file in wanted)
        large = [file for file in wanted if file.size is None or file.size >= _RESUMABLE_FROM]
        # The largest file is let off, since much of it may be there from an interrupted copy.
        if self.progress.total - max((file.size or 0 for file in large), default=0) > self.free:
            raise TrainflowError(
                f"the disk is full on {self.session.name}: {human_size(self.progress.total)} to send and "
                f"{human_size(self.free)} free; free some space, for instance with 'trainflow gc'"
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
            self.session.send(["offer", offered[start : start + _OFFER_FILES]])
            answer = self.session.reply()
            self.free = answer["free"]
            for index, size_is_known in answer["wanted"]:
                file = offered[start + index]
                found[size_is_known and not file.sha256].append(file)
        return found

    def _hashed(self, file: SourceFile) -> SourceFile:
        digest = hashlib.sha256()
        for chunk in self.source.read(file):
            digest.update(chunk)
        return file._replace(sha256=digest.hexdigest())

    def _batches(self, small: list[SourceFile]) -> Iterator[list[SourceFile]]:
        batch: list[SourceFile] = []
        size = 0
        for file in small:
            batch.append(file)
            size += file.size or 0
            if (
                size >= (_REMOTE_BATCH_BYTES if self.source.over_network else _BATCH_BYTES)
                or len(batch) == _BATCH_FILES
            ):
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _send_batch(self, batch: list[SourceFile]) -> None:
        def whole(file: SourceFile) -> bytes:
            return b"".join(self.source.read(file))

        contents = in_parallel(whole, batch) if self.source.over_network else [whole(file) for file in batch]
        entries = [
            (file.path, len(data), file.version, self._checked(file, hashlib.sha256(data)))
            for file, data in zip(batch, contents, strict=True)
        ]
        self.session.send(["batch", entries], body := b"".join(contents))
        self.progress.add(len(body))

    def _send_large(self, file: SourceFile) -> None:
        self.session.send(["large", file.path, file.version])
        offset, prefix = self.session.reply()
        if not self._send_from(file, offset, prefix):
            self.session.send("restart")
            self._send_from(file, 0, "")

    def _send_from(self, file: SourceFile, offset: int, prefix: str) -> bool:
        """False, with nothing sent, if the file does not begin with the `offset` bytes that the host has."""
        digest = hashlib.sha256()
        for chunk in self.source.read(file):
            if offset:
                digest.update(held := chunk[:offset])
                offset, chunk = offset - len(held), chunk[len(held) :]  # noqa: PLW2901
                if not offset and digest.hexdigest() != prefix:
                    return False
            if chunk:
                digest.update(chunk)
                self.session.send(None, chunk)
                self.progress.add(len(chunk))
        if not offset:
            self.session.send({"sha256": self._checked(file, digest)})
        return not offset

    def _checked(self, file: SourceFile, digest: Any) -> str:
        if file.sha256 not in (None, found := str(digest.hexdigest())):
            raise TrainflowError(
                f"{self.source.address}/{file.path} is damaged: its SHA-256 is {found}, not {file.sha256}"
            )
        return found
