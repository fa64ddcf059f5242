"""Copies saves from a cluster into the store, and back again."""

import hashlib
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.areas import Folder
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.saves import SETTLE_SECONDS, Candidate, Stored
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import Root, RunFolder
from trainflow.agent.protocol.requests import Disk
from trainflow.agent.serve import storage
from trainflow.artifacts import download
from trainflow.artifacts.download import Vanished
from trainflow.artifacts.patterns import rules
from trainflow.artifacts.sources import Links, Missing, Source, SourceFile
from trainflow.artifacts.sources.buckets import links_to
from trainflow.artifacts.store import Store
from trainflow.artifacts.upload import upload
from trainflow.errors import TrainflowError
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.remote import Remote


def fetch(
    inventory: Inventory, save: Candidate, store: Store, folder: str, live: bool, cluster: Cluster | None = None
) -> Stored:
    """Copy a save to `folder`/its label. Raises Vanished, leaving nothing, if the program touched it."""
    source, target, names = inventory.source_of(save), f"{folder}/{save.label}", tuple(save.files)
    base = save.name if save.is_folder else posixpath.commonpath([posixpath.dirname(name) for name in names])
    settled = time.monotonic() + (SETTLE_SECONDS if live and not (save.shows_its_end or save.is_kept) else 0)
    with store.folder(target) as work:
        hashes = download.fetch(source, names, store, work, f"checkpoint {save.name}", cluster)
        time.sleep(max(0, settled - time.monotonic()))
        if not save.is_kept and _has_changed(inventory, save):
            raise Vanished(save.name)
        if save.pointer:
            store.write(f"{work}/{save.pointer[0]}", save.pointer[1].encode())
        for alias, original in save.aliases:
            store.write(f"{work}/{alias}", b"".join(store.chunks(f"{work}/{original}")))
    return Stored(
        **save.facts,
        path=store.url(f"{target}/{save.name}"),
        directory=store.url(f"{target}/{base}"),
        files={name.removeprefix(f"{base}/"): sha256 for name, sha256 in hashes.items()},
        base=base,
    )


def _has_changed(inventory: Inventory, save: Candidate) -> bool:
    before = inventory.folder_of(save)
    after = Folder.survey(before.remotes, before.path, inventory.run)

    def versions(folder: Folder, name: str) -> dict[Disk, tuple[float, ...]]:
        return {remote: stamp[:4] for remote, stamp in folder.copies.get(name, {}).items()}

    inside = (name for name in after.copies if save.is_folder and name.startswith(f"{save.name}/"))
    grew = any(name not in before.copies and name not in before.ignored for name in inside)
    return grew or any(versions(after, name) != versions(before, name) for name in save.files)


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

    path = f"{folder}/{stored.label}"
    links = _links(store, path, lambda file: file.path not in pointer)
    return Source(store.url(path), sorted(listed), read, over_network=True, links=links)


def _links(store: Store, path: str, covers: Callable[[SourceFile], bool] = lambda file: True) -> Links | None:
    folder = store.s3_folder(path)
    return links_to(folder)._replace(covers=covers) if folder else None


def outputs_as_source(hashes: Mapping[str, str], store: Store, folder: str, include: Sequence[str]) -> Source:
    """A run's `outputs` in the store (under `folder`), checked in the same way."""
    selection = rules(include)
    listed = [SourceFile(path, None, sha, sha) for path, sha in hashes.items() if files.selected(path, selection)]
    if not listed:
        raise Missing(f"{store.url(folder)} has no file that matches {', '.join(include)}; correct 'include'")

    def read(file: SourceFile) -> Iterator[bytes]:
        try:
            yield from store.chunks(f"{folder}/{file.path}")
        except FileNotFoundError:
            raise TrainflowError(f"{store.url(folder)} has lost the file {file.path}; run its model again") from None

    return Source(store.url(folder), sorted(listed), read, include, over_network=True, links=_links(store, folder))


def restore(remotes: Sequence[Remote], target: str, cluster: Cluster, run: RunFolder, source: Source) -> None:
    """Put a stored checkpoint back where the program wrote it, on every host.

    The copies are dated before the run, so they are not collected again. That also keeps them from conflicting with
    the same file on another host, which a rank may have overwritten since.
    """

    def on(remote: Remote) -> None:
        uploaded, _ = upload(remote, cluster.root, source.for_cluster(cluster), f"stored files to {remote.name}")
        tree = Root(cluster.root).tree(uploaded["tree"])
        pairs = [(f"{tree}/{file.path}", f"{target}/{file.path}") for file in source.files]
        remote.call(storage.copy, pairs=pairs, older_than=run.marker)

    in_parallel(on, remotes)
