"""The layouts that frameworks write, each with its own sign of being complete."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from trainflow.artifacts.formats.listing import (
    NAMED_STEP,
    Found,
    Listing,
    in_folder,
    lacking,
    lacking_part,
    lacking_rank,
    shorter_than,
    step_in,
)
from trainflow.artifacts.formats.weights import weights


def _orbax(listing: Listing) -> Iterator[Found]:
    for folder, match, names in listing.folders(r"(?:[a-z]+_)?(\d+)(\.orbax-checkpoint-tmp.*)?"):
        temporary = match[2] or any(".orbax-checkpoint-tmp" in name for name in names)
        if listing.explicit or temporary or {"_CHECKPOINT_METADATA", "commit_success.txt"} & set(names):
            # Without an atomic rename the name says nothing, but the metadata holds no commit time yet.
            pending = '"commit_timestamp_nsecs": null' in str(listing.probed.get(f"{folder}/_CHECKPOINT_METADATA"))
            unfinished = temporary or (pending and "commit_success.txt" not in names)
            yield in_folder("orbax", folder, names, int(match[1]), "it was not committed" if unfinished else None)


def _huggingface(listing: Listing) -> Iterator[Found]:
    folders = list(listing.folders(r"checkpoint-(\d+)"))
    every = {name for _, _, names in folders for name in names}
    signs = {"trainer_state.json", "training_args.bin", "config.json", "adapter_config.json", "model.safetensors"}
    from_accelerate = "random_states_0.pkl" in every and "trainer_state.json" not in every
    for folder, match, names in folders if listing.explicit or (every & signs and not from_accelerate) else ():
        ranks = [int(found[1]) for name in names if (found := re.fullmatch(r"rng_state_(\d+)\.pth", name))]
        flaw = lacking(names, ["trainer_state.json"]) or lacking_rank(ranks, listing.world_size)
        yield in_folder("huggingface", folder, names, int(match[1]), flaw or lacking_part(names))


def _deepspeed(listing: Listing) -> Iterator[Found]:
    folders = list(listing.folders(r"global_step(\d+)"))
    counts = {
        folder: sum("zero_pp_rank_" in n and n.endswith("optim_states.pt") for n in names)
        for folder, _, names in folders
    }
    for folder, match, names in folders:
        expected = (listing.world_size or max(counts.values())) if any(counts.values()) else 0
        step, tracker = int(match[1]), listing.beside(folder, "latest")
        flaw = None
        if not any(name.endswith("model_states.pt") for name in names):
            flaw = "its model states are missing"
        elif counts[folder] < expected:
            flaw = f"it has {counts[folder]} of {expected} optimizer shards"
        elif not (expected and listing.world_size) and listing.number_in(tracker) < step:
            flaw = "'latest' has not reached it"
        yield in_folder("deepspeed", folder, names, step, flaw, pointer=(tracker, match[0]))


def _megatron(listing: Listing) -> Iterator[Found]:
    for folder, match, names in listing.folders(r"iter_(\d{7,})"):
        tracker, step = listing.beside(folder, "latest_checkpointed_iteration.txt"), int(match[1])
        flaw = "latest_checkpointed_iteration.txt has not reached it" if listing.number_in(tracker) < step else None
        yield in_folder("megatron", folder, names, step, flaw, pointer=(tracker, str(step)))


def _oneflow(listing: Listing) -> Iterator[Found]:
    for folder, match, names in listing.folders(r"snapshot_epoch_(?:(\d+)|last)"):
        yield in_folder(
            "oneflow", folder, names, int(match[1]) if match[1] else None, lacking(names, ["snapshot_done"])
        )


def _torch_distributed(listing: Listing) -> Iterator[Found]:
    members = listing.matching(r"(\.distcp|(^|/)\.metadata)$")
    for folder in sorted({posixpath.dirname(match.string) for match in members}):
        names = [posixpath.basename(path) for path in sorted(listing.unclaimed) if posixpath.dirname(path) == folder]
        shards = listing.probed.get(posixpath.join(folder, ".metadata")) or ()
        # A rank with nothing to save leaves an empty file, but the metadata does not name that one.
        flaw = lacking(names, [".metadata", *shards]) or shorter_than(
            listing, {posixpath.join(folder, shard): 4 for shard in shards}
        )
        steps = (step_in(part, *NAMED_STEP, r"[-_](\d+)$") for part in reversed(folder.split("/")))
        step = next((found for found in steps if found is not None), None)
        yield in_folder("torch_distributed", folder, names, step, flaw)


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
        flaw = lacking(files, [f"{prefix}.index", *sizes]) or shorter_than(listing, sizes)
        pointer = (listing.beside(prefix, "checkpoint"), f'model_checkpoint_path: "{posixpath.basename(prefix)}"\n')
        yield Found("tensorflow", prefix, files, step_in(prefix, r"-(\d+)$"), flaw=flaw, pointer=pointer)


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
    for found in weights(listing, r"\.ckpt$"):
        if any(listing.probed.get(path) == "mindspore" for path in found.files):
            yield replace(found, format="mindspore", flaw=found.flaw or _still_writable(listing, found.files))


def _still_writable(listing: Listing, files: Iterable[str]) -> str | None:
    """Older MindSpore writes in place, a whole tensor at a time, and ends by making the file read-only."""
    writable = (path for path in files if path.endswith(".ckpt") and listing.stamps[path].mode & 0o200)
    return next((f"{path} was not finished" for path in writable), None)


# A folder of one format may hold files of a later one, so the order matters.
FORMATS: dict[str, Callable[[Listing], Iterator[Found]]] = {
    "huggingface": _huggingface,
    "megatron": _megatron,
    "deepspeed": _deepspeed,
    "oneflow": _oneflow,
    "orbax": _orbax,
    "torch_distributed": _torch_distributed,
    "tensorflow": _tensorflow,
    "mindspore": _mindspore,
}
