"""The folders in which a program leaves things: output_dir, its working directory and `checkpoints.path`."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from trainflow.agent import files
from trainflow.agent.protocol.layout import RunFolder
from trainflow.artifacts.download import Folder
from trainflow.artifacts.patterns import rules
from trainflow.spec.keys.model import Model
from trainflow.transport.remote import Remote


class Area(NamedTuple):
    folder: Folder
    label: str
    """Where its side files go, under files/ in the store."""
    searched: bool
    """The model's checkpoints are expected here."""


def search_folders(run: RunFolder, model: Model, codes: Sequence[str] = ()) -> list[str]:
    """Where checkpoints are expected: under output_dir, or else under the working directory in each code folder.

    A working directory outside the run's folder may be anyone's, so only a `path` inside it is searched.
    """
    path = model.checkpoints and model.checkpoints.path
    if not path or posixpath.normpath(path) == ".":
        return [run.output, *codes]
    bases = [run.output, *(posixpath.join(code, model.workdir or "") for code in codes)]
    return list(dict.fromkeys(posixpath.normpath(posixpath.join(base, path)) for base in bases))


def survey_areas(remotes: Sequence[Remote], run: RunFolder, model: Model, codes: Sequence[str]) -> list[Area]:
    """Every file that the run wrote and the model does not ignore, each in one area. Searched areas come first."""
    rest, searched = Folder.survey(remotes, run.path, run), search_folders(run, model, codes)
    labels = {run.output: "output_dir", **{code: posixpath.basename(code) for code in codes}}
    labels |= dict.fromkeys(codes[-1:], "workdir")
    ignored, areas = rules(model.collect.ignore), []
    for path in dict.fromkeys([*searched, *labels, run.path]):
        if path == run.path:
            folder = rest
        else:
            folder = rest.split_off(path) if path.startswith(f"{run.path}/") else Folder.survey(remotes, path, run)
        top = next((top for top in labels if f"{path}/".startswith(f"{top}/")), path)
        inner = posixpath.join(path, "").removeprefix(f"{top}/")
        folder.ignored = {name for name in folder.copies if ignored and files.selected(inner + name, ignored)}
        for name in folder.ignored:
            del folder.copies[name]
        label = labels.get(top, "other" if path == run.path else "checkpoints")
        areas.append(Area(folder, f"{label}/{inner}".rstrip("/"), path in searched))
    return areas
