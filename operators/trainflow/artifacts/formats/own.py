"""A layout that the user describes with `pattern` and `complete_when`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from trainflow.artifacts.formats.listing import (
    Found,
    Listing,
    lacking,
    lacking_rank,
)
from trainflow.spec.results import Checkpoints

_PIECES = {"{step}": r"(?P<step>\d+)", "{rank}": r"(?P<rank>\d+)", "*": "[^/]*?"}


def own_layout(listing: Listing, settings: Checkpoints) -> list[Found]:
    pattern = (settings.pattern or "").strip("/")
    regex = "".join(_PIECES.get(part) or re.escape(part) for part in re.split(r"(\{step\}|\{rank\}|\*)", pattern))
    groups: dict[int | str, list[re.Match[str]]] = defaultdict(list)
    for match in listing.matching(f"^({regex})(/|$)"):
        groups[int(match["step"]) if "{step}" in pattern else "" if "{rank}" in pattern else match[1]].append(match)
    found = []
    for key, matches in groups.items():
        markers = _markers(matches, settings.complete_when, listing.world_size)
        ranks = [int(match["rank"]) for match in matches if "{rank}" in pattern]
        files = {match.string for match in matches} | (markers & set(listing.stamps))
        # Of per-rank files, a program is given the step's folder if there is one, and else the first rank's file.
        in_step_folder = re.search(r"\{step\}.*/.*\{rank\}", pattern)
        path = (
            posixpath.commonpath([posixpath.dirname(match[1]) for match in matches])
            if in_step_folder
            else matches[0][1]
        )
        flaw = lacking(listing.stamps, markers) or lacking_rank(ranks, listing.world_size)
        found.append(Found("own", path, tuple(sorted(files)), key if isinstance(key, int) else None, flaw=flaw))
    return found if settings.complete_when else _doubting_newest(listing, found)


def _markers(matches: list[re.Match[str]], names: Iterable[str], world_size: int | None) -> set[str]:
    """Inside each matched folder, or beside each matched file."""
    markers = set()
    for match in {match[1]: match for match in matches}.values():
        folder, numbers = match[1] if match[1] != match.string else posixpath.dirname(match[1]), match.groupdict()
        for rank in [numbers["rank"]] if "rank" in numbers else map(str, range(world_size or 1)):
            for name in names:
                markers.add(
                    posixpath.join(folder, name.replace("{step}", numbers.get("step", "")).replace("{rank}", rank))
                )
    return markers


def _doubting_newest(listing: Listing, found: list[Found]) -> list[Found]:
    """With no marker, the only sign of a torn checkpoint is that it is smaller than those before it."""
    stepped = sorted(
        (each for each in found if each.step is not None and not each.flaw), key=lambda each: each.step or 0
    )
    sizes = [sum(listing.stamps[path].size for path in each.files) for each in stepped]
    if len(sizes) < 2 or sizes[-1] >= 0.9 * min(sizes[:-1]):
        return found
    return [
        replace(each, doubt="it is smaller than every earlier one") if each is stepped[-1] else each for each in found
    ]
