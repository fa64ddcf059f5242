"""Finds out which of a source's files a host lacks."""

from array import array
from collections.abc import Callable, Iterator, Sequence

from trainflow.agent.serve.objects import LARGE
from trainflow.agent.serve.receiving import Staging
from trainflow.artifacts.sources import Source, SourceFile

_AT_A_TIME = 5000
_SAMPLE = 32
_BLOCK = 4096


class Wanted:
    """The files that remain once the host has linked all that its cache has. Only their indices are held.

    The cache may hold a file under another version, as after a `touch` or a fresh checkout, and only its hash shows
    that. So that new data is not read twice, a large file is hashed only if the cache has one of its size, and the
    small ones only if it has one of a sample.
    """

    def __init__(self, staging: Staging, source: Source) -> None:
        self._staging, self._source = staging, source
        self.indices, self.bytes, self.bytes_on_disk = array("I"), 0, 0
        self.large_versions: set[str] = set()
        doubtful, small = array("I"), array("I")
        for index, file, size_is_known in self._offer(range(len(source.files))):
            if source.over_network or file.sha256 or not (size_is_known or (file.size or 0) < LARGE):
                self._add(index, file)
            else:
                (doubtful if size_is_known else small).append(index)
        step = max(1, len(small) // _SAMPLE)
        sample = small[::step]
        del small[::step]
        self._add_by_hash(doubtful)
        if self._add_by_hash(sample) < len(sample):
            self._add_by_hash(small)
        else:
            for index in small:
                self._add(index, source.files[index])

    def __iter__(self) -> Iterator[SourceFile]:
        return map(self._source.files.__getitem__, self.indices)

    def keep(self, test: Callable[[SourceFile], bool]) -> None:
        self.indices = array("I", (index for index in self.indices if test(self._source.files[index])))

    def _add(self, index: int, file: SourceFile) -> None:
        self.indices.append(index)
        if (size := file.size or 0) >= LARGE:
            if file.version in self.large_versions:  # It is a link to one that is wanted too.
                return
            self.large_versions.add(file.version)
        self.bytes += size
        self.bytes_on_disk += -(-size // _BLOCK) * _BLOCK

    def _add_by_hash(self, indices: Sequence[int]) -> int:
        """Returns how many the host lacks."""
        before = len(self.indices)
        for index, file, _ in self._offer(indices, hashed=True):
            self._add(index, file)
        return len(self.indices) - before

    def _offer(self, indices: Sequence[int], hashed: bool = False) -> Iterator[tuple[int, SourceFile, bool]]:
        for start in range(0, len(indices), _AT_A_TIME):
            some = indices[start : start + _AT_A_TIME]
            files = [self._source.files[index] for index in some]
            offered = [(*file[:3], self._source.sha256_of(file) if hashed else file.sha256) for file in files]
            yield from ((some[at], files[at], size_is_known) for at, size_is_known in self._staging.offer(offered))
