"""Saves whose files share the start of their names: TensorFlow's, and MindSpore's with one for each rank."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import Iterable, Iterator

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Found, Listing, beside, lacking, shorter_than

_TENSORFLOW = r"^(.*)\.(index|meta|data-\d{5}-of-(\d{5}))$"
_MINDSPORE = r"-(\d+)_(\d+)(_breakpoint)?\.(ckpt|safetensors)$"


def tensorflow(listing: Listing) -> Iterator[Found]:
    groups: dict[str, list[str]] = defaultdict(list)
    for match in listing.matching(_TENSORFLOW):
        groups[match[1]].append(match.string)
    for prefix, files in groups.items():
        if "_temp/" in prefix or not (_shards(files) or listing.probe(f"{prefix}.index").value is not None):
            continue
        stem, dash, number = prefix.rpartition("-")
        is_numbered = bool(dash) and number.isdigit()
        yield Found(
            "tensorflow",
            prefix,
            tuple(files),
            int(number) if is_numbered else names.step(prefix),
            flaw=tensorflow_flaw(listing, prefix, files),
            pointer=(beside(prefix, "checkpoint"), f'model_checkpoint_path: "{posixpath.basename(prefix)}"\n'),
            role=names.role(prefix),
            series=stem if is_numbered else names.series(prefix),
        )


def _shards(files: Iterable[str]) -> int:
    return max((int(match[3] or 0) for path in files if (match := re.search(_TENSORFLOW, path))), default=0)


def tensorflow_flaw(listing: Listing, prefix: str, files: list[str]) -> str | None:
    index, shards = f"{prefix}.index", _shards(files) or 1
    ends = listing.probe(index).value
    if ends is None:
        return lacking(files, [index]) or f"{index} is cut short"
    sizes = {f"{prefix}.data-{n:05}-of-{shards:05}": ends.get(str(n), 0) for n in range(shards)}
    return lacking(files, sizes) or shorter_than(listing, sizes)


def is_mindspore(listing: Listing, path: str) -> bool:
    return bool(re.search(_MINDSPORE, path)) and listing.probe(path).kind in ("", "mindspore", "safetensors")


def mindspore(listing: Listing) -> Iterator[Found]:
    groups: dict[tuple[int, int], list[str]] = defaultdict(list)
    for match in listing.matching(_MINDSPORE):
        if is_mindspore(listing, match.string):
            groups[int(match[1]), int(match[2])].append(match.string)
    writers = {posixpath.dirname(path) for files in groups.values() for path in files}
    for (epoch, step), files in groups.items():
        absent = sorted(writers - set(map(posixpath.dirname, files)))
        flaw = f"{absent[0] or '.'} has no file for this step" if absent else still_writable(listing, files)
        yield Found("mindspore", files[0], tuple(files), step, epoch, flaw, series=re.sub(_MINDSPORE, "", files[0]))


def still_writable(listing: Listing, files: Iterable[str]) -> str | None:
    """Older MindSpore writes in place, a whole tensor at a time, and ends by making the file read-only."""
    writable = (path for path in files if path.endswith(".ckpt") and listing.stamps[path].mode & 0o200)
    return next((f"{path} was not finished" for path in writable), None)
