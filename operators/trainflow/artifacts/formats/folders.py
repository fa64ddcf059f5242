"""Finds the folders that saves made. From each file of training state it climbs to the outermost such folder."""

import posixpath
import re
from collections import defaultdict

from trainflow.agent.written import BULK
from trainflow.artifacts.formats import names
from trainflow.artifacts.formats.listing import Listing, beside
from trainflow.artifacts.formats.prefixes import is_mindspore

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
    """Each folder's files, and whether they are all that lies under it."""
    members: dict[str, list[str]] = defaultdict(list)
    loose: list[str] = []
    for path in sorted(listing.unclaimed):
        numbered_orbax = listing.format == "orbax" and re.search(r"(^|/)([a-z]+_)?\d+/", path)
        if (listing.holds_state(path) and not is_mindspore(listing, path)) or _MARKS.search(path) or numbered_orbax:
            folder = _outermost(listing, path)
            (loose if folder is None else members[folder]).append(path)
    others, found = set(loose), {}
    for folder in sorted(members, key=len, reverse=True):
        inside = [path for path in listing.under(folder) if path in listing.unclaimed]
        is_whole = bool(folder) and others.isdisjoint(inside)
        own = inside if is_whole else [path for path in inside if path not in others and _hosted(listing, folder, path)]
        found[folder] = sorted({*own, *members[folder]}), is_whole
        others.update(found[folder][0])
    return found


def is_pretrained(children: set[str]) -> bool:
    """Whether these names are those of `save_pretrained`, or of another export of weights."""
    described = children & {"config.json", "adapter_config.json"} and any(map(_PRETRAINED.fullmatch, children))
    return bool(described or children & {"saved_model.pb", "model_index.json", "modules.json"})


def _outermost(listing: Listing, path: str) -> str | None:
    save, below = path, path
    while below:
        folder = posixpath.dirname(below)
        if _made_by_a_framework(listing, folder, below, save) or (
            folder and _named_as_one(listing, folder, below, save)
        ):
            save = folder
        elif posixpath.basename(folder) in ("checkpoints", "ckpts"):  # What lies above is an experiment's folder.
            break
        below = folder
    return None if save == path else save


def _made_by_a_framework(listing: Listing, folder: str, child: str, save: str) -> bool:
    """Whether `folder` holds a framework's signs, and its entry `child` is part of the same save."""
    children, name = listing.children(folder), posixpath.basename(child)
    if _OWN_NAME.fullmatch(posixpath.basename(folder)) or _TAG.fullmatch(posixpath.basename(folder)):
        return True
    if _PART.fullmatch(name) or (_OPTIMIZER_PART.fullmatch(name) and save == child and child not in listing.stamps):
        return True
    if names.named_step(save) is not None and not _TAG.fullmatch(name):
        return False
    if names.names_a_purpose(save) and "training_metadata.json" not in children:
        return False
    if children & _SIGNS_OF_A_TREE or {"weights", "context"} <= children:
        return True
    has_signs = any(map(_SIGNS.fullmatch, children))
    if child not in listing.stamps:
        return has_signs and not _TAG.fullmatch(name)
    return has_signs or (is_pretrained(children) and (bool(_PRETRAINED.fullmatch(name)) or names.is_companion(name)))


def _named_as_one(listing: Listing, folder: str, child: str, save: str) -> bool:
    """Whether the name of `folder` says that it is one save, and `save` inside it is only a part."""
    name, inner = posixpath.basename(folder), names.named_step(save)
    if _TAG.fullmatch(posixpath.basename(save)):
        is_alone = sum(bool(_TAG.fullmatch(each)) for each in listing.children(posixpath.dirname(save))) == 1
        return is_alone and names.named_step(folder) is not None
    if names.names_a_purpose(save) and names.role(save) != names.role(folder):
        return False
    if names.named_step(folder) is not None:
        return inner in (None, *names.numbers(folder)) and not names.names_a_purpose(save)
    if save != child or inner is not None or names.names_a_purpose(save):
        return False
    if listing.format == "orbax" and re.fullmatch(r"([a-z]+_)?\d+", name):
        return True
    state = [each for each in listing.children(folder) if listing.holds_state(beside(child, each))]
    if any(names.step(each) is not None or names.names_a_purpose(each) for each in state):
        return False
    if name.isdigit() or names.names_a_purpose(folder):
        return bool(state)
    # Any other name: weights with their optimizer, in a folder that the run does not also log to.
    paired = len({names.is_companion(each) for each in state}) == 2 and not names.RANK.search(name)
    return paired and not names.is_container(folder) and not any(map(BULK.search, listing.children(folder)))


def _hosted(listing: Listing, folder: str, path: str) -> bool:
    """For a save into a folder that holds other things too, such as output_dir: whether a file is part of it."""
    top, _, rest = path.removeprefix(posixpath.join(folder, "")).partition("/")
    if not rest:
        is_log = BULK.search(top) or top.endswith((".out", ".jsonl")) or top == "log"
        return not is_log and (listing.probe(path).whole or bool(re.search("config|token|index|args", top)))
    if _PART.fullmatch(top) or _OPTIMIZER_PART.fullmatch(top):
        return True
    described = any(name.endswith("config.json") for name in listing.children(posixpath.join(folder, top)))
    return bool(listing.children(folder) & _SIGNS_OF_A_TREE) and (described or top in ("variables", "assets", "d"))
