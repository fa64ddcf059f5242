"""Saves that have no folder of their own: one file, a file for each rank, or weights with an optimizer beside them."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import Container, Hashable, Iterator, Sequence

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Found, Listing
from trainflow.agent.checkpoints.formats.prefixes import still_writable

_SELF_CONTAINED = (".ckpt", ".keras", ".h5", ".hdf5", ".nemo")
_KERAS_SHARD = re.compile(r"_\d{5}\.weights\.h5$")


def loose(listing: Listing) -> Iterator[Found]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    companions: dict[Hashable, list[str]] = defaultdict(list)
    state = list(filter(listing.holds_state, sorted(listing.unassigned)))
    models = ((_occasion(path), names.without_network(path)) for path in state)
    in_parts = {(occasion, name) for occasion, name in models if name is not None}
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
