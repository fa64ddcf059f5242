"""Just enough of Protocol Buffers to read a message, and to find the end of TensorFlow's and MindSpore's saves."""

from __future__ import annotations

import contextlib
import io
import os
import struct
from typing import IO, Any, Iterator


def _varint(file: IO[bytes]) -> int:
    value = shift = 0
    while (byte := file.read(1)[0]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift


def tensorflow_index(file: IO[bytes]) -> dict[str, int] | None:
    """How long each shard must be, or None if the index is not whole. It is a LevelDB table, with a fixed end."""
    file.seek(-8, os.SEEK_END)
    if file.read(8) != struct.pack("<Q", 0xDB4775248B80FB57):
        return None
    ends: dict[str, int] = {}
    with contextlib.suppress(OSError, ValueError, LookupError, struct.error):  # Then the sizes are not known.
        file.seek(-48, os.SEEK_END)
        _, _, *index = (_varint(file) for _ in range(4))
        entries = [entry for handle in _block(file, *index) for entry in _block(file, _varint(handle), _varint(handle))]
        for entry in entries[1:]:  # The first is a header.
            found = dict(fields(entry.read()))
            shard, offset, length = (found.get(number, 0) for number in (3, 4, 5))
            ends[str(shard)] = max(ends.get(str(shard), 0), offset + length)
    return ends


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


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: a whole number, or else its bytes."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, kind = divmod(_varint(stream), 8)
        yield number, stream.read(_varint(stream) if kind == 2 else 8 if kind == 1 else 4) if kind else _varint(stream)


def mindspore_is_whole(file: IO[bytes], size: int) -> bool:
    """A MindSpore checkpoint is a row of protobuf records, perhaps followed by a CRC."""
    while (tag := file.read(1)) == b"\x0a":
        file.seek(_varint(file), os.SEEK_CUR)
    return 0 < size == file.tell() if not tag else tag + file.read(6) == b"crc_num" and size == file.tell() + 10
