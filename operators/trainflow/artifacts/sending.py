"""Has a node write its files to a bucket itself.

The node hashes each file, and sends each part with its MD5. An ETag that equals that MD5 shows that the part arrived
whole. Where a server's ETags are something else, as with KMS, the node reads the object back.
"""

import functools
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping

from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.replies import Stamp
from trainflow.agent.protocol.transfers import Network, Piece
from trainflow.agent.serve.direct.transfers import Transfers
from trainflow.artifacts import objects, s3
from trainflow.artifacts.direct import Task, work_through
from trainflow.artifacts.store import multipart
from trainflow.errors import TrainflowError
from trainflow.transport.remote import Remote

_AT_ONCE = 64


def send(
    remote: Remote,
    network: Network,
    folder: str,
    stamps: Mapping[str, Stamp],
    to: s3.Folder,
    count: Callable[[int], None],
) -> dict[str, str]:
    """Returns the SHA-256 of each file, leaving out those that have changed since they got their `stamps`."""
    with remote.open(Transfers, network) as node:
        sending = _Sending(node, folder, stamps, to, count)
        hashes = sending.held_already()
        return hashes | sending.upload([name for name in stamps if name not in hashes])


class _Sending:
    def __init__(
        self, node: Transfers, folder: str, stamps: Mapping[str, Stamp], to: s3.Folder, count: Callable[[int], None]
    ) -> None:
        self.node, self.folder, self.stamps, self.to, self.count = node, folder, stamps, to, count
        self.uploads: dict[str, multipart.Upload] = {}

    def held_already(self) -> dict[str, str]:
        """What a collection that was cut had finished."""
        names = [name for name, info in self.to.objects() if name in self.stamps and info["Size"] == self._size(name)]
        tasks = (Task(name, self._piece(name, name, 0, self._size(name))) for name in names)
        hashes = {piece.key: sha256 for ended in self._work(tasks) for piece, sha256 in ended}
        return {name: sha256 for name, sha256 in self._read_back(names).items() if sha256 == hashes[name]}

    def upload(self, names: Collection[str]) -> dict[str, str]:
        hashes: dict[str, str] = {}
        parts: dict[str, dict[int, list[str]]] = {name: {} for name in names}
        for ended in self._work(task for name in names for task in self._tasks_of(name)):
            for piece, result in ended:
                number, _, name = piece.key.partition(" ")
                if int(number):
                    parts[name][int(number)] = result.split(" ")
                else:
                    hashes[name] = result
        whole = [name for name in names if hashes[name] and all(md5 for md5, *_ in parts[name].values())]
        in_parallel(lambda name: self._complete(name, parts[name]), [name for name in whole if name in self.uploads])
        for name in self.uploads.keys() - whole:
            self.uploads[name].abort()
        doubtful = [name for name in whole if any(md5 != etag for md5, etag in parts[name].values())]
        for name, sha256 in self._read_back(doubtful).items():
            if sha256 != hashes[name]:
                raise TrainflowError(
                    f"{self.to.url}/{name} reads back differently from what was written; collect again"
                )
        return {name: hashes[name] for name in whole}

    def _tasks_of(self, name: str) -> Iterator[Task[Piece]]:
        """A task's key is the part's number and the file's name. Number 0 hashes the file."""
        size = self._size(name)
        step, sign = multipart.part_size(size), functools.partial(self.to.sign, "PUT", name)
        yield Task(f"0 {name}", self._piece(f"0 {name}", name, 0, size))
        if size <= step:
            yield Task(f"1 {name}", self._piece(f"1 {name}", name, 0, size), sign)
            return
        with objects.explained(self.to.url):
            upload = self.uploads[name] = multipart.Upload(self.to.filesystem, f"{self.to.url}/{name}", size)
        for number, start in enumerate(range(0, size, step), 1):
            piece = self._piece(f"{number} {name}", name, start, min(step, size - start))
            held = piece._replace(held=upload.earlier.get(number, {}).get("ETag", "").strip('"'))
            yield Task(piece.key, held, functools.partial(sign, partNumber=str(number), uploadId=upload.id))

    def _work(self, tasks: Iterator[Task[Piece]]) -> Iterator[list[tuple[Piece, str]]]:
        def start(some: list[Task[Piece]]) -> None:
            self.node.hash_files([task.subject for task in some if not task.sign])
            self.node.upload([task.subject for task in some if task.sign])

        return work_through(self.node, tasks, start, self.count, _AT_ONCE)

    def _complete(self, name: str, parts: Mapping[int, list[str]]) -> None:
        self.uploads[name].join([{"PartNumber": number, "ETag": f'"{parts[number][1]}"'} for number in sorted(parts)])

    def _read_back(self, names: Collection[str]) -> dict[str, str]:
        tasks = (Task(name, name, functools.partial(self.to.sign, "GET", name)) for name in names)
        ended = work_through(self.node, tasks, lambda some: self.node.hash_objects([task.key for task in some]))
        return dict(pair for some in ended for pair in some)

    def _size(self, name: str) -> int:
        return self.stamps[name].size

    def _piece(self, key: str, name: str, start: int, length: int) -> Piece:
        return Piece(
            key, posixpath.join(self.folder, name), (self._size(name), self.stamps[name].modified), start, length
        )
