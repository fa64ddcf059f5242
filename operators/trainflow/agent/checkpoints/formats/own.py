"""A layout that the user describes with `pattern` and `complete_when`."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import Iterable, Iterator, Sequence

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Found, Listing, lacking, lacking_rank

_PIECES = {"{step}": r"(?P<step>\d+)", "{rank}": r"(?P<rank>\d+)", "*": "[^/]*?"}


def own_layout(listing: Listing, pattern: str, complete_when: Sequence[str]) -> Iterator[Found]:
    pattern = pattern.strip("/")
    regex = "".join(_PIECES.get(part) or re.escape(part) for part in re.split(r"(\{step\}|\{rank\}|\*)", pattern))
    groups: dict[int | str, list[re.Match[str]]] = defaultdict(list)
    for match in listing.matching(f"^({regex})(/|$)"):
        groups[int(match["step"]) if "{step}" in pattern else "" if "{rank}" in pattern else match[1]].append(match)
    for key, matches in groups.items():
        markers = _markers(matches, complete_when, listing.world_size)
        for marker in markers:  # It may be empty, whatever its suffix.
            listing.probed.pop(marker, None)
        ranks = [int(match["rank"]) for match in matches if "{rank}" in pattern]
        files = {match.string for match in matches} | (markers & listing.stamps.keys())
        # Of per-rank files, a program is given the step's folder if there is one, and else the first rank's file.
        in_step_folder = re.search(r"\{step\}.*/.*\{rank\}", pattern)
        folders = [posixpath.dirname(match[1]) for match in matches]
        path = posixpath.commonpath(folders) if in_step_folder else matches[0][1]
        is_folder = all(name.startswith(f"{path}/") for name in files)
        yield Found(
            "own",
            path,
            tuple(sorted(files | set(listing.under(path) if is_folder else ()))),
            key if isinstance(key, int) else None,
            flaw=lacking(listing.stamps, markers) or lacking_rank(ranks, listing.world_size),
            is_folder=is_folder,
            committed=bool(complete_when),
            role="state" if isinstance(key, int) else names.role(path),
            series=pattern if isinstance(key, int) else names.series(path),
        )


def _markers(matches: list[re.Match[str]], wanted: Iterable[str], world_size: int | None) -> set[str]:
    """Inside each matched folder, or beside each matched file."""
    markers = set()
    for match in {match[1]: match for match in matches}.values():
        folder, numbers = match[1] if match[1] != match.string else posixpath.dirname(match[1]), match.groupdict()
        step = numbers.get("step", "")
        for rank in [numbers["rank"]] if "rank" in numbers else map(str, range(world_size or 1)):
            markers |= {posixpath.join(folder, name.replace("{step}", step).replace("{rank}", rank)) for name in wanted}
    return markers
