"""Finds the folders that saves made. For each file of training state, it takes the outermost such folder."""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict
from typing import Callable

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Listing
from trainflow.agent.checkpoints.formats.prefixes import is_mindspore
from trainflow.agent.checkpoints.reading.written import BULK

_MARKS = re.compile(
    r"(^|/)(\.metadata|_CHECKPOINT_METADATA|commit_success\.txt|saved_model\.pb|random_states_\d+\.pkl"
    r"|checkpoint-\d+/(config|adapter_config|trainer_state)\.json)$"
    r"|(^|/)(snapshot_epoch_(\d+|last)|iter_\d{7,}|global_step\d+|tmp-checkpoint-\d+|[^/]*\.orbax-checkpoint-tmp[^/]*)/"
)
"""Paths that show a save although they are not known to hold state."""
_SIGNS = re.compile(
    r"random_states_\d+\.pkl|optimizer\.bin|\.metadata|.*\.distcp|.*_(model|optim)_states\.pt|training_metadata\.json"
)
"""Files that make the folder around them a save."""
_SIGNS_OF_A_TREE = {"_CHECKPOINT_METADATA", "commit_success.txt", "saved_model.pb", "model_index.json", "modules.json"}
"""Files that do so for the folders beside them too."""
_PART = re.compile(r"pytorch_model(_fsdp)?(_\d+)?")
_OPTIMIZER_PART = re.compile(r"optimizer_\d+")
_TAG = re.compile(r"global_step\d+|iter_\d{7,}")
_OWN_NAME = re.compile(r".*\.ckpt|snapshot_epoch_last|.*\.orbax-checkpoint-tmp.*")
_PRETRAINED = re.compile(
    r".*\.safetensors|(diffusion_)?(pytorch|adapter|tf|flax)_model.*\.(bin|h5|msgpack)|model.weights.h5"
)


def save_folders(listing: Listing) -> dict[str, tuple[list[str], bool]]:
    """Each folder's files, and whether they are everything under it."""
    folder_at = functools.lru_cache(None)(functools.partial(_Folder, listing))
    members: dict[str, list[str]] = defaultdict(list)
    loose: list[str] = []
    for path in sorted(listing.unassigned):
        numbered_orbax = listing.format == "orbax" and re.search(r"(^|/)([a-z]+_)?\d+/", path)
        if (listing.holds_state(path) and not is_mindspore(listing, path)) or _MARKS.search(path) or numbered_orbax:
            save = _outermost(folder_at, path)
            (loose if save == path else members[save]).append(path)
    others, found = set(loose), {}
    for save in sorted(members, key=len, reverse=True):
        inside = [path for path in listing.under(save) if path in listing.unassigned]
        is_whole = bool(save) and others.isdisjoint(inside)
        own = inside if is_whole else [path for path in inside if path not in others and folder_at(save).includes(path)]
        found[save] = sorted({*own, *members[save]}), is_whole
        others.update(found[save][0])
    return found


def is_pretrained(children: set[str]) -> bool:
    """Whether these names are those of `save_pretrained`, or of another export of weights."""
    described = children & {"config.json", "adapter_config.json"} and any(map(_PRETRAINED.fullmatch, children))
    return bool(described or children & {"saved_model.pb", "model_index.json", "modules.json"})


def _outermost(folder_at: Callable[[str], _Folder], path: str) -> str:
    """The save that a file is part of, which may be the file itself."""
    save = child = path
    while child:
        folder = folder_at(posixpath.dirname(child))
        is_one_of_several = _TAG.fullmatch(posixpath.basename(save)) and folder_at(posixpath.dirname(save)).tags > 1
        if folder.has_signs_of(child, save) or (not is_one_of_several and folder.is_named_for(child, save)):
            save = folder.path
        elif folder.name in ("checkpoints", "ckpts"):  # A folder that holds checkpoints/ is not itself a save.
            break
        child = folder.path
    return save


class _Folder:
    """Its methods ask whether this folder and `save` belong to one save. `child` is its entry that leads to `save`."""

    def __init__(self, listing: Listing, path: str) -> None:
        self.listing = listing
        self.path = path
        self.name = posixpath.basename(path)
        self.children = children = listing.children(path)
        self.tags = sum(bool(_TAG.fullmatch(name)) for name in children)
        self.has_signs = any(map(_SIGNS.fullmatch, children))
        self.is_pretrained = is_pretrained(children)

    def has_signs_of(self, child: str, save: str) -> bool:
        name, is_file = posixpath.basename(child), child in self.listing.stamps
        if _OWN_NAME.fullmatch(self.name) or _TAG.fullmatch(self.name):
            return True
        if not is_file and (_PART.fullmatch(name) or (_OPTIMIZER_PART.fullmatch(name) and save == child)):
            return True
        if names.named_step(save) is not None and not _TAG.fullmatch(name):
            return False
        if names.names_a_purpose(save) and "training_metadata.json" not in self.children:
            return False
        if self.children & _SIGNS_OF_A_TREE or {"weights", "context"} <= self.children:
            return True
        if not is_file:
            return self.has_signs and not _TAG.fullmatch(name)
        return self.has_signs or (self.is_pretrained and bool(_PRETRAINED.fullmatch(name) or names.is_companion(name)))

    def is_named_for(self, child: str, save: str) -> bool:
        inner, is_numbered = names.named_step(save), names.named_step(self.path) is not None
        if _TAG.fullmatch(posixpath.basename(save)):
            return is_numbered
        # Lightning turns the slash in a metric's name into a folder: epoch=1-val/loss=0.2.ckpt.
        if not self.path or names.names_a_purpose(save) or re.search(r"=[^/]*/[^/]*=[^/]*\.ckpt$", save):
            return False
        if is_numbered:
            return inner in (None, *names.numbers(self.path))
        return save == child and inner is None and self._holds_one_save

    @functools.cached_property
    def _holds_one_save(self) -> bool:
        if self.listing.format == "orbax" and re.fullmatch(r"([a-z]+_)?\d+", self.name):
            return True
        state = [name for name in self.children if self.listing.holds_state(f"{self.path}/{name}")]
        if any(names.step(name) is not None or names.names_a_purpose(name) for name in state):
            return False
        if self.name.isdigit() or names.names_a_purpose(self.path):
            return bool(state)
        # Any other name: weights with their optimizer, in a folder that the run does not also log to.
        paired = len(set(map(names.is_companion, state))) == 2 and not names.RANK.search(self.name)
        return paired and not names.is_container(self.path) and not any(map(BULK.search, self.children))

    def includes(self, path: str) -> bool:
        """For a save into a folder that holds other things too, such as output_dir: whether a file is part of it."""
        top, _, rest = names.without_prefix(path, posixpath.join(self.path, "")).partition("/")
        if not rest:
            is_log = BULK.search(top) or top.endswith((".out", ".jsonl")) or top == "log"
            return not is_log and (self.listing.probe(path).whole or bool(re.search("config|token|index|args", top)))
        if _PART.fullmatch(top) or _OPTIMIZER_PART.fullmatch(top):
            return True
        return bool(self.children & _SIGNS_OF_A_TREE) and (
            top in ("variables", "assets", "d")
            or any(name.endswith("config.json") for name in self.listing.children(posixpath.join(self.path, top)))
        )
