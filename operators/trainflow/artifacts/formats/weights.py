"""PyTorch and safetensors files in no framework's layout: alone, several to a step, or in a folder to a step."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from trainflow.artifacts.formats.listing import (
    NAMED_STEP,
    SHARD,
    Found,
    Listing,
    in_folder,
    lacking,
    lacking_part,
    lacking_rank,
    step_in,
)

SUFFIXES = {"torch": r"\.(pt|pth|pth\.tar|ckpt)$", "safetensors": r"\.safetensors$"}
_ANY = "|".join(SUFFIXES.values())
_RANK = re.compile(r"(?<!lora)(?<!lora[-_])rank[-_=]?(\d+)")
_NOT_THE_MODEL = re.compile(r"(^|[-_./])(optim|sched|rng|scaler)[^/]*$")


def weights(listing: Listing, suffix: str = _ANY) -> list[Found]:
    groups: dict[tuple[str, int | str], list[str]] = defaultdict(list)
    folders: dict[str, int | None] = {}
    for match in listing.matching(suffix):
        folder, name = posixpath.split(match.string)
        if name.startswith((".", "tmp")) or ".tmp" in name:
            continue
        stem = _RANK.sub("", SHARD.sub("", re.sub(suffix, "", name))).strip("-_.")
        step = step_in(stem, *NAMED_STEP, r"(?:[-_]|^model)(\d+)$")
        folder_step = step_in(posixpath.basename(folder), *NAMED_STEP)
        pretrained = name.endswith(".safetensors") and posixpath.join(folder, "config.json") in listing.stamps
        if folder_step is not None or (step is None and pretrained):
            folders[folder] = folder_step
        else:
            groups[_RANK.sub("", folder), stem if step is None else step].append(match.string)
    found = [*_loose(listing, groups), *(_whole_folder(listing, *item) for item in folders.items())]
    return _doubting_newest(found)


def _loose(listing: Listing, groups: Mapping[tuple[str, int | str], list[str]]) -> Iterator[Found]:
    # With no step to tie them, an optimizer.pt belongs to the model.pt beside it and is no checkpoint by itself.
    extras = {key for key, files in groups.items() if isinstance(key[1], str) and _NOT_THE_MODEL.search(files[0])}
    for (folder, key), own in groups.items():
        if (folder, key) not in extras:
            step = key if isinstance(key, int) else None
            files = own + [
                path for extra in sorted(extras) if step is None and extra[0] == folder for path in groups[extra]
            ]
            main = min(files, key=lambda path: bool(_NOT_THE_MODEL.search(path)))
            yield Found(_kind(files), main, tuple(files), step, flaw=_flaw(listing, files))


def _whole_folder(listing: Listing, folder: str, step: int | None) -> Found:
    prefix = posixpath.join(folder, "")
    inside = [path.removeprefix(prefix) for path in sorted(listing.unclaimed) if path.startswith(prefix)]
    names = inside if step is not None else [name for name in inside if "/" not in name]
    return in_folder(_kind(names), folder, names, step, _flaw(listing, names))


def _kind(files: list[str]) -> str:
    return "safetensors" if any(path.endswith(".safetensors") for path in files) else "torch"


def _flaw(listing: Listing, files: list[str]) -> str | None:
    ranks = [int(rank[1]) for path in files if (rank := _RANK.search(posixpath.basename(path)))]
    # A number beyond the job's ranks is some other rank, such as a matrix's.
    sharded = not listing.world_size or all(rank < listing.world_size for rank in ranks)
    return (lacking_rank(ranks, listing.world_size) if sharded else None) or lacking_part(files)


def _doubting_newest(found: list[Found]) -> list[Found]:
    """Nothing marks the end of a step's files. The best evidence of what belongs is what all earlier steps have."""

    def parts(checkpoint: Found) -> set[str]:
        names = map(posixpath.basename, checkpoint.files)
        return {re.sub(r"\d+", "N", name) for name in names if re.search(_ANY, name) and "best" not in name}

    stepped = sorted(
        (each for each in found if each.step is not None and not each.flaw), key=lambda each: each.step or 0
    )
    if len(stepped) < 2:
        return found
    *earlier, newest = stepped
    usual = set.intersection(*map(parts, earlier))
    doubt = lacking(parts(newest), usual) if usual & parts(newest) else None
    return [replace(each, doubt=doubt) if each is newest else each for each in found]
