"""Recognises checkpoints in a listing, and says of each whether it is complete. Pure: the agent reads the files."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trainflow.artifacts.formats.frameworks import FORMATS
from trainflow.artifacts.formats.listing import Found, Listing, Stamp, probe_for
from trainflow.artifacts.formats.own import own_layout
from trainflow.artifacts.formats.weights import SUFFIXES, weights
from trainflow.spec.results import Checkpoints

__all__ = ["Found", "Stamp", "probe_for", "recognise"]


def recognise(
    stamps: Mapping[str, Stamp], probed: Mapping[str, Any], settings: Checkpoints, world_size: int | None
) -> Iterator[Found]:
    listing = Listing(stamps, probed, world_size, explicit=settings.format != "auto")
    for found in _candidates(listing, settings):
        listing.unclaimed -= set(found.files)
        yield replace(found, flaw=found.flaw or _cut_short(found, probed))


def _candidates(listing: Listing, settings: Checkpoints) -> Iterator[Found]:
    """Each format sees only the files that no earlier one has claimed."""
    if settings.pattern:
        yield from own_layout(listing, settings)
        return
    for name, finder in FORMATS.items():
        if settings.format in ("auto", name):
            yield from list(finder(listing))
    if settings.format == "auto":
        yield from weights(listing)
    elif settings.format in SUFFIXES:
        yield from weights(listing, SUFFIXES[settings.format])


def _cut_short(found: Found, probed: Mapping[str, Any]) -> str | None:
    # Other programs have files called *.index too.
    beside_the_point = ("text",) if found.format == "tensorflow" else ("text", "table")
    for path in found.files:
        if probe_for(path) not in beside_the_point and probed.get(path, True) in (False, []):
            return f"{path} is cut short, or is not what its name says"
    return None
