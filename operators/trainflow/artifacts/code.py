"""Packs code into a reproducible model.zip: the same files always give the same bytes."""

import contextlib
import functools
import hashlib
import io
import os
import re
import stat
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pathspec
from pydantic import BaseModel

from trainflow.artifacts.sources.local import unreadable
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import human_size
from trainflow.spec.hiding import hide
from trainflow.spec.keys.inputs import Code

_NEVER_PACKED = pathspec.GitIgnoreSpec.from_lines(
    [".git", "__pycache__/", "*.pyc", ".DS_Store", ".venv/", ".ipynb_checkpoints/"]
)
_PRIVATE_NAMES = pathspec.GitIgnoreSpec.from_lines(
    [".env", ".env.*", "*.env", "!.env.example", "!.env.sample", ".netrc", ".pypirc", "*.p12", "*.pfx", "*.ppk"]
)
# The header and a line of key, so that source code which only mentions the header is kept.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\\[rn]|\s)+(Proc-Type:|[A-Za-z0-9+/]{20})")
# Git exits with 128 whatever went wrong, so its words, and those of curl and ssh, have to tell.
_PASSING = re.compile(
    r"returned error: (408|429|50[0234])|Could not resolve|Failed to connect|timed out|early EOF|Empty reply"
    r"|Connection (refused|reset)|Network is unreachable|No route to host|transfer closed"
)


class Packaged(BaseModel):
    """A code package on a cluster."""

    sha256: str
    git_commit: str | None = None
    dirty: bool = False
    bytes: int = 0
    files: int = 0
    tree: str = ""


class Package(NamedTuple):
    data: bytes
    summary: Packaged


def build_package(code: Code) -> Package:
    with _checkout(code) as folder:
        names = list_code(folder, code)
        _check_size(folder, names, code.max_size)
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in names:
                _add(archive, folder, name)
            count = len(archive.namelist())
        if not count:
            raise TrainflowError(
                f"{hide(code.git or str(folder))} holds no files to package; check 'exclude' and .gitignore"
            )
        commit = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
        dirty = bool(_git(folder, "status", "--porcelain", "--", "."))
    data = buffer.getvalue()
    sha256 = hashlib.sha256(data).hexdigest()
    return Package(data, Packaged(sha256=sha256, git_commit=commit, dirty=dirty, bytes=len(data), files=count))


def list_code(folder: Path, code: Code) -> list[str]:
    """What is in `folder` and neither ignored nor excluded."""
    if not folder.is_dir():
        raise TrainflowError(f"{folder} is not a folder; 'code' names the folder that holds the training program")
    excluded = pathspec.GitIgnoreSpec.from_lines(code.exclude)
    names = (name for name in _unignored(folder) if not _NEVER_PACKED.match_file(name))
    return sorted(name for name in names if not excluded.match_file(name))


def _unignored(folder: Path) -> Iterator[str]:
    """Asks git if it can, since git knows tracked files and the ignore rules of parent folders and of the user."""
    listed = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not listed:
        yield from _walk(folder, "", [])
        return
    for name in set(filter(None, listed.split("\0"))):
        if (folder / name).is_dir():  # A submodule, a nested repository or a link.
            inside = () if _links_back(folder / name) else _unignored(folder / name)
            yield from (f"{name.rstrip('/')}/{inner}" for inner in inside)
        elif os.path.lexists(folder / name):
            yield name


def _walk(folder: Path, prefix: str, ignores: list[tuple[str, pathspec.GitIgnoreSpec]]) -> Iterator[str]:
    here = folder / prefix
    if (here / ".gitignore").is_file():
        lines = (here / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
        ignores = [(prefix, pathspec.GitIgnoreSpec.from_lines(lines)), *ignores]
    for entry in here.iterdir():
        name = prefix + entry.name + ("/" if entry.is_dir() else "")
        answers = (spec.check_file(name.removeprefix(base)).include for base, spec in ignores)
        if next((answer for answer in answers if answer is not None), False) or _NEVER_PACKED.match_file(name):
            continue
        if not entry.is_dir():
            yield name
        elif not _links_back(entry):
            yield from _walk(folder, name, ignores)


def _links_back(path: Path) -> bool:
    above = (*path.parents, *path.parent.resolve().parents)
    loops = any(folder.resolve() == path.resolve() for folder in above)
    if loops:
        log.warning("left out of the package: %s links back to a folder that holds it", path)
    return loops


def _check_size(folder: Path, names: list[str], limit: int) -> None:
    sizes = sorted(((folder / name).stat().st_size, name) for name in names if (folder / name).is_file())
    if (total := sum(size for size, _ in sizes)) > limit:
        largest = ", ".join(f"{name} ({human_size(size)})" for size, name in sizes[:-6:-1])
        raise TrainflowError(
            f"the code is {human_size(total)}, over the limit of {human_size(limit)}. The largest files: {largest}. "
            "List them in code.exclude and stage them as 'data', or raise code.max_size"
        )


def _add(archive: zipfile.ZipFile, folder: Path, name: str) -> None:
    """A link is packed as the file that it points to, since its target may not exist on the cluster."""
    path = folder / name
    if not path.is_file():
        log.warning("left out of the package: %s is a broken link or a special file", name)
        return
    try:
        data = path.read_bytes()
        name.encode()
    except (OSError, UnicodeError) as error:
        raise unreadable(error, f"cannot pack {str(path)!r}: {error}; fix it, or list it in code.exclude") from None
    if _PRIVATE_NAMES.match_file(name) or _PRIVATE_NAMES.match_file(path.resolve().name) or _PRIVATE_KEY.search(data):
        log.warning("left out of the package: %s may hold secrets; pass them through 'secrets'", name)
        return
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFREG | (0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)) << 16
    # Stored, not compressed: compressed bytes differ between builds of zlib.
    archive.writestr(entry, data)


@contextlib.contextmanager
def _checkout(code: Code) -> Iterator[Path]:
    if not code.git:
        yield Path(code.path or "")
        return
    ref, shown = code.ref or "HEAD", hide(code.git)
    with tempfile.TemporaryDirectory(prefix="trainflow-") as temporary:
        git = functools.partial(_run_git, Path(temporary))
        git("init", "--quiet")
        git("remote", "add", "origin", "--", code.git)
        # Only a branch, a tag or a full hash can be fetched alone, and a plain web server cannot cut its history.
        for what in (["--depth=1", "origin", ref], ["origin", ref], ["--tags", "origin"]):
            fetched = git("fetch", *what)
            if not fetched.returncode or _PASSING.search(fetched.stderr):
                break
        ref = "FETCH_HEAD" if what[0] != "--tags" else ref
        if fetched.returncode:
            reason = fetched.stderr.strip().partition("\n")[0]
            raise _failure(fetched, f"cannot fetch {shown}: {reason}; check the address and Airflow's access to it")
        if git("checkout", "--quiet", "--detach", ref).returncode:
            raise TrainflowError(f"{shown} has no branch, tag or commit '{ref}'; check code.ref")
        updated = git("submodule", "update", "--init", "--recursive")
        if updated.returncode:
            raise _failure(updated, f"cannot fetch the submodules of {shown}: {updated.stderr.strip()}")
        folder = Path(temporary, code.path or "").resolve()
        if not (folder.is_dir() and folder.is_relative_to(Path(temporary).resolve())):
            raise TrainflowError(f"{shown} has no folder '{code.path}' at {code.ref or 'HEAD'}; check code.path")
        yield folder


def _failure(done: subprocess.CompletedProcess[str], message: str) -> TrainflowError:
    return (Unreachable if _PASSING.search(done.stderr) else TrainflowError)(hide(message))


def _run_git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
    try:
        return subprocess.run(
            ["git", "-C", str(folder), *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            start_new_session=True,
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(arguments, 127, "", "git is not installed")


def _git(folder: Path, *arguments: str) -> str | None:
    done = _run_git(folder, *arguments)
    return None if done.returncode else done.stdout.rstrip("\n")
