"""Reads just enough of a checkpoint file to tell whether it is whole."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import struct
import zipfile
from typing import IO, Any, Callable, Iterator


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
    if not data.endswith(b"b."):  # BUILD and STOP. A dot alone would also end a cut through a dotted name.
        return []
    return sorted({name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", data)})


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


def _varint(file: IO[bytes]) -> int:
    value = shift = 0
    while (byte := file.read(1)[0]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift


def _table(file: IO[bytes], size: int) -> dict[str, int] | bool:
    """A TensorFlow index is a LevelDB table, which ends in a fixed number. It says how long each shard must be."""
    file.seek(-8, os.SEEK_END)
    if file.read(8) != struct.pack("<Q", 0xDB4775248B80FB57):
        return False
    ends: dict[str, int] = {}
    with contextlib.suppress(OSError, ValueError, LookupError, struct.error):  # Then the sizes are not known.
        file.seek(-48, os.SEEK_END)
        _, _, *index = (_varint(file) for _ in range(4))
        entries = [entry for handle in _block(file, *index) for entry in _block(file, _varint(handle), _varint(handle))]
        for fields in map(_numbers, entries[1:]):  # The first is a header.
            shard, offset, length = (fields.get(number, 0) for number in (3, 4, 5))
            ends[str(shard)] = max(ends.get(str(shard), 0), offset + length)
    return ends or True


def _block(file: IO[bytes], offset: int, size: int) -> Iterator[IO[bytes]]:
    """The values in one block of a LevelDB table."""
    file.seek(offset)
    data = file.read(min(size, 64 << 20))
    if file.read(1) != b"\0":
        raise ValueError("compressed")
    block, end = io.BytesIO(data), size - 4 - 4 * struct.unpack("<I", data[-4:])[0]
    while block.tell() < end:
        _, key, value = (_varint(block) for _ in range(3))
        yield io.BytesIO(block.read(key + value)[key:])


def _numbers(message: IO[bytes]) -> dict[int, int]:
    """A protobuf message's whole numbers, by field."""
    found = {}
    while tag := message.read(1):
        if tag[0] & 7 == 0:
            found[tag[0] >> 3] = _varint(message)
        else:
            message.read(_varint(message) if tag[0] & 7 == 2 else 4)
    return found


def _records(file: IO[bytes], size: int) -> bool:
    """A MindSpore checkpoint is a row of protobuf records, perhaps followed by a CRC."""
    while (tag := file.read(1)) == b"\x0a":
        file.seek(_varint(file), os.SEEK_CUR)
    return 0 < size == file.tell() if not tag else tag + file.read(6) == b"crc_num" and size == file.tell() + 10


def _text(file: IO[bytes], size: int) -> str:
    return file.read(4096).decode(errors="replace").strip()


_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    struct.error,
    zipfile.BadZipFile,
)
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
        except _UNREADABLE:
            found[path] = False
    return found
