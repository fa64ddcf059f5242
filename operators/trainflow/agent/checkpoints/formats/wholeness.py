"""The checks that hold for every save: its files' ends, its shards, and how it compares with earlier saves."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Iterator, Sequence

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.listing import Found, Listing, lacking_rank
from trainflow.agent.checkpoints.reading.written import BULK

_NEEDED_JSON = re.compile(r"config|state|token|index|meta|args|model|weights|step|checkpoint|ckpt")
"""Other JSON files in a save are reports, which a program may leave empty or unclosed."""
_COMPARED_WITH = 5
_MUCH_SMALLER = 0.9
_STEADY_FROM = 4096
"""Below this many bytes, files of text have the same size by chance."""


def checked(listing: Listing, found: Found) -> Found:
    """Judge a save by itself."""
    marker = f"{names.without_suffix(names.without_suffix(found.path, '.ckpt'), '-EMA')}-unfinished"
    if marker in listing.stamps:
        return replace(found, flaw="NeMo has marked it unfinished", files=(*found.files, marker))
    cut = [path for path in found.files if not listing.probe(path).whole]
    needed = [path for path in cut if listing.probe(path).kind != "json" or _NEEDED_JSON.search(names.stem(path))]
    flaw = found.flaw or next((f"{path} is cut short, or is not what its name says" for path in needed), None)
    if not flaw and names.TEMPORARY.search(posixpath.basename(found.path)):
        flaw = "it still has its temporary name"
    found = replace(found, flaw=flaw, doubt=found.doubt or next((f"{path} is cut short" for path in cut), None))
    return found if flaw or found.format == "own" else _with_shards_counted(listing, found)


def _half_overwritten(listing: Listing, found: Found) -> str | None:
    """A save over an earlier one that stopped between two files. Each is whole, but they do not belong together."""
    if temporary := next((path for path in found.files if re.search(r"(^|/)\.tmp\w{6}$", path)), None):
        return f"safetensors was still writing {temporary}"
    state = [path for path in found.files if listing.holds_state(path)]
    if len(state) < 2 or not any(names.SHARD.search(path) or names.is_companion(path) for path in state):
        return None
    oldest, *_, newest = sorted(state, key=lambda path: listing.order([path]))
    old, new = listing.stamps[oldest], listing.stamps[newest]
    is_of_the_last_save = new.replaced and abs(old.seconds - new.replaced) < (new.seconds - new.replaced) / 4
    is_older = 0 < old.attempt < new.attempt or is_of_the_last_save
    return f"{oldest} is from an earlier save than {newest}" if is_older else None


def _with_shards_counted(listing: Listing, found: Found) -> Found:
    families: dict[str, list[str]] = defaultdict(list)
    for path in filter(listing.holds_state, found.files):
        families[names.RANK.sub("", names.SHARD.sub("", path))].append(path)
    for name, family in families.items():
        stated = re.search(rf"{names.SHARD.pattern}|world_size_(\d+)_rank_", posixpath.basename(family[0]))
        expected = int(stated[2] or stated[3]) if stated else 0
        if len(family) < expected:
            return replace(found, flaw=f"it has {len(family)} of the {expected} parts of {name}")
    matches = (names.RANK.search(posixpath.basename(path)) for family in families.values() for path in family)
    ranks = {int(match[1]) for match in matches if match and "world_size_" not in match.string}
    # A number beyond the job's ranks is some other rank, such as a matrix's.
    if listing.world_size and max(ranks, default=0) >= listing.world_size:
        return found
    absent = lacking_rank(ranks, listing.world_size)
    # Some programs save on the first rank alone, and still name it. Comparing with earlier saves settles that.
    return replace(found, doubt=found.doubt or absent) if ranks == {0} else replace(found, flaw=absent)


def compared(listing: Listing, saves: Sequence[Found]) -> Iterator[Found]:
    """Judge the last of each kind of save by those before it. Only the last can have been cut off."""
    kinds: dict[tuple[str, str], list[Found]] = defaultdict(list)
    kind_of: dict[str, tuple[str, str]] = {}
    for found in sorted(saves, key=lambda found: (found.order, found.step or 0)):
        # If an earlier save was D_200.pth with G_200.pth, a lone G_300.pth must be compared with that save.
        kind = kind_of.get(names.masked(found.path)) or _kind(found)
        kinds[kind].append(found)
        if found.step is not None and not found.is_folder:
            kind_of.update(dict.fromkeys(map(names.masked, found.files), kind))
    for *earlier, last in kinds.values():
        yield from (replace(found, doubt=None) for found in earlier)
        whole = [found for found in earlier if not found.flaw][-_COMPARED_WITH:]
        judged = _beside(listing, last, whole) if whole and not (last.flaw or last.committed) else last
        yield replace(judged, doubt=judged.doubt or _half_overwritten(listing, judged))


def _kind(found: Found) -> tuple[str, str]:
    """Equal for saves that should have the same files."""
    if found.step is not None or found.role != "state":
        return "name", names.masked(found.path)
    # Folders with unrelated names are alike if their main file has the same name, even if the rest is missing.
    folder = found.path if found.is_folder else posixpath.dirname(found.path)
    inside = map(posixpath.basename, found.files)
    first = min(inside, key=lambda name: (names.is_companion(name), "." not in name, name))
    return ("folder", f"{posixpath.dirname(folder)}/*/{first}") if folder else ("name", names.masked(found.path))


def _parts(listing: Listing, found: Found) -> dict[str, list[str]]:
    """A save's files, by their names without numbers."""
    parts = defaultdict(list)
    for path in found.files:
        inside = names.without_prefix(path, f"{found.path}/") if found.is_folder else posixpath.basename(path)
        own_name = names.without_prefix(inside.lower(), posixpath.basename(found.path).lower())
        if not BULK.search(path) and "best" not in own_name:
            parts[names.masked(inside)].append(path)
    return parts


def _beside(listing: Listing, last: Found, earlier: list[Found]) -> Found:
    own, before = _parts(listing, last), [_parts(listing, found) for found in earlier]
    usual = Counter({name: min(len(parts.get(name, ())) for parts in before) for name in before[-1]})
    doubts = []
    for name, count in (+usual).items():
        example, sizes = before[-1][name][0], {listing.size(parts[name]) for parts in before}
        if name not in own:
            doubts.append(f"it has nothing like {example}")
            continue
        path, size = own[name][0], listing.size(own[name])
        if len(own[name]) < count and listing.holds_state(example) and not names.SHARD.search(example):
            return replace(last, flaw=f"it has {len(own[name])} files like {example}, and earlier saves have {count}")
        if not listing.probe(path).whole and listing.probe(example).whole:
            doubts.append(f"{path} is cut short")
        if listing.probe(path).kind or size >= min(sizes):
            continue
        is_steady = len(before) > 1 and len(sizes) == 1 and min(sizes) >= _STEADY_FROM
        is_much_smaller = size < _MUCH_SMALLER * min(sizes)
        if (size == 0 and not path.endswith((".txt", ".out", ".err"))) or (is_steady and is_much_smaller):
            return replace(last, flaw=f"{path} has {size:,} bytes, and that of earlier saves at least {min(sizes):,}")
        if is_steady or (is_much_smaller and (min(sizes) >= _STEADY_FROM or len(own) == 1)):
            doubts.append(f"{path} is smaller than that of every earlier save")
    # The comparison replaces any doubt that came from looking at the save alone.
    return replace(last, doubt=doubts[0] if doubts else None)


def only_begun(listing: Listing, saves: Sequence[Found]) -> Iterator[Found]:
    """Folders of a series that hold no weights yet. If several hold none, that is taken as intended."""
    newest = {found.series: found for found in sorted(saves, key=lambda found: found.order) if found.is_folder}
    for series, found in newest.items():
        alike = [folder for folder in listing.alike(found.path) if series and names.series(folder) == series]
        contents = {folder: listing.under(folder) for folder in alike}
        bare = [
            (folder, files)
            for folder, files in contents.items()
            if listing.unassigned.issuperset(files) and not all(map(BULK.search, files))
        ]
        if len(bare) == 1 and listing.order(bare[0][1]) >= found.order:
            (folder, files), absent = bare[0], "its weights are missing"
            order = listing.order(files)
            begun = Found(found.format, folder, tuple(files), names.step(folder), is_folder=True, order=order)
            # A loop of the user's own may evaluate at a step and not save.
            is_plain = found.format in ("torch", "safetensors", "keras")
            yield replace(begun, doubt=absent, role="other", wanted=False) if is_plain else replace(begun, flaw=absent)
