"""Reads just enough of a checkpoint file to tell whether it is whole."""

from __future__ import annotations

import json
import os
import re
import struct
import zipfile
from typing import IO, Any, Callable


def _zip(file: IO[bytes], size: int) -> bool:
    # Looked for at the very end: zipfile alone would accept a directory that lies inside cut-off tensor data.
    file.seek(-22, os.SEEK_END)
    return file.read(4) == b"PK\x05\x06" and bool(zipfile.ZipFile(file).namelist())


def _zips(file: IO[bytes], size: int) -> bool:
    """A torch.distributed shard is a row of zip files, unless it is empty or was saved in another encoding."""
    if file.read(4) != b"PK\x03\x04":
        return True
    file.seek(-22, os.SEEK_END)
    return file.read(4) == b"PK\x05\x06"


def _shard_names(file: IO[bytes], size: int) -> list[str]:
    """The files that torch.distributed's metadata names. It is a pickle, which is never run here."""
    data = file.read()
    return sorted({name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", data)}) if data.endswith(b".") else []


def _ckpt(file: IO[bytes], size: int) -> str | bool:
    """Lightning and MindSpore share this suffix."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    return (_zip(file, size) and "torch") if is_zip else (_records(file, size) and "mindspore")


def _safetensors(file: IO[bytes], size: int) -> bool:
    (length,) = struct.unpack("<Q", file.read(8))
    if length > min(size, 100 << 20):
        return False
    header = json.loads(file.read(length))
    end = max((tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"), default=0)
    return bool(size == 8 + length + end)


def _json(file: IO[bytes], size: int) -> bool:
    json.load(file)
    return True


def _table(file: IO[bytes], size: int) -> bool:
    """A TensorFlow index is a LevelDB table, which ends in a fixed number."""
    file.seek(-8, os.SEEK_END)
    return file.read(8) == struct.pack("<Q", 0xDB4775248B80FB57)


def _records(file: IO[bytes], size: int) -> bool:
    """A MindSpore checkpoint is a row of protobuf records, perhaps followed by a CRC."""
    while (tag := file.read(1)) == b"\x0a":
        length = shift = 0
        while True:
            byte = file.read(1)[0]
            length |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        file.seek(length, os.SEEK_CUR)
    return 0 < size == file.tell() if not tag else tag + file.read(6) == b"crc_num" and size == file.tell() + 10


def _text(file: IO[bytes], size: int) -> str:
    return file.read(4096).decode(errors="replace").strip()


_PROBES: dict[str, Callable[[IO[bytes], int], Any]] = {
    "zip": _zip,
    "safetensors": _safetensors,
    "json": _json,
    "table": _table,
    "zips": _zips,
    "shard_names": _shard_names,
    "ckpt": _ckpt,
    "text": _text,
}


def probe(folder: str, wanted: dict[str, str]) -> dict[str, Any]:
    """For each path, what the named probe says of it; False if it cannot be read that way."""
    found: dict[str, Any] = {}
    for path, kind in wanted.items():
        try:
            with open(os.path.join(folder, path), "rb") as file:
                found[path] = _PROBES[kind](file, os.fstat(file.fileno()).st_size)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error, zipfile.BadZipFile):
            found[path] = False
    return found
