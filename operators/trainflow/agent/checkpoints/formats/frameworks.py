"""Saves that are folders: which frameworks wrote into one, and each one's sign that it finished.

One folder may hold several layouts, as a Trainer's holds DeepSpeed's, and every one of them must be whole.
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable, Iterator

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.folders import is_pretrained, save_folders
from trainflow.agent.checkpoints.formats.listing import Found, Listing, beside, lacking, lacking_rank, shorter_than
from trainflow.agent.checkpoints.formats.loose import kind_of
from trainflow.agent.checkpoints.formats.prefixes import tensorflow_flaw

_CLOCKS_MAY_DIFFER_BY = 2


@dataclass
class _Save:
    listing: Listing
    path: str
    files: list[str]

    @cached_property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @cached_property
    def top(self) -> set[str]:
        """The names directly inside."""
        return {names.without_prefix(path, self.at("")).partition("/")[0] for path in self.files}

    @property
    def siblings(self) -> list[str]:
        return self.listing.alike(self.path)

    def at(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def having(self, pattern: str) -> list[str]:
        return [path for path in self.files if re.fullmatch(pattern, posixpath.basename(path))]

    def written_after(self, closing: str, others: list[str], slack: float = 0) -> str | None:
        """A save over an earlier one that was cut short leaves the earlier one's closing file."""
        attempt, seconds = self.listing.order([closing])
        late = (path for path in others if self.listing.order([path]) > (attempt, seconds + slack))
        return next((f"{path} is newer than {posixpath.basename(closing)}" for path in late), None)

    def found(self, format: str, flaw: str | None = None) -> Found:
        return Found(format, self.path, tuple(self.files), flaw=flaw)


def _huggingface(save: _Save) -> Found | None:
    if not re.fullmatch(r"checkpoint-\d+", save.name):
        return None
    beside_it = {name for folder in save.siblings for name in save.listing.children(folder)}
    ranks = [int(re.sub(r"\D", "", posixpath.basename(path))) for path in save.having(r"rng_state_\d+\.pth")]
    flaw = lacking(save.top, ["trainer_state.json"]) or lacking_rank(ranks, save.listing.world_size)
    found = save.found("huggingface", flaw)
    if save.listing.format == "huggingface" or "trainer_state.json" in save.top | beside_it:
        return found
    # Either a Trainer's first save, cut short, or a loop that calls save_pretrained.
    if save.top & {"config.json", "adapter_config.json", "training_args.bin"} and "random_states_0.pkl" not in save.top:
        return replace(found, flaw=None, doubt=None if save.siblings else found.flaw)
    return None


def _accelerate(save: _Save) -> Found | None:
    signs = r"random_states_\d+\.pkl|optimizer\.bin|pytorch_model(_fsdp)?(_\d+)?"
    if not any(re.fullmatch(signs, name) for name in save.top) or "training_args.bin" in save.top:
        return None
    # save_state ends with the random states. Other ranks write theirs only if they call it too.
    closing = save.at("random_states_0.pkl")
    if closing not in save.files:
        found = save.found("accelerate")
        return None if "trainer_state.json" in save.top else replace(found, doubt="random_states_0.pkl is missing")
    main = [save.at(name) for name in ("model.safetensors", "pytorch_model.bin", "optimizer.bin") if name in save.top]
    return save.found("accelerate", save.written_after(closing, main))


def _nemo(save: _Save) -> Found | None:
    """Its marker of an unfinished save is beside the folder, and is looked for beside every save."""
    return save.found("nemo") if {"weights", "context"} <= save.top else None


def _megatron(save: _Save) -> Found | None:
    """Megatron-LM's tracker, which verl writes too, and Megatron-Bridge's copy of the newest train state."""
    listing, step = save.listing, names.named_step(save.path)
    text, state = (beside(save.path, name) for name in ("latest_checkpointed_iteration.txt", "latest_train_state.pt"))
    is_megatron = bool(re.fullmatch(r"iter_\d{7,}", save.name))
    if step is None or not (is_megatron or (text in listing.stamps and save.name.startswith("global_step_"))):
        return None
    if not {text, state} & listing.stamps.keys() and listing.format != "megatron":
        # Either Megatron's first save, or another program's folder of that name.
        return replace(save.found(kind_of(save.files)), doubt="latest_checkpointed_iteration.txt is missing")
    reached = max(map(listing.number_in, (text, state)))
    if reached < 0:  # The pointer is empty, so the program died while pointing it at the highest step.
        reached = max(names.named_step(path) or 0 for path in (save.path, *save.siblings)) - 1
    flaw = "latest_checkpointed_iteration.txt has not reached it" if reached < step else None
    aliases = ((state, save.at("train_state.pt")),) if "train_state.pt" in save.top else ()
    return replace(save.found("megatron" if is_megatron else "torch", flaw), pointer=(text, str(step)), aliases=aliases)


def _deepspeed(save: _Save) -> Found | None:
    tags = {posixpath.dirname(path) for path in save.having(r".*_(model|optim)_states\.pt")}
    if not tags and (not re.fullmatch(r"global_step\d+", save.name) or any(map(save.listing.holds_state, save.files))):
        return None
    flaws = (_deepspeed_flaw(save.listing, tag, is_inner=tag != save.path) for tag in sorted(tags or [save.path]))
    found = save.found("deepspeed", next(filter(None, flaws), None))
    return found if tags - {save.path} else replace(found, pointer=(beside(save.path, "latest"), save.name))


def _deepspeed_flaw(listing: Listing, tag: str, is_inner: bool) -> str | None:
    def shards(folder: str) -> int:
        return sum("zero_pp_rank_" in name and name.endswith("optim_states.pt") for name in listing.children(folder))

    most = max(map(shards, (tag, *listing.alike(tag))))
    expected, latest = (listing.world_size or most) if most else 0, beside(tag, "latest")
    if not any(name.endswith("model_states.pt") for name in listing.children(tag)):
        return "its model states are missing"
    if shards(tag) < expected:
        return f"it has {shards(tag)} of {expected} optimizer shards"
    if expected and listing.world_size and not is_inner:
        return None
    said = listing.probe(latest).value
    has_passed = said and listing.order([latest]) >= listing.order(listing.under(tag))
    return None if said == posixpath.basename(tag) or has_passed else "'latest' has not reached it"


def _oneflow(save: _Save) -> Found | None:
    if not re.fullmatch(r"snapshot_epoch_(\d+|last)", save.name):
        return None
    return replace(save.found("oneflow", lacking(save.top, ["snapshot_done"])), committed=True)


def _orbax(save: _Save) -> Found | None:
    temporary = any(".orbax-checkpoint-tmp" in path for path in save.files)
    if not (temporary or save.top & {"_CHECKPOINT_METADATA", "commit_success.txt"} or save.listing.format == "orbax"):
        return None
    # Without an atomic rename the name says nothing, but the metadata holds no commit time yet.
    pending = '"commit_timestamp_nsecs": null' in str(save.listing.probe(save.at("_CHECKPOINT_METADATA")).value)
    unfinished = temporary or (pending and "commit_success.txt" not in save.top)
    series = names.masked(save.path) if save.name.isdigit() else None
    return replace(save.found("orbax", "it was not committed" if unfinished else None), committed=True, series=series)


def _torch_distributed(save: _Save) -> Found | None:
    folders = sorted({posixpath.dirname(path) for path in save.having(r".*\.distcp|\.metadata")})
    for folder in folders:
        metadata = posixpath.join(folder, ".metadata")
        # A rank with nothing to save leaves an empty file, but the metadata does not name that one.
        shards = [beside(metadata, name) for name in save.listing.probe(metadata).value or ()]
        if flaw := (
            lacking(save.files, [metadata, *shards])
            or shorter_than(save.listing, dict.fromkeys(shards, 4))
            or save.written_after(metadata, shards, _CLOCKS_MAY_DIFFER_BY)
        ):
            return save.found("torch_distributed", flaw)
    return save.found("torch_distributed") if folders else None


def _saved_model(save: _Save) -> Found | None:
    if "saved_model.pb" not in save.top:
        return None
    return save.found("tensorflow", tensorflow_flaw(save.listing, save.at("variables/variables"), save.files))


# The first that applies names the format.
LAYOUTS: tuple[Callable[[_Save], Found | None], ...] = (
    _huggingface, _accelerate, _nemo, _megatron, _deepspeed, _oneflow, _orbax, _torch_distributed, _saved_model,
)  # fmt: skip


def in_folders(listing: Listing) -> Iterator[Found]:
    for folder, (files, is_folder) in save_folders(listing).items():
        save = _Save(listing, folder, files)
        layouts = [found for layout in LAYOUTS if (found := layout(save))]
        first = layouts[0] if layouts else save.found(kind_of(files))
        inner = [names.without_prefix(path, save.at("")) for path in files if listing.holds_state(path)]
        weightless = inner and all(any(map(names.is_never_weights, path.split("/"))) for path in inner)
        weightless = weightless and not any(re.match(r"(model|weights)\.", name) for name in save.top)
        is_export = is_pretrained(save.top) and not any(map(names.is_optimizer, files)) and names.step(folder) is None
        role = names.role(folder)
        yield replace(
            first,
            step=names.step(folder),
            flaw=next(filter(None, (each.flaw for each in layouts)), "its weights are missing" if weightless else None),
            doubt=next(filter(None, (each.doubt for each in layouts)), None),
            is_folder=is_folder,
            formats=frozenset({*(each.format for each in layouts), *(kind_of([path]) for path in inner)}),
            role="export" if is_export and role in ("state", "other") else role,
            series=first.series or names.series(folder),
        )
