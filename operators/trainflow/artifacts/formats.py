"""Recognises checkpoints in a listing, and says of each whether it is complete. Pure: the agent reads the files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trainflow.spec.results import Checkpoints

_PROBES = (
    (r"\.(pt|pth|pth\.tar)$", "zip"),
    (r"\.ckpt$", "ckpt"),
    (r"\.safetensors$", "safetensors"),
    (r"\.distcp$", "zips"),
    (r"(^|/)\.metadata$", "shard_names"),
    (r"(^|/)trainer_state\.json$", "json"),
    (r"\.index$", "table"),
    (r"(^|/)(latest|latest_checkpointed_iteration\.txt|_CHECKPOINT_METADATA)$", "text"),
)
_WEIGHTS = {"torch": r"\.(pt|pth|pth\.tar|ckpt)$", "safetensors": r"\.safetensors$"}
_RANK = re.compile(r"rank[-_=]?(\d+)")
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_NAMED_STEP = (
    r"(?<![a-z])(?:step|iter|iteration|update|batch)s?[-_=]?(\d+)",
    r"(?<![a-z])(?:epoch|checkpoint|ckpt|snapshot)[-_=]?(\d+)",
    r"^(\d+)$",
)


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int
    mode: int


@dataclass(frozen=True)
class Found:
    format: str
    path: str
    """What a program is given: a folder, a file, or TensorFlow's prefix. Relative to the search folder, as `files`."""
    files: tuple[str, ...]
    step: int | None = None
    epoch: int | None = None
    """Set where steps start again in each epoch."""
    flaw: str | None = None
    pointer: tuple[str, str] | None = None
    """The file through which the framework finds its newest checkpoint, and what it must say to name this one."""


@dataclass
class Listing:
    stamps: Mapping[str, Stamp]
    probed: Mapping[str, Any]
    world_size: int | None
    explicit: bool = False
    unclaimed: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.unclaimed = set(self.stamps)

    def folders(self, pattern: str) -> Iterator[tuple[str, re.Match[str], list[str]]]:
        """The outermost folders whose name matches, each with its match and the names of the files under it."""
        found: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.unclaimed):
            parts = path.split("/")
            if depth := next((n for n, part in enumerate(parts[:-1], 1) if re.fullmatch(pattern, part)), None):
                found["/".join(parts[:depth])].append("/".join(parts[depth:]))
        for folder, names in found.items():
            if match := re.fullmatch(pattern, posixpath.basename(folder)):
                yield folder, match, names

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for path in sorted(self.unclaimed) if (match := re.search(pattern, path))]

    def beside(self, folder: str, name: str) -> str:
        return posixpath.join(posixpath.dirname(folder), name)

    def number_in(self, path: str) -> int:
        return int(match[0]) if (match := re.search(r"\d+", str(self.probed.get(path) or ""))) else -1


def probe_for(path: str) -> str | None:
    return next((kind for pattern, kind in _PROBES if re.search(pattern, path)), None)


def recognise(
    stamps: Mapping[str, Stamp], probed: Mapping[str, Any], settings: Checkpoints, world_size: int | None
) -> list[Found]:
    listing = Listing(stamps, probed, world_size, explicit=settings.format != "auto")
    finders = [finder for name, finder in _FORMATS.items() if settings.format in ("auto", name)]
    if settings.pattern:
        finders = [lambda listing: _own_layout(listing, settings)]
    elif settings.format in _WEIGHTS:
        finders = [lambda listing: _weights(listing, _WEIGHTS[settings.format])]
    found = []
    for finder in finders:
        for checkpoint in list(finder(listing)):
            listing.unclaimed -= set(checkpoint.files)
            torn = next(
                (
                    path
                    for path in checkpoint.files
                    if probe_for(path) != "text" and probed.get(path, True) in (False, [])
                ),
                None,
            )
            found.append(
                replace(
                    checkpoint, flaw=checkpoint.flaw or (torn and f"{torn} is cut short, or is not what its name says")
                )
            )
    return found


def _folder(format: str, folder: str, names: Iterable[str], step: int | None, flaw: str | None, **more: Any) -> Found:
    return Found(format, folder, tuple(posixpath.join(folder, name) for name in names), step, flaw=flaw, **more)


def _lacking(names: Iterable[str], needed: Iterable[str]) -> str | None:
    absent = sorted(set(needed) - set(names))
    return f"{absent[0]} is missing" if absent else None


def _short(listing: Listing, sizes: Mapping[str, int]) -> str | None:
    return next((f"{path} is cut short" for path, size in sizes.items() if listing.stamps[path].size < size), None)


def _lacking_rank(ranks: Iterable[int], world_size: int | None) -> str | None:
    seen = set(ranks)
    absent = sorted(set(range(world_size or max(seen, default=-1) + 1)) - seen)
    return f"the shard of rank {absent[0]} is missing" if seen and absent else None


def _step(name: str, *patterns: str) -> int | None:
    return next((int(match[1]) for pattern in patterns if (match := re.search(pattern, name.lower()))), None)


def _orbax(listing: Listing) -> Iterator[Found]:
    for folder, match, names in listing.folders(r"(?:[a-z]+_)?(\d+)(\.orbax-checkpoint-tmp.*)?"):
        temporary = match[2] or any(".orbax-checkpoint-tmp" in name for name in names)
        if listing.explicit or temporary or {"_CHECKPOINT_METADATA", "commit_success.txt"} & set(names):
            # Without an atomic rename the name says nothing, but the metadata holds no commit time yet.
            pending = '"commit_timestamp_nsecs": null' in str(listing.probed.get(f"{folder}/_CHECKPOINT_METADATA"))
            unfinished = temporary or (pending and "commit_success.txt" not in names)
            yield _folder("orbax", folder, names, int(match[1]), "it was not committed" if unfinished else None)


def _huggingface(listing: Listing) -> Iterator[Found]:
    folders = list(listing.folders(r"checkpoint-(\d+)"))
    every = {name for _, _, names in folders for name in names}
    signs = {"trainer_state.json", "training_args.bin", "config.json", "adapter_config.json", "model.safetensors"}
    from_accelerate = "random_states_0.pkl" in every and "trainer_state.json" not in every
    for folder, match, names in folders if listing.explicit or (every & signs and not from_accelerate) else ():
        ranks = [int(found[1]) for name in names if (found := re.fullmatch(r"rng_state_(\d+)\.pth", name))]
        flaw = _lacking(names, ["trainer_state.json"]) or _lacking_rank(ranks, listing.world_size)
        yield _folder("huggingface", folder, names, int(match[1]), flaw or _lacking_part(names))


def _deepspeed(listing: Listing) -> Iterator[Found]:
    folders = list(listing.folders(r"global_step(\d+)"))
    counts = {
        folder: sum("zero_pp_rank_" in n and n.endswith("optim_states.pt") for n in names)
        for folder, _, names in folders
    }
    for folder, match, names in folders:
        expected = (listing.world_size or max(counts.values())) if any(counts.values()) else 0
        flaw = None
        if not any(name.endswith("model_states.pt") for name in names):
            flaw = "its model states are missing"
        elif counts[folder] < expected:
            flaw = f"it has {counts[folder]} of {expected} optimizer shards"
        elif not (expected and listing.world_size) and listing.number_in(listing.beside(folder, "latest")) < int(
            match[1]
        ):
            flaw = "'latest' has not reached it"
        yield _folder(
            "deepspeed", folder, names, int(match[1]), flaw, pointer=(listing.beside(folder, "latest"), match[0])
        )


def _megatron(listing: Listing) -> Iterator[Found]:
    for folder, match, names in listing.folders(r"iter_(\d{7,})"):
        tracker, step = listing.beside(folder, "latest_checkpointed_iteration.txt"), int(match[1])
        flaw = "latest_checkpointed_iteration.txt has not reached it" if listing.number_in(tracker) < step else None
        yield _folder("megatron", folder, names, step, flaw, pointer=(tracker, str(step)))


def _oneflow(listing: Listing) -> Iterator[Found]:
    for folder, match, names in listing.folders(r"snapshot_epoch_(?:(\d+)|last)"):
        yield _folder("oneflow", folder, names, int(match[1]) if match[1] else None, _lacking(names, ["snapshot_done"]))


def _torch_distributed(listing: Listing) -> Iterator[Found]:
    for folder in sorted(
        {posixpath.dirname(match.string) for match in listing.matching(r"(\.distcp|(^|/)\.metadata)$")}
    ):
        names = [posixpath.basename(path) for path in sorted(listing.unclaimed) if posixpath.dirname(path) == folder]
        shards = listing.probed.get(posixpath.join(folder, ".metadata")) or ()
        # A rank with nothing to save leaves an empty file, but the metadata does not name that one.
        flaw = _lacking(names, [".metadata", *shards]) or _short(
            listing, {posixpath.join(folder, shard): 4 for shard in shards}
        )
        step = next(
            (s for part in folder.split("/")[::-1] if (s := _step(part, *_NAMED_STEP, r"[-_](\d+)$")) is not None), None
        )
        yield _folder("torch_distributed", folder, names, step, flaw)


def _tensorflow(listing: Listing) -> Iterator[Found]:
    groups: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in listing.matching(r"^(.*)\.(index|meta|data-\d{5}-of-(\d{5}))$"):
        groups[match[1]].append(match)
    for prefix, matches in groups.items():
        shards = max(int(match[3] or 0) for match in matches)
        if (
            prefix.endswith("variables/variables")
            or "_temp/" in prefix
            or not (shards or listing.probed.get(f"{prefix}.index"))
        ):
            continue
        files = tuple(match.string for match in matches)
        ends = found if isinstance(found := listing.probed.get(f"{prefix}.index"), dict) else {}
        sizes = {f"{prefix}.data-{n:05}-of-{shards or 1:05}": ends.get(str(n), 0) for n in range(shards or 1)}
        flaw = _lacking(files, [f"{prefix}.index", *sizes]) or _short(listing, sizes)
        pointer = (listing.beside(prefix, "checkpoint"), f'model_checkpoint_path: "{posixpath.basename(prefix)}"\n')
        yield Found("tensorflow", prefix, files, _step(prefix, r"-(\d+)$"), flaw=flaw, pointer=pointer)


def _mindspore(listing: Listing) -> Iterator[Found]:
    groups: dict[tuple[int, int], list[str]] = defaultdict(list)
    for match in listing.matching(r"-(\d+)_(\d+)(_breakpoint)?\.(ckpt|safetensors)$"):
        if listing.probed.get(match.string) != "torch":
            groups[int(match[1]), int(match[2])].append(match.string)
    writers = {posixpath.dirname(path) for files in groups.values() for path in files}
    for (epoch, step), files in groups.items():
        absent = sorted(writers - set(map(posixpath.dirname, files)))
        flaw = f"{absent[0] or '.'} has no file for this step" if absent else _still_writable(listing, files)
        yield Found("mindspore", files[0], tuple(files), step, epoch, flaw)
    # What a program saves under a name of its own.
    listing.unclaimed -= {path for files in groups.values() for path in files}
    for found in _weights(listing, r"\.ckpt$"):
        if any(listing.probed.get(path) == "mindspore" for path in found.files):
            yield replace(found, format="mindspore", flaw=found.flaw or _still_writable(listing, found.files))


def _still_writable(listing: Listing, files: Iterable[str]) -> str | None:
    """Older MindSpore writes in place, a whole tensor at a time, and ends by making the file read-only."""
    writable = (path for path in files if path.endswith(".ckpt") and listing.stamps[path].mode & 0o200)
    return next((f"{path} was not finished" for path in writable), None)


def _lacking_part(names: list[str]) -> str | None:
    """Of files named like model-00001-of-00003, one that is absent."""
    for name in names:
        if shard := _SHARD.search(name):
            family = [other for other in names if _SHARD.sub("", other) == _SHARD.sub("", name)]
            if len(family) < int(shard[2]):
                return f"it has {len(family)} of the {int(shard[2])} parts of {_SHARD.sub('', name)}"
    return None


def _weights(listing: Listing, suffix: str = "|".join(_WEIGHTS.values())) -> Iterator[Found]:
    """PyTorch and safetensors files: alone, several to a step, or in a folder to a step."""
    groups: dict[tuple[str, int | str], list[str]] = defaultdict(list)
    folders: dict[str, int | None] = {}
    for match in listing.matching(suffix):
        folder, name = posixpath.split(match.string)
        stem = _RANK.sub("", _SHARD.sub("", re.sub(suffix, "", name))).strip("-_.")
        step = _step(stem, *_NAMED_STEP, r"(?:[-_]|^model)(\d+)$")
        folder_step = _step(posixpath.basename(folder), *_NAMED_STEP)
        if name.startswith((".", "tmp")) or ".tmp" in name:
            continue
        if folder_step is not None or (
            step is None and name.endswith(".safetensors") and f"{folder}/config.json".lstrip("/") in listing.stamps
        ):
            folders[folder] = folder_step
        else:
            groups[_RANK.sub("", folder), stem if step is None else step].append(match.string)

    def flaw(files: list[str]) -> str | None:
        ranks = [int(rank[1]) for path in files if (rank := _RANK.search(posixpath.basename(path)))]
        return _lacking_rank(ranks, listing.world_size) or _lacking_part(files)

    def kind(files: list[str]) -> str:
        return "safetensors" if any(path.endswith(".safetensors") for path in files) else "torch"

    for (_, key), files in groups.items():
        main = min(files, key=lambda path: bool(re.search("optim|sched|rng|ema", posixpath.basename(path))))
        yield Found(kind(files), main, tuple(files), key if isinstance(key, int) else None, flaw=flaw(files))
    usual: set[str] | None = None
    for folder, step in sorted(folders.items(), key=lambda item: item[1] or 0):
        inside = [
            path[len(folder) :].lstrip("/")
            for path in sorted(listing.unclaimed)
            if not folder or path.startswith(f"{folder}/")
        ]
        names = inside if step is not None else [name for name in inside if "/" not in name]
        # A folder has no end marker. The best evidence of what belongs in it is what all earlier ones held.
        problem = flaw(names) or (_lacking(names, usual or ()) if step is not None else None)
        if step is not None and not problem:
            usual = set(names) if usual is None else usual & set(names)
        yield _folder(kind(names), folder, names, step, problem)


def _own_layout(listing: Listing, settings: Checkpoints) -> Iterator[Found]:
    pieces = {"{step}": r"(?P<step>\d+)", "{rank}": r"(?P<rank>\d+)", "*": "[^/]*?"}
    parts = re.split(r"(\{step\}|\{rank\}|\*)", (settings.pattern or "").strip("/"))
    groups: dict[int | str, list[re.Match[str]]] = defaultdict(list)
    for match in listing.matching(f"^({''.join(pieces.get(part) or re.escape(part) for part in parts)})(/|$)"):
        groups[int(match["step"]) if "{step}" in parts else "" if "{rank}" in parts else match[1]].append(match)
    for key, matches in groups.items():
        files = {match.string for match in matches}
        markers = {
            posixpath.join(match[1] if match[1] != match.string else posixpath.dirname(match[1]), marker)
            .replace("{step}", match.groupdict().get("step", ""))
            .replace("{rank}", str(rank))
            for match in {match[1]: match for match in matches}.values()
            for marker in settings.complete_when
            for rank in ([match["rank"]] if "{rank}" in parts else range(listing.world_size or 1))
        }
        ranks = [int(match["rank"]) for match in matches if "{rank}" in parts]
        flaw = _lacking(listing.stamps, markers) or _lacking_rank(ranks, listing.world_size)
        files |= markers & set(listing.stamps)
        # Of per-rank files, a program is given the step's folder if there is one, and else the first rank's file.
        folder = posixpath.commonpath([posixpath.dirname(match[1]) for match in matches])
        step_folder = (
            "{rank}" in parts
            and "{step}" in parts
            and "/" in "".join(parts[parts.index("{step}") : parts.index("{rank}")])
        )
        yield Found(
            "own",
            folder if step_folder else matches[0][1],
            tuple(sorted(files)),
            key if isinstance(key, int) else None,
            flaw=flaw,
        )


# A folder of one format may hold files of a later one, so the order matters.
_FORMATS: dict[str, Callable[[Listing], Iterator[Found]]] = {
    "huggingface": _huggingface,
    "megatron": _megatron,
    "deepspeed": _deepspeed,
    "oneflow": _oneflow,
    "orbax": _orbax,
    "torch_distributed": _torch_distributed,
    "tensorflow": _tensorflow,
    "mindspore": _mindspore,
    "weights": _weights,
}
