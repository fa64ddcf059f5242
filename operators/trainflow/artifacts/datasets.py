"""Stages a dataset on every file system of a cluster, and says where the program will find it."""

import posixpath
from collections.abc import Sequence

from pydantic import BaseModel

from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.replies import Tree
from trainflow.agent.serve import archives, cache, in_place
from trainflow.artifacts.patterns import rules, split_glob
from trainflow.artifacts.sources import Missing, Source
from trainflow.artifacts.upload import agree_on_name, upload
from trainflow.errors import TrainflowError
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.inputs import Dataset
from trainflow.transport.remote import Remote
from trainflow.transport.spares import on_enough


class Staged(BaseModel):
    """A dataset on a cluster. One that is optional and absent has an empty path."""

    path: str = ""
    sha256: str | None = None
    bytes: int = 0
    bytes_sent: int = 0
    files: int = 0
    tree: str | None = None
    """Its name in the cluster's cache; None for data in place."""
    select: list[list[str]] = []
    """For data in place: the patterns that pick its files."""
    scratch: bool = False
    origin: str | None = None
    """Its address, or the id of the preprocessing step's run that made it."""
    key: str | None = None
    """The key of that step."""
    commit: str | None = None
    """On the Hugging Face Hub. `origin` names it too."""

    def pinning(self, dataset: Dataset) -> Dataset:
        """`dataset`, such that staging it again gives these files even if its branch has moved."""
        return dataset.model_copy(update={"source": self.origin}) if self.commit else dataset


def stage(
    remotes: Sequence[Remote],
    cluster: Cluster,
    name: str,
    dataset: Dataset,
    source: Source,
    pins: str | None,
    needed: int,
) -> Staged:
    root, source = cluster.root, source.for_cluster(cluster)

    def to(remote: Remote) -> tuple[Remote, Tree, int]:
        label = name if len(remotes) == 1 else f"{name} to {remote.name}"
        tree, sent = upload(remote, root, source, label, pins, dataset.sha256)
        if dataset.extract:
            tree["tree"] = remote.call(archives.extract_tree, root, tree["tree"], pins)
        return remote, tree, sent

    results = on_enough(to, remotes, needed)
    if len({tree["sha256"] for _, tree, _ in results}) > 1:
        raise TrainflowError(f"{source.address} changed while it was being copied to the hosts; run again")
    tree = results[0][1]
    tree["tree"] = agree_on_name({remote: each["tree"] for remote, each, _ in results}, root, pins)
    folder = Root(root).tree(tree["tree"])
    return Staged(
        path=posixpath.join(folder, source.files[0].path) if source.single and not dataset.extract else folder,
        sha256=tree["sha256"],
        bytes=tree["bytes"],
        bytes_sent=sum(sent for *_, sent in results),
        files=len(source.files),
        tree=tree["tree"],
        scratch=dataset.scratch,
        origin=source.address,
        commit=source.commit,
    )


def check_in_place(remotes: Sequence[Remote], dataset: Dataset) -> Staged:
    if not dataset.source:
        raise Missing("no source was given")
    literal = remotes[0].exists(dataset.source)  # A name may hold brackets.
    path, glob = (dataset.source.rstrip("/") or "/", []) if literal else split_glob(dataset.source)
    select = [list(patterns) for patterns in (glob, dataset.include) if patterns]

    def on(remote: Remote) -> Staged:
        found = remote.call(in_place.inspect, path, rules(*select), by_content=bool(dataset.sha256), listed=False)
        if not found or not found.bytes:
            state = "has no files with content that match" if found else "does not exist"
            raise Missing(f"{dataset.source} {state} on {remote.name}; in_place data must be on the cluster already")
        if dataset.sha256 not in (None, found.sha256):
            raise TrainflowError(f"{path} on {remote.name} has SHA-256 {found.sha256}, not {dataset.sha256}")
        return Staged(
            path=path,
            sha256=found.sha256,
            bytes=found.bytes,
            files=found.files,
            select=select,
            scratch=dataset.scratch,
            origin=dataset.source,
        )

    return in_parallel(on, remotes)[0]


def list_files(remote: Remote, root: str, staged: Staged) -> list[str]:
    """The absolute paths of a dataset's files, sorted."""
    if not staged.path:
        return []
    if staged.tree:
        names = remote.call(cache.tree_files, root, staged.tree) or ()
        return [posixpath.join(Root(root).tree(staged.tree), name) for name in names]
    found = remote.call(in_place.inspect, staged.path, rules(*staged.select), by_content=False, listed=True)
    return found.paths if found else []
