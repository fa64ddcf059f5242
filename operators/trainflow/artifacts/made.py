"""Keeps a preprocessing step's output as a dataset in the cache of every file system of its cluster."""

import contextlib
import posixpath
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import Made
from trainflow.agent.protocol.layout import Root
from trainflow.agent.serve import made, storage
from trainflow.agent.serve.made import Assembly, Listing
from trainflow.artifacts.datasets import Staged
from trainflow.artifacts.upload import agree_on_name
from trainflow.errors import TrainflowError
from trainflow.spec.config import time_part
from trainflow.transport.remote import Remote
from trainflow.transport.spares import on_enough

_between_hosts = threading.Lock()
"""A copy holds both hosts' connections, so two copies in opposite directions would wait for each other."""


@dataclass(frozen=True)
class Output:
    """The output of the step with `key`, for the run that owns the folder `pins` and has staged the `checked` trees."""

    root: str
    key: str
    pins: str
    checked: list[str]

    def publish(self, remotes: Sequence[Remote], run_id: str, inputs: list[str]) -> None:
        """Join what the step `run_id` wrote on `remotes` into a tree on the first. `recall` takes it to the others."""
        folder = Root(self.root).run(run_id).output
        listings = dict(zip(remotes, in_parallel(lambda each: each.call(made.describe, folder), remotes), strict=True))
        if not any(what != made.FOLDER for listing in listings.values() for what in listing.values()):
            raise TrainflowError("it exited 0, but wrote no file; have it write to {{ output_dir }}")
        # Another run may have published it meanwhile, and then the output was moved while it was being listed.
        if not ((found := self._on(remotes[0])) and found["run_id"] == run_id):
            with _between_hosts if len(remotes) > 1 else contextlib.nullcontext():
                self._assemble(remotes[0], listings, folder, run_id, inputs)

    def recall(self, remotes: Sequence[Remote], needed: int) -> Staged | None:
        """The dataset, if any host has it. The others are given a copy."""
        found = {remote: each for remote, each in zip(remotes, in_parallel(self._on, remotes), strict=True) if each}
        if not found:
            return None
        holder, newest = max(found.items(), key=lambda pair: time_part(pair[1]["run_id"]))
        same = {remote: each for remote, each in found.items() if each["run_id"] == newest["run_id"]}
        if len(same) < len(remotes):
            copies = self._spread(holder, same, remotes, needed)
            if len(same := {remote: each for remote, each in copies.items() if each}) < len(copies):
                return None  # A host lacks an edition of an input that the step read.
        tree = agree_on_name({remote: each["tree"] for remote, each in same.items()}, self.root, self.pins)
        return Staged(
            path=Root(self.root).tree(tree),
            sha256=newest["sha256"],
            bytes=newest["bytes"],
            files=newest["files"],
            tree=tree,
            origin=newest["run_id"],
            key=self.key,
        )

    def _on(self, remote: Remote) -> Made | None:
        return remote.call(made.recall, self.root, self.key, self.pins, self.checked)

    def _spread(
        self, holder: Remote, have: Mapping[Remote, Made], remotes: Sequence[Remote], needed: int
    ) -> dict[Remote, Made | None]:
        original = have[holder]
        folder = Root(self.root).tree(original["tree"])
        listings = {holder: holder.call(made.describe, folder)}

        def copy_to(remote: Remote) -> tuple[Remote, Made | None]:
            if remote in have:
                return remote, have[remote]
            copy = self._assemble(remote, listings, folder, original["run_id"], original["inputs"])
            if copy["sha256"] != original["sha256"]:
                raise TrainflowError(f"{folder} has been changed on {holder.name}; remove it, and try again")
            return remote, self._on(remote)

        with _between_hosts:
            return dict(on_enough(copy_to, remotes, needed))

    def _assemble(
        self, target: Remote, listings: Mapping[Remote, Listing], folder: str, run_id: str, inputs: list[str]
    ) -> Made:
        holders = _holders(listings)
        whole = {path: listings[remote][path] for path, remote in holders.items()}
        sources = {path: remote for path, remote in holders.items() if made.is_file(whole[path])}
        stamps = {remote: remote.call(storage.survey, folder) for remote in listings if remote is not target}
        with target.open(Assembly, self.root) as assembly:
            assembly.lay_out(whole)
            assembly.take(folder, [path for path, remote in sources.items() if remote is target])
            for path, remote in sources.items():
                if remote is not target:
                    assembly.begin(path, stamps[remote][path].mode)
                    remote.call(storage.send_file, posixpath.join(folder, path), 0, assembly.append)
                    assembly.end(path)
            return assembly.finish(self.key, run_id, inputs, self.pins)


def _holders(listings: Mapping[Remote, Listing]) -> dict[str, Remote]:
    """For each path, the first host that has it."""
    holders: dict[str, Remote] = {}
    for remote, listing in listings.items():
        for path, what in listing.items():
            if listings[first := holders.setdefault(path, remote)][path] != what:
                cure = "let one rank write it, or put the rank in its name"
                raise TrainflowError(f"{path} has different contents on {first.name} and {remote.name}; {cure}")
    return holders
