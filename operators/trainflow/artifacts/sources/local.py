"""Files on the controller."""

import os
from collections.abc import Iterator, Sequence

from trainflow.agent import files
from trainflow.artifacts.patterns import rules, split_glob
from trainflow.artifacts.sources.base import Listing, Missing, Source, SourceFile
from trainflow.errors import TrainflowError, Unreachable


def unreadable(error: Exception, message: str) -> TrainflowError:
    return (Unreachable if files.is_passing(error) else TrainflowError)(message)


def _exists(path: str) -> bool:
    """os.path.exists says no while a file server is away, and an optional dataset would be left out."""
    try:
        return bool(os.stat(path))
    except OSError as error:
        if files.is_passing(error):
            raise Unreachable(f"cannot read {files.explain(error)}") from None
        return False


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def on_this_machine(address: str, include: Sequence[str]) -> Source:
    base, glob = (address, []) if _exists(address) else split_glob(address)
    single = os.path.isfile(base)
    folder = os.path.dirname(base) if single else base

    def read(file: SourceFile) -> Iterator[bytes]:
        path = f"{folder}/{file.path}"
        try:
            with open(path, "rb", 0) as stream:
                left = file.size or 0
                while left and (chunk := stream.read(min(left, files.CHUNK))):
                    left -= len(chunk)
                    yield chunk
                changed = _version(os.fstat(stream.fileno())) != file.version
        except OSError as error:
            raise unreadable(error, f"cannot read {path}: {error.strerror}") from None
        if changed:
            raise TrainflowError(f"{path} changed while it was being copied; run again once it is written")

    if not _exists(base):
        raise Missing(f"{address} does not exist; check the path, which starts from the file that holds it")
    try:
        found = [(os.path.basename(base), os.stat(base))] if single else files.walk_dataset(base, rules(glob, include))
        listed = Listing(SourceFile(path, status.st_size, _version(status)) for path, status in found)
    except (OSError, files.AgentError) as error:
        raise unreadable(error, f"cannot read {files.explain(error)}") from None
    return Source(address, listed, read, include, single)
