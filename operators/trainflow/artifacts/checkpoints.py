"""Moves saves: from a cluster into the store, back again, and aside so that a program does not find them."""

import hashlib
import posixpath
import re
import time
from collections.abc import Iterator, Sequence

from trainflow.agent.protocol.layout import Root, RunFolder
from trainflow.agent.serve import storage
from trainflow.artifacts.download import Folder, Vanished
from trainflow.artifacts.inventory import Candidate, Inventory
from trainflow.artifacts.saves import Save, Stored
from trainflow.artifacts.sources import Source, SourceFile
from trainflow.artifacts.store import Store
from trainflow.artifacts.upload import upload
from trainflow.errors import TrainflowError
from trainflow.transport.remote import Remote, in_parallel

_SETTLE_SECONDS = 2
_SHOWS_ITS_END = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".keras")
_NOTE = re.compile(r"(^|/)(last|latest)(_checkpoint)?(\.txt)?$")
_NUMBERED_FOLDER = r"(step|epoch|iter|checkpoint)[-_=]?\d+$"


def fetch(inventory: Inventory, save: Candidate, store: Store, folder: str, live: bool) -> Stored:
    """Copy a save to `folder`/its label. Raises Vanished, leaving nothing, if the program touched it."""
    source, target, names = inventory.folder_of(save), f"{folder}/{save.label}", save.files
    base = save.name if save.is_folder else posixpath.commonpath([posixpath.dirname(name) for name in names])
    # A single file whose format shows its end is known to be whole. Any other save must stay unchanged for a moment.
    self_evident = names == (save.name,) and save.name.endswith(_SHOWS_ITS_END)
    settled = time.monotonic() + (_SETTLE_SECONDS if live and not self_evident else 0)
    with store.folder(target) as work:
        hashes = source.fetch(names, store, work, f"checkpoint {save.name}")
        time.sleep(max(0, settled - time.monotonic()))
        if _has_changed(inventory, save):
            raise Vanished(save.name)
        if save.pointer:
            store.write(f"{work}/{save.pointer[0]}", save.pointer[1].encode())
        for alias, original in save.aliases:
            store.write(f"{work}/{alias}", b"".join(store.chunks(f"{work}/{original}")))
    return Stored(
        **save.model_dump(include=set(Save.model_fields)),
        path=store.url(f"{target}/{save.name}"),
        directory=store.url(f"{target}/{base}"),
        files={name.removeprefix(f"{base}/"): sha256 for name, sha256 in hashes.items()},
        base=base,
    )


def _has_changed(inventory: Inventory, save: Candidate) -> bool:
    before = inventory.folder_of(save)
    after = Folder.survey(before.remotes, before.path, inventory.run)

    def versions(folder: Folder, name: str) -> dict[Remote, tuple[float, ...]]:
        return {remote: stamp[:4] for remote, stamp in folder.copies.get(name, {}).items()}

    inside = (name for name in after.copies if save.is_folder and name.startswith(f"{save.name}/"))
    grew = any(name not in before.copies and name not in before.ignored for name in inside)
    return grew or any(versions(after, name) != versions(before, name) for name in save.files)


def set_aside(inventory: Inventory, saves: Sequence[Candidate | Stored], target: str) -> None:
    """Move saves to where a framework that looks for its latest cannot find them. Also remove empty save folders."""

    def on(remote: Remote) -> None:
        for save in saves:
            if isinstance(save, Candidate):
                paths = [*([save.name] if save.is_folder else []), *save.files]
            else:
                paths = [posixpath.join(save.base, name) for name in save.files]
            remote.call(storage.move, source=inventory.folder_of(save).path, target=target, paths=paths)
        for area in inventory.areas.values():
            if area.searched:
                remote.call(storage.remove_empty_folders, folder=area.folder.path, pattern=_NUMBERED_FOLDER)

    in_parallel(on, inventory.remotes)


def point_at(inventory: Inventory, save: Candidate) -> None:
    """Make the framework's pointers name a save that is on the cluster."""
    folder, remote = inventory.folder_of(save).path, inventory.remotes[0]
    if save.pointer:
        remote.write(posixpath.join(folder, save.pointer[0]), save.pointer[1])
    if save.aliases:
        remote.call(storage.copy, pairs=[(f"{folder}/{file}", f"{folder}/{alias}") for alias, file in save.aliases])


def redirect(inventory: Inventory, moved: Sequence[Save], save: Save) -> None:
    """Correct a note such as detectron2's last_checkpoint, if it names a save that was moved aside."""
    folder, wanted = inventory.folder_of(save), posixpath.basename(save.name)
    beside_it = [name for name in folder.copies if posixpath.dirname(name) == posixpath.dirname(save.name)]
    for note in filter(_NOTE.search, beside_it):
        for remote in folder.copies[note]:
            path = f"{folder.path}/{note}"
            text = (remote.call(storage.read_tail, path) or "").strip()
            named = posixpath.basename(text)
            if named in {posixpath.basename(each.name) for each in moved if each.name}:
                remote.write(path, text.removesuffix(named) + wanted)


def as_source(stored: Stored, store: Store, folder: str) -> Source:
    """A checkpoint in the store (under `folder`), ready to stage. Every file is checked against its recorded hash."""
    hashes = {posixpath.join(stored.base, name): sha256 for name, sha256 in stored.files.items()}
    hashes |= {alias: hashes[original] for alias, original in stored.aliases}
    listed = [SourceFile(path, None, sha256, sha256) for path, sha256 in hashes.items()]
    pointer = dict([stored.pointer] if stored.pointer else [])
    for path, text in pointer.items():
        sha256 = hashlib.sha256(text.encode()).hexdigest()
        listed.append(SourceFile(path, len(text), sha256, sha256))

    def read(file: SourceFile) -> Iterator[bytes]:
        if file.path in pointer:
            yield pointer[file.path].encode()
            return
        try:
            yield from store.chunks(f"{folder}/{stored.label}/{file.path}")
        except FileNotFoundError:
            raise TrainflowError(f"{stored.path} has lost the file {file.path}; choose another checkpoint") from None

    return Source(store.url(f"{folder}/{stored.label}"), sorted(listed), read, over_network=True)


def restore(target: Folder, root: str, run: RunFolder, source: Source) -> None:
    """Put a stored checkpoint back where the program wrote it, on every host.

    The copies are dated before the run, so they are not collected again. That also keeps them from conflicting with
    the same file on another host, which a rank may have overwritten since.
    """

    def on(remote: Remote) -> None:
        uploaded, _ = upload(remote, root, source, f"checkpoint to {remote.name}")
        tree = Root(root).tree(uploaded["tree"])
        pairs = [(f"{tree}/{file.path}", f"{target.path}/{file.path}") for file in source.files]
        remote.call(storage.copy, pairs=pairs, older_than=run.marker)

    in_parallel(on, target.remotes)
