"""Keeps a preprocessing step's output as a dataset in the cache of every file system of its cluster."""

import contextlib
import posixpath
import threading
from collections.abc import Mapping, Sequence

from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import Made
from trainflow.agent.protocol.layout import Root
from trainflow.agent.serve import made, storage
from trainflow.agent.serve.made import Assembly, Listing
from trainflow.artifacts.datasets import Staged
from trainflow.artifacts.upload import agree_on_name
from trainflow.errors import TrainflowError
from trainflow.transport.remote import Remote
from trainflow.transport.spares import on_enough

_between_hosts = threading.Lock()
"""A copy holds both hosts' connections, so two copies in opposite directions would wait for each other."""


def publish(remotes: Sequence[Remote], root: str, key: str, run_id: str, pins: str) -> None:
    """Join what the step `run_id` wrote on `remotes` into a tree on the first. `recall` brings it to the others."""
    output = Root(root).run(run_id).output
    listings = dict(zip(remotes, in_parallel(lambda remote: remote.call(made.describe, output), remotes), strict=True))
    if not any(what != made.FOLDER for listing in listings.values() for what in listing.values()):
        raise TrainflowError("it exited 0, but wrote no file; have it write to {{ output_dir }}")
    # Another run may have published it meanwhile, and then the output was moved while it was being listed.
    if not remotes[0].call(made.recall, root, key, pins):
        with _between_hosts if len(remotes) > 1 else contextlib.nullcontext():
            _assemble(remotes[0], listings, output, root, key, run_id, pins)


def recall(remotes: Sequence[Remote], root: str, key: str, pins: str, needed: int) -> Staged | None:
    """The dataset that the step with this key made, if any host has it. The others are given a copy."""
    found = dict(zip(remotes, in_parallel(lambda each: each.call(made.recall, root, key, pins), remotes), strict=True))
    holder, first = next(((remote, each) for remote, each in found.items() if each), (None, None))
    if not (holder and first):
        return None
    names = {remote: each["tree"] for remote, each in found.items() if each and each["sha256"] == first["sha256"]}
    if len(names) < len(remotes):
        folder = Root(root).tree(first["tree"])
        listings = {holder: holder.call(made.describe, folder)}

        def copy_to(remote: Remote) -> tuple[Remote, str]:
            if remote in names:
                return remote, names[remote]
            if _assemble(remote, listings, folder, root, key, first["run_id"], pins)["sha256"] != first["sha256"]:
                raise TrainflowError(f"{folder} has been changed on {holder.name}; remove it, and try again")
            copy = remote.call(made.recall, root, key, pins)
            return remote, (copy or first)["tree"]

        with _between_hosts:
            names = dict(on_enough(copy_to, remotes, needed))
    tree = agree_on_name(names, root, pins)
    facts = {"sha256": first["sha256"], "bytes": first["bytes"], "files": first["files"], "origin": first["run_id"]}
    return Staged.model_validate({**facts, "path": Root(root).tree(tree), "tree": tree, "key": key})


def _assemble(
    target: Remote, listings: Mapping[Remote, Listing], folder: str, root: str, key: str, run_id: str, pins: str
) -> Made:
    holders: dict[str, Remote] = {}
    for remote, listing in listings.items():
        for path, what in listing.items():
            if listings[first := holders.setdefault(path, remote)][path] != what:
                cure = "let one rank write it, or put the rank in its name"
                raise TrainflowError(f"{path} has different contents on {first.name} and {remote.name}; {cure}")
    whole = {path: listings[remote][path] for path, remote in holders.items()}
    sources = {path: remote for path, remote in holders.items() if made.is_file(whole[path])}
    stamps = {remote: remote.call(storage.survey, folder) for remote in listings if remote is not target}
    with target.open(Assembly, root) as assembly:
        assembly.lay_out(whole)
        assembly.take(folder, [path for path, remote in sources.items() if remote is target])
        for path, remote in sources.items():
            if remote is not target:
                assembly.begin(path, stamps[remote][path].mode)
                remote.call(storage.send_file, posixpath.join(folder, path), 0, assembly.append)
                assembly.end(path)
        return assembly.finish(key, run_id, pins)
