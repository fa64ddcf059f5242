"""Saves that have no folder of their own: one file, a file for each rank, or weights with an optimizer beside them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from trainflow.artifacts.formats import names
from trainflow.artifacts.formats.listing import Found, Listing
from trainflow.artifacts.formats.prefixes import still_writable

_SELF_CONTAINED = (".ckpt", ".keras", ".h5", ".hdf5", ".nemo")
_KERAS_SHARD = re.compile(r"_\d{5}\.weights\.h5$")


def loose(listing: Listing) -> Iterator[Found]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    companions: dict[Hashable, list[str]] = defaultdict(list)
    for path in sorted(listing.unclaimed):
        if not listing.holds_state(path):
            continue
        if (index := _KERAS_SHARD.sub(".weights.json", path)) != path and index in listing.stamps:
            groups.setdefault(index, [index]).append(path)
        elif names.is_companion(path) and not path.endswith(_SELF_CONTAINED):
            companions[_occasion(path)].append(path)
        else:
            groups[_group(path)].append(path)
    for own in groups.values():
        main = min(own, key=lambda path: names.role(path) == "export")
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
            series=names.series(main),
        )


def _occasion(path: str) -> Hashable:
    """Equal for a file of weights and the optimizer that was saved with it."""
    role = names.role(path)
    return names.RANK.sub("", posixpath.dirname(path)), names.step(path), role if role in ("best", "final") else ""


def _group(path: str) -> Hashable:
    """Files with the same numbers, such as G_100.pth and D_100.pth, were saved together."""
    if names.step(path) is None or names.role(path) == "other" or path.endswith(_SELF_CONTAINED):
        return _occasion(path), names.stem(path), posixpath.splitext(path)[1]
    return _occasion(path), names.numbers(path), names.named_step(path) is None


def kind_of(files: Sequence[str]) -> str:
    if any(path.endswith(".safetensors") for path in files):
        return "safetensors"
    return "keras" if any(path.endswith((".keras", ".h5", ".hdf5")) for path in files) else "torch"
