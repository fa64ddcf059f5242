"""The folders in which a program leaves things: output_dir, its working directory and `checkpoints.path`."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.reading import written
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.protocol.recovery import Search
from trainflow.agent.protocol.replies import Stamp
from trainflow.agent.protocol.requests import Disk
from trainflow.agent.serve import storage


@dataclass
class Folder:
    """One folder as all of a cluster's hosts see it together, at one moment."""

    remotes: Sequence[Disk]
    path: str
    copies: dict[str, dict[Disk, Stamp]]
    ignored: set[str] = field(default_factory=set)
    """Files that were taken out of `copies`, since the model wants none of them."""

    @classmethod
    def survey(cls, remotes: Sequence[Disk], path: str, written_by: RunFolder | None = None) -> Folder:
        """All of its files, or only those that a run's program wrote."""

        def on(remote: Disk) -> dict[str, Stamp]:
            if written_by:
                return remote.call(written.survey, written_by.path, path)
            return remote.call(storage.survey, folder=path)

        copies: dict[str, dict[Disk, Stamp]] = {}
        for remote, found in zip(remotes, in_parallel(on, remotes)):
            for name, stamp in found.items():
                copies.setdefault(name, {})[remote] = Stamp(*stamp)
        return cls(remotes, path, copies)

    def split_off(self, path: str) -> Folder:
        """Take the files of an inner folder out of this one."""
        prefix = inside(self.path, path)
        names = [name for name in self.copies if name.startswith(prefix)]
        return Folder(self.remotes, path, {name[len(prefix) :]: self.copies.pop(name) for name in names})

    def stamp(self, name: str) -> Stamp:
        """The stamp of the copy that was written last."""
        return max(self.copies[name].values(), key=lambda stamp: (stamp.attempt, stamp.seconds))

    def modified(self, name: str) -> float:
        return max(stamp.modified for stamp in self.copies[name].values()) / 1e9

    def size(self, name: str) -> int:
        return self.stamp(name).size


class Area(NamedTuple):
    folder: Folder
    label: str
    """Where its side files go, under files/ in the store."""
    searched: bool
    """The model's checkpoints are expected here."""


def search_folders(run: RunFolder, search: Search) -> list[str]:
    """Where checkpoints are expected: under output_dir, or else under the working directory in each code folder.

    A working directory outside the run's folder may be anyone's, so only a `path` inside it is searched.
    """
    path, codes = search.path, search.codes
    if not path or posixpath.normpath(path) == ".":
        return [run.output, *codes]
    bases = [run.output, *(posixpath.join(code, search.workdir) for code in codes)]
    return list(dict.fromkeys(posixpath.normpath(posixpath.join(base, path)) for base in bases))


def survey_areas(remotes: Sequence[Disk], run: RunFolder, search: Search) -> list[Area]:
    """Every file that the run wrote and the model does not ignore, each in one area. Searched areas come first."""
    rest, searched = Folder.survey(remotes, run.path, run), search_folders(run, search)
    codes, ignored, areas = search.codes, search.ignored, []
    labels = {run.output: "output_dir", **{code: posixpath.basename(code) for code in codes}}
    labels.update(dict.fromkeys(codes[-1:], "workdir"))
    for path in dict.fromkeys([*searched, *labels, run.path]):
        if path == run.path:
            folder = rest
        else:
            folder = rest.split_off(path) if path.startswith(f"{run.path}/") else Folder.survey(remotes, path, run)
        top = next((top for top in labels if f"{path}/".startswith(f"{top}/")), path)
        inner = inside(top, path)
        folder.ignored = {name for name in folder.copies if ignored and files.selected(inner + name, ignored)}
        for name in folder.ignored:
            del folder.copies[name]
        label = labels.get(top, "other" if path == run.path else "checkpoints")
        areas.append(Area(folder, f"{label}/{inner}".rstrip("/"), path in searched))
    return areas


def inside(top: str, path: str) -> str:
    """The way from `top` to `path`, ending in a slash, or nothing for `top` itself. A path elsewhere stays whole."""
    path = posixpath.join(path, "")
    return path[len(top) + 1 :] if path.startswith(f"{top}/") else path
