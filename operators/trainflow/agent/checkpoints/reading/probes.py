"""Reads just enough of a file to tell what kind it is, and whether it is whole. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import re
import struct
import zipfile
import zlib
from typing import IO, Callable

from trainflow.agent.checkpoints.reading import pickles, protobufs
from trainflow.agent.protocol.replies import Probe
from trainflow.agent.protocol.requests import SCAN, request

UNREADABLE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, MemoryError, RuntimeError, EOFError),
    *(OSError, struct.error, zipfile.BadZipFile, zlib.error),
)

_MOST_PARSED = 32 << 20
_OLD_TORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_HDF5 = b"\x89HDF\r\n\x1a\n"
# For each tag from 0xC4: how many bytes hold its length, and how many more it has in any case.
_MSGPACK_LENGTHS = dict(
    enumerate(
        [(1, 0), (2, 0), (4, 0), (1, 1), (2, 1), (4, 1)]
        + [(0, fixed) for fixed in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17)]
        + [(1, 0), (2, 0), (4, 0)],
        0xC4,
    )
)
_BINARY = re.compile(r"\.(bin|pkl|pickle|joblib|h5|hdf5|np[yz]|zip|tar|nemo|msgpack|pdparams|pdopt|pb|onnx|gguf)$")
_NEVER_FOREIGN = re.compile(r"\.(pt|pth|pth\.tar|ckpt|keras)$")


_Reader = Callable[[IO[bytes], int], Probe]


@request(SCAN)
def probe(folder: str, names: list[str]) -> dict[str, Probe]:
    found = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError, PermissionError), open(os.path.join(folder, name), "rb") as file:
            found[name] = _probe(name, file)
    return found


def _probe(name: str, file: IO[bytes]) -> Probe:
    head, size = file.read(512), os.fstat(file.fileno()).st_size
    kind, reader = _by_name(name) or _by_content(name, head)
    if not reader:
        return Probe(whole=not (_is_too_short(name, head) or _NEVER_FOREIGN.search(name)))
    file.seek(0)
    try:
        return reader(file, size)._replace(kind=kind)
    except UNREADABLE:
        return Probe(kind, whole=False)


def _is_too_short(name: str, head: bytes) -> bool:
    """Whether a binary file is too short to show its kind."""
    begins_as_one = len(head) == 1 and head >= b"\x80"
    begins_as_one |= any(magic.startswith(head) for magic in (b"PK\x03\x04", _HDF5, b"\x93NUMPY"))
    return bool(_BINARY.search(name)) and (begins_as_one or (name.endswith(".nemo") and len(head) < 512))


def _by_name(name: str) -> tuple[str, _Reader] | None:
    return next(((kind, reader) for pattern, kind, reader in _NAMED if re.search(pattern, name)), None)


def _by_content(name: str, head: bytes) -> tuple[str, _Reader | None]:
    if head.startswith(b"PK\x03\x04"):
        return ("torch", _torch) if b"/data.pkl" in head[:300] else ("zip", _zip)
    if re.match(b"\x80[\x02-\x05]", head):
        if _OLD_TORCH in head[:32]:
            return "torch", _old_torch
        if _BINARY.search(name) or _NEVER_FOREIGN.search(name):  # Two bytes alone could match by chance.
            return "pickle", _pickle
    if head.startswith(_HDF5):
        return "hdf5", _hdf5
    if head.startswith(b"\x93NUMPY"):
        return "numpy", _numpy
    if head[257:262] == b"ustar":
        return "tar", _tar
    if re.match(b"([\x81-\x8f]|\xde..)[\xa1-\xbf]", head, re.DOTALL) and name.endswith((".ckpt", ".msgpack")):
        return "msgpack", _msgpack
    if head.startswith(b"model_checkpoint_path:"):
        return "pointer", _text
    if head.startswith(b"\x0a") and name.endswith(".ckpt"):
        return "mindspore", lambda file, size: Probe(whole=protobufs.mindspore_is_whole(file, size))
    return "", None


def _tail(file: IO[bytes], size: int, length: int) -> bytes:
    file.seek(max(0, size - length))
    return file.read()


def _open_zip(file: IO[bytes], size: int) -> zipfile.ZipFile:
    """zipfile alone would accept the directory of another zip that is inside cut-off tensor data."""
    archive = zipfile.ZipFile(file)
    ends_here = _tail(file, size, 22 + len(archive.comment)).startswith(b"PK\x05\x06")
    if not ends_here or min(entry.header_offset for entry in archive.infolist()):
        raise ValueError("cut short")
    return archive


def _zip(file: IO[bytes], size: int) -> Probe:
    names = _open_zip(file, size).namelist()
    # Keras closes its archive properly even when an error has kept it from adding the weights.
    from_keras = str(file.name).endswith(".keras") and "metadata.json" in names
    return Probe(whole=not from_keras or any(name.startswith("model.weights") for name in names))


def _torch(file: IO[bytes], size: int) -> Probe:
    archive = _open_zip(file, size)
    names = archive.namelist()
    with archive.open(next((name for name in names if name.endswith("/data.pkl")), "")) as entry:
        data = entry.read(_MOST_PARSED)
    # torch.save, too, closes its archive when it is interrupted. Storages are numbered, so look for the next one.
    following = str(sum(bool(re.fullmatch(r"[^/]+/data/[^/]+", name)) for name in names))
    mentioned = b"X" + struct.pack("<I", len(following)) + following.encode() in data
    interrupted = mentioned and len(data) < _MOST_PARSED and following in pickles.read(io.BytesIO(data))[1]
    return Probe(whole=not interrupted, has_optimizer=b"param_groups" in data)


def _old_torch(file: IO[bytes], size: int) -> Probe:
    """Five pickles, then each storage behind its length."""
    for _ in range(3):
        pickles.read(file)
    storages = pickles.read(file)[1].values()
    pickles.read(file)
    end = file.tell()
    file.seek(0)
    return Probe(
        whole=size >= end + sum(8 + storage.length * storage.width for storage in storages),
        has_optimizer=b"param_groups" in file.read(min(end, _MOST_PARSED)),
    )


def _pickle(file: IO[bytes], size: int) -> Probe:
    data = file.read(_MOST_PARSED)
    if size > len(data) or b"joblib" in data:  # joblib puts raw arrays between the opcodes.
        return Probe(whole=_tail(file, size, 1) == b".")
    pickles.read(io.BytesIO(data))
    return Probe()


def _hdf5(file: IO[bytes], size: int) -> Probe:
    """The superblock holds the file's length, which is brought up to date when the file is closed."""
    block = file.read(64)
    if block[8] < 2:
        first, width, is_open = 24 + 4 * block[8], block[13], block[20]
    else:
        first, width, is_open = 12, block[9], block[11]
    length = int.from_bytes(block[first + 2 * width : first + 3 * width], "little")
    return Probe(whole=size == length and not is_open)


def _numpy(file: IO[bytes], size: int) -> Probe:
    length_format = "<H" if file.read(8)[6] == 1 else "<I"
    (length,) = struct.unpack(length_format, file.read(struct.calcsize(length_format)))
    needed, header = file.tell() + length, file.read(min(length, 1 << 16))
    if plain := re.search(rb"'descr': '[<>|][biufc](\d+)'.*'shape': \(([^)]*)\)", header):
        needed += int(plain[1]) * math.prod(map(int, re.findall(rb"\d+", plain[2])))
    return Probe(whole=size >= needed)


def _tar(file: IO[bytes], size: int) -> Probe:
    return Probe(whole=size % 512 == 0 and _tail(file, size, 1024) == bytes(1024))


def _msgpack(file: IO[bytes], size: int) -> Probe:
    """Flax's encoding. Counts the values that are still to come, and steps over each."""
    pending = 1
    while pending:
        (tag,), pending = file.read(1), pending - 1
        if 0x80 <= tag < 0xA0:
            pending += (tag & 15) * (2 if tag < 0x90 else 1)
        elif 0xDC <= tag < 0xE0:
            pending += int.from_bytes(file.read(4 if tag & 1 else 2), "big") * (2 if tag >= 0xDE else 1)
        else:
            counter, fixed = _MSGPACK_LENGTHS.get(tag, (0, tag & 31 if 0xA0 <= tag < 0xC0 else 0))
            end = file.tell() + counter + fixed
            if file.seek(end + int.from_bytes(file.read(counter), "big")) > size:
                return Probe(whole=False)
    return Probe()


def _safetensors(file: IO[bytes], size: int) -> Probe:
    (length,) = struct.unpack("<Q", file.read(8))
    header = json.loads(file.read(min(length, size, 100 << 20)))
    end = max((tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"), default=0)
    return Probe(whole=size == 8 + length + end)


def _json(file: IO[bytes], size: int) -> Probe:
    """Only an error at the very end counts, since programs also save JSON Lines and plain text as *.json."""
    if size > _MOST_PARSED:
        return Probe()
    text = file.read().decode(errors="replace").strip()
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        at_the_end = error.msg.startswith("Unterminated") or not re.search(r"[\s,:\]}]", text[error.pos :])
        return Probe(whole=not (text[:1] in "{[" and at_the_end))
    return Probe()


def _distributed_shard(file: IO[bytes], size: int) -> Probe:
    """Several zip files one after another, unless it is empty or was saved in another encoding."""
    return Probe(whole=file.read(4) != b"PK\x03\x04" or _tail(file, size, 22).startswith(b"PK\x05\x06"))


def _distributed_metadata(file: IO[bytes], size: int) -> Probe:
    """Its value is the shards that it names."""
    data = file.read()
    shards = sorted({name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", data)})
    # This pickle ends with the opcodes BUILD (b) and STOP (.). A file that was cut short may end with a dot too.
    return Probe(whole=data.endswith(b"b."), value=shards)


def _index(file: IO[bytes], size: int) -> Probe:
    """Other programs have files called *.index too, so one that is not TensorFlow's is not judged to be cut short."""
    return Probe(value=protobufs.tensorflow_index(file) if size >= 48 else None)


def _text(file: IO[bytes], size: int) -> Probe:
    return Probe(value=file.read(4096).decode(errors="replace").strip())


def _train_state(file: IO[bytes], size: int) -> Probe:
    """Megatron-Bridge's pointer. Its value is the step, as text like that of other pointers."""
    saved = pickles.TorchFile(_open_zip(file, size))
    return Probe(value=f"{saved.number(saved.entries.get('step')) or 0:.0f}")


_NAMED: tuple[tuple[str, str, _Reader], ...] = (
    (r"\.safetensors$", "safetensors", _safetensors),
    (r"\.json$", "json", _json),
    (r"\.distcp$", "distcp", _distributed_shard),
    (r"(^|/)\.metadata$", "distcp_metadata", _distributed_metadata),
    (r"\.index$", "index", _index),
    (r"(^|/)latest_train_state\.pt$", "pointer", _train_state),
    (r"(^|/)(latest|latest_checkpointed_iteration\.txt|_CHECKPOINT_METADATA)$", "pointer", _text),
)
