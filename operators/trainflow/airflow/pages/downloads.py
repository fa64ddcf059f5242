"""A run's stored files, streamed and checked against their hashes on the way."""

import io
import itertools
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response, StreamingResponse

from trainflow.admin.fetching import Offer, Part, offer_of, verified
from trainflow.agent.protocol.layout import CODE_ARCHIVE
from trainflow.airflow.pages.access import Visiting, Visitor
from trainflow.airflow.pages.responses import HEADERS
from trainflow.airflow.pages.stores import NamedRun
from trainflow.artifacts.checkpoints import as_source
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps.promote import candidate

router = APIRouter()


def _hashes(run: Run, record: Record) -> dict[str, str | None]:
    saves = ((save.label, file) for save in record.checkpoints for file in as_source(save, run.store, "").files)
    return {
        **{f"checkpoints/{label}/{file.path}": file.sha256 for label, file in saves},
        **{f"outputs/{name}": sha256 for name, sha256 in record.outputs.items()},
        **{f"files/{name}": sha256 for name, sha256 in record.files.items()},
        **({CODE_ARCHIVE: record.code.sha256} if record.code else {}),
    }


def _right_to_read(path: str) -> str:
    """The record and the report hold a failed rank's last lines."""
    if posixpath.basename(path) == posixpath.basename(CODE_ARCHIVE) or path == "model.json":
        return "read the code"
    return "read the logs" if path.startswith("logs/") or path in ("run.json", "report.html") else "see the runs"


def stored_files(run: Run, record: Record, visitor: Visitor) -> dict[str, int]:
    """With their sizes. A copy that is still being made is left out."""
    hashes = _hashes(run, record)

    def is_whole(path: str) -> bool:
        return path in hashes or not (path.startswith(("checkpoints/", "outputs/", "files/")) or "/." in f"/{path}")

    found = sorted(run.store.sizes(run.path).items())
    return {path: size for path, size in found if is_whole(path) and visitor.may(_right_to_read(path), run.model)}


@router.get("/runs/{model}/{run_id}/files/{path:path}")
def one_file(run: NamedRun, path: str, visitor: Visiting) -> Response:
    visitor.require(_right_to_read(path), run.model)
    record = run.read()
    if (size := stored_files(run, record, visitor).get(path)) is None:
        raise HTTPException(404, f"Run {run.id} has no stored file {path}.")
    chunks = verified(
        run.store.chunks(f"{run.path}/{path}"), _hashes(run, record).get(path), run.store.url(f"{run.path}/{path}")
    )
    # These change while a run goes on, so the size may be out of date.
    return _download(chunks, posixpath.basename(path), size if "/" in path else None)


@router.get("/runs/{model}/{run_id}/get")
def weights(run: NamedRun, part: Part | None = None) -> Response:
    """What `trainflow get` copies: one file as it is, and several as a zip archive."""
    offer = offer_of(run := candidate(run), part)
    if len(offer.names) > 1:
        return _download(_zipped(offer), f"{run.id}.zip")
    (name,) = offer.names
    return _download(offer.read(name), posixpath.basename(name), offer.sizes.get(name))


def _download(chunks: Iterator[bytes], name: str, size: int | None = None) -> Response:
    """A later error only ends the stream. The browser then misses a part of `size`, and a zip archive its index."""
    first = next(filter(None, chunks), b"")  # An error up to here can still be a page.
    headers = HEADERS | ({} if size is None else {"Content-Length": str(size)})
    # Airflow would otherwise compress it, at a tenth of the network's speed.
    headers |= {"Content-Encoding": "identity", "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return StreamingResponse(itertools.chain([first], chunks), media_type="application/octet-stream", headers=headers)


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self.written: list[bytes] = []

    def write(self, data: Any) -> int:
        self.written.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        data, self.written = b"".join(self.written), []
        return data


def _zipped(offer: Offer) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name in offer.names:
            with archive.open(name, "w", force_zip64=True) as entry:
                for chunk in offer.read(name):
                    entry.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
