"""Saves that have no folder of their own.

They are files whose names start alike, as TensorFlow's and MindSpore's do, or else one file, a file for each rank, or
weights with an optimizer beside them.
"""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import Container, Hashable, Iterable, Iterator, Sequence

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Found, Listing, beside, lacking, shorter_than

_TENSORFLOW = r"^(.*)\.(index|meta|data-\d{5}-of-(\d{5}))$"
_MINDSPORE = r"-(\d+)_(\d+)(_breakpoint)?\.(ckpt|safetensors)$"
_SELF_CONTAINED = (".ckpt", ".keras", ".h5", ".hdf5", ".nemo")
_KERAS_SHARD = re.compile(r"_\d{5}\.weights\.h5$")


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


def loose(listing: Listing) -> Iterator[Found]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    companions: dict[Hashable, list[str]] = defaultdict(list)
    state = list(filter(listing.holds_state, sorted(listing.unassigned)))
    in_parts = {(_occasion(path), rest) for path in state if (rest := names.without_network(path)) is not None}
    for path in state:
        index = _KERAS_SHARD.sub(".weights.json", path)
        if index != path and index in listing.stamps:
            groups.setdefault(index, [index]).append(path)
        elif names.is_companion(path) and not path.endswith(_SELF_CONTAINED):
            companions[_occasion(path)].append(path)
        else:
            groups[_group(path, in_parts)].append(path)
    with_weights = {_occasion(own[0]) for own in groups.values() if names.role(own[0]) != "other"}
    for occasion in companions.keys() - with_weights:
        if own := [path for path in companions[occasion] if not names.is_never_weights(path)]:
            groups[occasion], companions[occasion] = own, [path for path in companions[occasion] if path not in own]
    for own in groups.values():
        main = min(own, key=_unlikely_to_be_loaded)
        role = names.role(main)
        files = own if role == "other" else own + companions.get(_occasion(main), [])
        from_mindspore = listing.probe(main).kind == "mindspore"
        yield Found(
            "mindspore" if from_mindspore else kind_of(files),
            main,
            tuple(files),
            names.step(main),
            flaw=still_writable(listing, files) if from_mindspore else None,
            formats=frozenset(kind_of([path]) for path in files),
            role="other" if posixpath.basename(main).startswith((".", "tmp")) else role,
            series=None if _is_weights_only_lightning(listing, main) else names.series(main),
        )


def _is_weights_only_lightning(listing: Listing, path: str) -> bool:
    """With save_weights_only, the few files that Lightning leaves are its best, and nothing says how they rank."""
    probe = listing.probe(path)
    return path.endswith(".ckpt") and probe.kind == "torch" and not probe.has_optimizer


def _unlikely_to_be_loaded(path: str) -> tuple[bool, bool, bool]:
    is_part = names.step(path) is None and names.without_network(path) is not None
    is_discriminator = is_part and bool(re.search(r"disc|critic|(?<![a-z])(net)?d(?![a-z])", names.stem(path)))
    return names.role(path) == "export", is_part, is_discriminator


def _occasion(path: str) -> Hashable:
    """Equal for a file of weights and the optimizer that was saved with it."""
    role = names.role(path)
    return names.RANK.sub("", posixpath.dirname(path)), names.step(path), role if role in ("best", "final") else ""


def _group(path: str, in_parts: Container[Hashable]) -> Hashable:
    """Files with the same numbers were saved together, and so were the parts of one model."""
    occasion = _occasion(path)
    if names.role(path) != "other" and not path.endswith(_SELF_CONTAINED):
        if names.step(path) is not None:
            return occasion, names.numbers(path), names.named_step(path) is None
        rest = names.without_network(path)
        model = occasion, names.plain_stem(names.stem(path)) if rest is None else rest
        if model in in_parts:
            return model
    return occasion, names.stem(path), posixpath.splitext(path)[1]


def kind_of(files: Sequence[str]) -> str:
    if any(path.endswith(".safetensors") for path in files):
        return "safetensors"
    return "keras" if any(path.endswith((".keras", ".h5", ".hdf5")) for path in files) else "torch"
