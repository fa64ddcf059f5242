"""The general requests that `serve` answers: facts about the host, files and commands."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from typing import TYPE_CHECKING, Any

from trainflow.agent import files
from trainflow.agent.protocol import layout

if TYPE_CHECKING:
    from trainflow.agent.serve.server import Peer


def describe() -> dict[str, Any]:
    return {
        "python": ".".join(map(str, sys.version_info[:3])),
        "hostname": os.uname().nodename,
        "uid": os.getuid(),
        "cpus": len(os.sched_getaffinity(0)),
        "address": [*os.environ.get("SSH_CONNECTION", "").split()[2:3], ""][0],
    }


def open_root(path: str) -> int:
    """Make sure that trainflow can work under `path`. Returns the free bytes there."""
    root = layout.Root(path)
    try:
        files.write(root.format, b'{"format": %d}\n' % layout.FORMAT, replace=False)
        probe = files.temporary_name(root.format)
        files.write(probe, b"writable")
        os.unlink(probe)
    except OSError as error:
        error.filename = None
        raise files.AgentError(
            f"cannot write under {path}: {files.explain(error)}; check the cluster's 'root'"
        ) from None
    if files.read_json(root.format)["format"] > layout.FORMAT:
        raise files.AgentError(f"{path} was laid out by a newer trainflow; upgrade this one")
    return free_bytes(path)


def free_bytes(path: str) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


def run(argv: list[str], cwd: str | None = None, timeout: float = 120) -> dict[str, Any]:
    import subprocess

    try:
        # In a session of its own, so that a dropped connection cannot end sbatch half way.
        done = subprocess.run(
            argv, cwd=cwd, timeout=timeout, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
        )
    except FileNotFoundError as error:
        return {"code": 127, "out": "", "err": f"{error.filename}: not found"}
    except subprocess.TimeoutExpired:
        return {"code": 124, "out": "", "err": f"{argv[0]} timed out after {timeout:g} s"}
    return {
        "code": done.returncode,
        "out": done.stdout.decode(errors="replace"),
        "err": done.stderr.decode(errors="replace"),
    }


def lock(peer: Peer, path: str) -> None:
    """Held until `unlock`, or until the session ends."""
    peer.held.enter_context(files.locked(path))
    peer.holding = True


def unlock(peer: Peer) -> None:
    peer.held.close()
    peer.holding = False


def write(peer: Peer, path: str, mode: int = 0o666, replace: bool = True) -> None:
    files.write(path, peer.body, mode, replace)


def read_tail(path: str, limit: int) -> str | None:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
            return file.read(limit).decode(errors="replace")
    except FileNotFoundError:
        return None


def make_folders(paths: list[str]) -> None:
    for path in paths:
        os.makedirs(path, exist_ok=True)


def missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def names(folder: str) -> list[str]:
    return sorted(files.names(folder))


def remove(path: str) -> None:
    files.remove(path)


def move(source: str, target: str, paths: list[str]) -> None:
    """Move `paths` from one folder to the same places in another."""
    import shutil

    for path in paths:
        if os.path.lexists(old := os.path.join(source, path)):
            files.remove(new := os.path.join(target, path))
            os.makedirs(os.path.dirname(new), exist_ok=True)
            shutil.move(old, new)


def remove_empty_folders(folder: str, pattern: str) -> None:
    """Those under `folder` whose name matches."""
    import re

    for parent, folders, _ in os.walk(folder):
        for name in folders:
            if re.search(pattern, name):
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(parent, name))


def copy(pairs: list[list[str]], older_than: str | None = None) -> None:
    """Copies, never links: the target is the program's to overwrite. `older_than` hides them from `written.survey`."""
    import shutil

    for source, target in pairs:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copyfile(source, temporary := files.temporary_name(target))
        if older_than:
            os.utime(temporary, (os.stat(temporary).st_atime, os.stat(older_than).st_mtime - 60))
        os.replace(temporary, target)


def survey(folder: str) -> dict[str, list[int]]:
    """Size, mtime, ctime and mode of each file under `folder`."""
    return {
        name: [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode]
        for name, status in files.walk(folder)
    }


def sha256(path: str) -> str:
    return files.sha256_of(path)


def send_file(peer: Peer, path: str, offset: int) -> str | None:
    """Stream a file as far as it now goes. Returns the hash of what was sent, or None if the file is gone."""
    digest = hashlib.sha256()
    with contextlib.suppress(FileNotFoundError), open(path, "rb", 0) as file:
        left = os.fstat(file.fileno()).st_size - file.seek(offset)
        while left > 0 and (chunk := file.read(min(left, files.CHUNK))):
            left -= len(chunk)
            digest.update(chunk)
            peer.send(None, chunk)
        return digest.hexdigest()
    return None
