"""Recognises saves in a listing, and says of each what it is for and whether it is whole.

Pure: the agent lists and reads the files. Files that are part of no save are side files.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from trainflow.agent.probes import Probe
from trainflow.agent.written import Stamp
from trainflow.artifacts.formats import roles, wholeness
from trainflow.artifacts.formats.frameworks import in_folders
from trainflow.artifacts.formats.listing import Found, Listing, Order
from trainflow.artifacts.formats.loose import loose
from trainflow.artifacts.formats.names import Role
from trainflow.artifacts.formats.own import own_layout
from trainflow.artifacts.formats.prefixes import mindspore, tensorflow
from trainflow.spec.results import Checkpoints

__all__ = ["Found", "Order", "Role", "recognise"]


def recognise(
    stamps: Mapping[str, Stamp], probed: Mapping[str, Probe], settings: Checkpoints, world_size: int | None
) -> list[Found]:
    listing = Listing(stamps, probed, world_size, settings.format)
    saves = []
    for found in _candidates(listing, settings):
        judged = wholeness.checked(listing, found)
        listing.unclaimed -= set(judged.files)
        asked_for = (
            found.format == "own" if settings.pattern else settings.format in ("auto", found.format, *found.formats)
        )
        saves.append(replace(judged, order=listing.order(found.files), wanted=asked_for))
    saves += wholeness.only_begun(listing, saves)
    for correct in (wholeness.compared, roles.following_pointers, roles.with_roles, roles.without_ranks_as_series):
        saves = list(correct(listing, saves))
    return saves


def _candidates(listing: Listing, settings: Checkpoints) -> Iterator[Found]:
    """Each finder sees only the files that no earlier one has claimed."""
    if settings.pattern:
        yield from list(own_layout(listing, settings.pattern, settings.complete_when))
    for finder in (in_folders, tensorflow, mindspore, loose):
        yield from list(finder(listing))
