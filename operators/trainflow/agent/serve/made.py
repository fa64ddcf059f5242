"""Turns what a preprocessing step wrote into a tree, and finds that tree again by the step's key.

The step's output_dir then becomes a link to the tree, since its files may name each other by absolute path.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from typing import Dict, Iterator

from trainflow.agent import caching, files, trees
from trainflow.agent.protocol.documents import Made
from trainflow.agent.protocol.layout import FORMAT, Root, RunFolder
from trainflow.agent.protocol.requests import BULK_WORK, request
from trainflow.agent.serve.cache import digest_of

FOLDER, LINK = "/", "-> "
Listing = Dict[str, str]
"""For each path: a file's SHA-256, FOLDER, or LINK and its target."""


@request(BULK_WORK)
def describe(folder: str) -> Listing:
    caching.refresh(folder)
    return dict(_entries(folder)) if files.exists(folder) else {}


def _entries(folder: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    for entry in list(os.scandir(folder)):
        path = prefix + entry.name
        if path == "_submitted_code" or entry.name.startswith(".nfs"):
            continue
        if entry.is_symlink():
            yield path, LINK + os.readlink(entry.path)
        elif entry.is_dir():
            yield path, FOLDER
            yield from _entries(entry.path, f"{path}/")
        elif entry.is_file():
            yield path, files.sha256_of(entry.path)


@request(BULK_WORK)
def recall(root: str, key: str, pins: str | None, checked: list[str]) -> Made | None:
    """What the step with this key made, if all of it is still here. The trees in `checked` are known to be whole."""
    place = Root(root)
    with files.locked(place.lock, shared=True):
        if not (made := files.read_json(place.made(key))):
            return None
        inputs = [name for name in made["inputs"] if name not in checked]
        for name in inputs:
            trees.pin(pins, name)
        for name in trees.incomplete(root, inputs):
            for whole in [other for other in checked if trees.edition(other)[0] == trees.edition(name)[0]][:1]:
                with contextlib.suppress(OSError):  # Then the step runs again.
                    trees.mend(place, name, whole, pins)
        if trees.incomplete(root, inputs) or not (found := trees.find(place, made["tree"], pins)):
            return None
        _link(place.run(made["run_id"]), place.tree(found))
        return {**made, "tree": found}


def _link(run: RunFolder, tree: str) -> None:
    with contextlib.suppress(OSError):  # The folder may be another user's, or another run may be doing the same.
        if os.path.islink(run.output) and os.readlink(run.output) == tree:
            return
        link, aside = files.temporary_name(run.output), files.temporary_name(run.output)
        files.make_folder(run.path)
        os.symlink(tree, link)
        if os.path.isdir(run.output) and not os.path.islink(run.output):
            os.rename(run.output, aside)
        os.replace(link, run.output)
        files.remove(aside)
        files.remove(run.pins)


@request()
def leads_to_a_tree(folder: str) -> bool:
    """Whether this is the folder of a step. It is then removed with its tree, and not before."""
    run = RunFolder(folder)
    return os.path.islink(run.output) and os.path.dirname(os.readlink(run.output)) == run.root.trees


@request(BULK_WORK)
class Assembly:
    """Builds a step's tree from files on this host and files that the controller brings from others."""

    def __init__(self, root: str) -> None:
        self.root = Root(root)
        self.held = contextlib.ExitStack()
        self.held.enter_context(files.locked(self.root.lock, shared=True))
        self.work = self.held.enter_context(trees.work_folder(self.root))
        self.listing: Listing = {}

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.held.close()

    def lay_out(self, listing: Listing) -> int:
        """Makes the folders and links. Returns how many files are to follow."""
        self.listing = listing
        for path, what in sorted(listing.items()):
            if what == FOLDER:
                os.mkdir(os.path.join(self.work, path))
            elif what.startswith(LINK):
                os.symlink(what[len(LINK) :], os.path.join(self.work, path))
        return sum(map(is_file, listing.values()))

    def take(self, folder: str, paths: list[str]) -> int:
        """Files of this host. Returns how many."""
        for path in paths:
            source, target = os.path.join(folder, path), os.path.join(self.work, path)
            status = os.stat(source)
            trees.link_or_copy(source, target)
            if status.st_nlink == 1:  # Otherwise it is a hard link to one of the user's own files.
                with contextlib.suppress(OSError):
                    os.chmod(target, stat.S_IMODE(status.st_mode) & ~0o222)
        return len(paths)

    def begin(self, path: str, mode: int) -> None:
        descriptor = os.open(os.path.join(self.work, path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o555)
        self.file, self.digest = open(descriptor, "wb"), hashlib.sha256()  # noqa: SIM115

    def append(self, chunk: bytes, /) -> None:
        self.file.write(chunk)
        self.digest.update(chunk)

    def end(self, path: str) -> None:
        self.file.close()
        if self.digest.hexdigest() != self.listing[path]:
            raise files.AgentError(f"{path} changed or was damaged on its way from another host; try again")

    def finish(self, key: str, run_id: str, inputs: list[str], pins: str | None) -> Made:
        sha256 = digest_of((path, what) for path, what in self.listing.items() if what != FOLDER)
        paths = sorted(path for path in self.listing if os.path.isfile(os.path.join(self.work, path)))
        size = sum(os.path.getsize(os.path.join(self.work, path)) for path in paths)
        name = trees.find(self.root, sha256, pins) or trees.publish(self.root, sha256, self.work, paths, pins)
        made = Made(format=FORMAT, tree=name, sha256=sha256, bytes=size, files=len(paths), run_id=run_id, inputs=inputs)
        files.write_json(self.root.made(key), made)
        return made


def is_file(what: str) -> bool:
    return what != FOLDER and not what.startswith(LINK)
