"""Lists the files that a run's program wrote, each with its place in the order of writing."""

from __future__ import annotations

import contextlib
import os
import re
import zipfile
from typing import Iterator

from trainflow.agent import files
from trainflow.agent.protocol.documents import JournalFile
from trainflow.agent.protocol.layout import LONG_AGO, RunFolder
from trainflow.agent.protocol.replies import Stamp
from trainflow.agent.protocol.requests import SCAN, request

BY_SETUP = -1
BULK = re.compile(
    r"\.(png|jpe?g|gif|webp|tiff?|svg|wav|flac|mp[34]|parquet|arrow|tfrecord|log)$|tfevents", re.IGNORECASE
)
"""Files that may come by the million or change every second, and say nothing about a checkpoint."""

_NOT_OUTPUT = re.compile(
    r"__pycache__|\.git|\.cache|\.nfs\w+|site-packages|node_modules|.+\.egg-info|(models|datasets)--.+"
    r"|\.env|\.netrc|\.git-credentials|\.ssh|\.aws"
)
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_HUB_RECORDS = ".cache/huggingface/download"


def identity(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def walk(run: RunFolder, folder: str, only_saves: bool = False) -> Iterator[tuple[str, os.stat_result]]:
    """Leaves out trainflow's own files, caches, installed packages, downloads from the Hub and credentials."""
    own = run.bookkeeping
    downloads: list[str] = []
    links: list[str] = []

    def skip(entry: os.DirEntry[str]) -> bool:
        if entry.path in own or _NOT_OUTPUT.fullmatch(entry.name):
            return True
        if entry.is_dir(follow_symlinks=False):
            if os.path.isdir(os.path.join(entry.path, _HUB_RECORDS)):
                downloads.append(entry.path)
            is_top = os.path.dirname(entry.path) == run.path
            return not is_top and any(os.path.exists(os.path.join(entry.path, sign)) for sign in _ENVIRONMENT_SIGNS)
        if only_saves:
            return entry.is_symlink() or bool(BULK.search(entry.name))
        if re.search("best|final", entry.name, re.IGNORECASE) and entry.is_dir():
            links.append(entry.path)
        return any(_is_as_downloaded(entry, top) for top in downloads if entry.path.startswith(f"{top}/"))

    found = list(files.walk(folder, skip=skip))
    # A link called best may be the only sign of which folder holds the best model.
    for link in list(links):
        found += files.walk(link, f"{os.path.relpath(link, folder)}/", skip)
    return ((name, status) for name, status in found if status.st_mtime != LONG_AGO)


def _is_as_downloaded(entry: os.DirEntry[str], top: str) -> bool:
    record = os.path.join(top, _HUB_RECORDS, f"{os.path.relpath(entry.path, top)}.metadata")
    return os.path.exists(record) and os.stat(record).st_mtime >= entry.stat().st_mtime


@request(SCAN)
def survey(run_folder: str, folder: str) -> dict[str, Stamp]:
    """The run's files under `folder`: those that an agent saw appear, and others that are newer than the run."""
    run = RunFolder(run_folder)
    began = os.stat(run.marker).st_mtime if files.exists(run.marker) else float("-inf")
    journals, packed = _journals(run), packed_sizes(run)
    seen = {
        key: (number, seconds, journal["replaced"].get(key, 0))
        for number, journal in journals
        for key, seconds in journal["files"].items()
    }
    # Outside the run's folder, other runs may have written between two attempts.
    spans = [] if f"{folder}/".startswith(f"{run.path}/") else _spans(run)
    found = {}
    for name, status in walk(run, folder):
        path = os.path.join(folder, name)
        place = seen.get(identity(status))
        if not place:
            top, _, inside = path[len(run.path) + 1 :].partition("/")
            if status.st_mtime < began or (top.startswith("code-") and packed.get(inside) == status.st_size):
                continue
            if spans and not any(start <= status.st_mtime <= end for start, end in spans):
                continue
            place = (*_place_by_time(journals, status.st_mtime), 0)
        if place[0] != BY_SETUP or path.startswith(f"{run.output}/"):
            found[name] = Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode, *place)
    return found


def _journals(run: RunFolder) -> list[tuple[int, JournalFile]]:
    journals = []
    for number in sorted(int(name) for name in files.names(run.attempts) if name.isdigit()):
        if journal := files.read_json(run.attempt(number).journal):
            journals.append((number, journal))
    return journals


def _spans(run: RunFolder) -> list[tuple[float, float]]:
    """From each job's submission to its end. A time that was lost leaves that side open."""

    def time_of(path: str, otherwise: float) -> float:
        return os.stat(path).st_mtime if files.exists(path) else otherwise

    last = max((int(name) for name in files.names(run.attempts) if name.isdigit()), default=0)
    jobs = [run.attempt(number + 1) for number in range(last) if not files.exists(run.attempt(number).report)]
    return [(time_of(each.launch, float("-inf")), time_of(each.ended, float("inf"))) for each in jobs]


def packed_sizes(run: RunFolder) -> dict[str, int]:
    """The size of each file of the code package."""
    with contextlib.suppress(FileNotFoundError), zipfile.ZipFile(run.code_archive) as archive:
        return {entry.filename: entry.file_size for entry in archive.infolist()}
    return {}


def _place_by_time(journals: list[tuple[int, JournalFile]], modified: float) -> tuple[int, float]:
    """For a file that no agent noted, as when one was killed. If it is part of a save, it came after the last look."""
    for number, journal in reversed(journals):
        if modified >= journal["started"]:
            return number, max(modified - journal["started"], journal["looked"])
        if modified > journal["opened"]:
            return BY_SETUP, 0
    return 0, modified
