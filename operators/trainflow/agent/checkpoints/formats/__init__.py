"""Recognises saves in a listing, and says of each what it is for and whether it is whole.

Nothing here opens a file. Files that are part of no save are side files.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from trainflow.agent.checkpoints.formats import roles, wholeness
from trainflow.agent.checkpoints.formats.frameworks import in_folders
from trainflow.agent.checkpoints.formats.listing import Found, Listing, Order
from trainflow.agent.checkpoints.formats.loose import loose
from trainflow.agent.checkpoints.formats.names import Role
from trainflow.agent.checkpoints.formats.own import own_layout
from trainflow.agent.checkpoints.formats.prefixes import mindspore, tensorflow
from trainflow.agent.protocol.replies import Probe, Stamp

__all__ = ["Finder", "Found", "Listing", "Order", "Role", "Wanted", "recognise"]

Finder = Callable[[Listing], Iterable[Found]]
"""Finds the saves of one format among the listing's `unassigned` files."""


class Wanted(NamedTuple):
    """What the model's `checkpoints` key says of its saves."""

    format: str = "auto"
    pattern: str | None = None
    complete_when: Sequence[str] = ()


def recognise(
    stamps: Mapping[str, Stamp],
    probed: Mapping[str, Probe],
    settings: Wanted,
    world_size: int | None,
    plugins: Sequence[Finder] = (),
) -> list[Found]:
    listing = Listing(stamps, probed, world_size, settings.format)
    saves = []
    for found in _candidates(listing, settings, plugins):
        judged = wholeness.checked(listing, found)
        listing.unassigned -= set(judged.files)
        asked_for = settings.format in ("auto", found.format, *found.formats)
        wanted = found.format == "own" if settings.pattern else asked_for
        saves.append(replace(judged, order=listing.order(found.files), wanted=wanted))
    saves += wholeness.only_begun(listing, saves)
    for correct in (wholeness.compared, roles.following_pointers, roles.with_roles, roles.without_ranks_as_series):
        saves = list(correct(listing, saves))
    return saves


def _candidates(listing: Listing, settings: Wanted, plugins: Sequence[Finder]) -> Iterator[Found]:
    """Each finder sees only the files that no earlier one has taken."""
    if settings.pattern:
        yield from list(own_layout(listing, settings.pattern, settings.complete_when))
    for finder in (*plugins, in_folders, tensorflow, mindspore, loose):
        yield from list(finder(listing))
