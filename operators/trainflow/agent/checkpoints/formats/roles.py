"""Corrects the role and order that a save's name suggests, using the other saves and the frameworks' pointers."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import Iterator, Sequence

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Found, Listing


def with_roles(listing: Listing, saves: Sequence[Found]) -> Iterator[Found]:
    """Beside real checkpoints, a tiny file is a side file, and weights without an optimizer are an export."""

    def trains(found: Found) -> bool:
        inside = (names.without_prefix(path, posixpath.dirname(found.path)) for path in found.files)
        return any(map(names.is_optimizer, inside)) or any(listing.probe(path).has_optimizer for path in found.files)

    whole = [found for found in saves if found.role == "state" and not found.flaw]
    with_optimizer = {names.masked(found.path) for found in whole if trains(found)}
    largest = max((listing.size(found.files) for found in whole), default=0)
    named_sizes = [listing.size(found.files) for found in whole if names.suggests_training(found.path)]
    largest_named = max(named_sizes, default=0)
    for found in saves:
        is_named_so, size = names.suggests_training(found.path), listing.size(found.files)
        shows_its_kind = any(listing.probe(path).kind for path in found.files)
        is_foreign = found.flaw and not is_named_so and size > 1 and not shows_its_kind
        if is_foreign and found.role == "state" and found.format != "own":
            continue  # Such as test.pt, a text in Portuguese.
        is_tiny = not found.flaw and (100 * size < largest_named if is_named_so else 10 * size < largest)
        if found.role != "state" or found.format == "own" or names.masked(found.path) in with_optimizer:
            yield replace(found, role="other") if is_tiny and names.may_be_data(found.path) else found
        elif is_tiny and not names.may_be_small(found.path):
            yield replace(found, role="other")
        elif with_optimizer and not found.flaw and not names.is_for_resuming(found.path):
            yield replace(found, role="export")
        else:
            yield found


def without_ranks_as_series(listing: Listing, saves: Sequence[Found]) -> Iterator[Found]:
    """checkpoint_0.pt to checkpoint_3.pt in a job of four ranks may be one file for each rank, and not a series."""
    ranks = list(range(listing.world_size or 0))
    for found in saves:
        counts_steps = re.search(r"step|iter|ep|update", found.series or "")
        may_be_rank = len(ranks) > 1 and found.step in ranks and not counts_steps
        if may_be_rank and found.path in listing.stamps and found.format != "own":
            steps = sorted(other.step or 0 for other in saves if other.series == found.series)
            yield replace(found, series=None) if steps == ranks else found
        else:
            yield found


def following_pointers(listing: Listing, saves: Sequence[Found]) -> Iterator[Found]:
    """The save that a framework's pointer names is newer than the pointer, and than the lower steps beside it."""
    for found in saves:
        if not found.pointer or not _is_named_by(listing, found, *found.pointer):
            yield found
            continue
        pointer, step = found.pointer[0], found.step or 0
        lower = [other for other in saves if other.pointer and other.pointer[0] == pointer and (other.step or 0) < step]
        yield replace(found, order=max(listing.order([pointer]), *(each.order for each in (found, *lower))))


def _is_named_by(listing: Listing, found: Found, pointer: str, text: str) -> bool:
    # TensorFlow's may hold the whole path, and goes on to list older checkpoints.
    said, wanted = (str(each or "").partition("\n")[0].strip('" ') for each in (listing.probe(pointer).value, text))
    return bool(said) and re.split(r'[/"]', said)[-1] == re.split(r'[/"]', wanted)[-1]
