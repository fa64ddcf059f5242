"""Scalars in TensorBoard's event files: checksummed records, each a protobuf message."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO

from trainflow.agent.checkpoints.reading.protobufs import fields
from trainflow.agent.curves.reader import Reader

_LARGEST = 1 << 14
"""A longer record is an image or a graph, and is passed over."""
# The numbers of the fields of Event, of Summary.Value and of TensorProto.
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_TYPE, _SHAPE, _CONTENT, _FLOATS, _DOUBLES = 1, 2, 4, 5, 6
_FLOAT, _DOUBLE = 1, 2


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC_TABLE = list(map(_crc_of_byte, range(256)))


def checksum(data: bytes) -> bytes:
    """CRC-32C, which the standard library lacks, rotated and shifted as TFRecord stores it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)


class Events(Reader):
    def read(self, file: BinaryIO) -> None:
        """Stops at a record that is not whole yet. One that is damaged is tried again next time."""
        size = os.fstat(file.fileno()).st_size
        self.notes.pop("problem", None)
        try:
            while len(head := file.read(12)) == 12:
                (length,) = struct.unpack("<Q", _checked(head))
                if (end := self.offset + 12 + length + 4) > size:
                    break
                if length <= _LARGEST:
                    self._add_event(_checked(file.read(length + 4)))
                self.offset = file.seek(end)
        except (ValueError, LookupError, TypeError, struct.error):
            self.complain(f"the record at byte {self.offset} is damaged")

    def _add_event(self, record: bytes) -> None:
        event = dict(fields(record))
        for _, message in fields(event.get(_SUMMARY, b"")):
            value = dict(fields(message))
            if (scalar := _scalar(value)) is not None:
                self.add(value.get(_TAG, b"").decode(errors="replace"), float(event.get(_STEP, 0)), scalar)


def _checked(data: bytes) -> bytes:
    if checksum(data[:-4]) != data[-4:]:
        raise ValueError
    return data[:-4]


def _scalar(value: dict[int, bytes]) -> float | None:
    """PyTorch writes a simple value, and TensorFlow 2 a tensor with no dimensions."""
    raw = value.get(_SIMPLE_VALUE)
    tensor = dict(fields(value.get(_TENSOR, b"")))
    if tensor.get(_TYPE) in (_FLOAT, _DOUBLE) and not tensor.get(_SHAPE):
        raw = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES)
    if raw and len(raw) == 4:  # Without the digits that only the conversion from 32 bits adds.
        return float(f"{struct.unpack('<f', raw)[0]:.7g}")
    return struct.unpack("<d", raw)[0] if raw and len(raw) == 8 else None
