"""Reads the structure of a pickle without unpickling it: nothing that it names is imported or called."""

from __future__ import annotations

import io
import pickletools
import struct
import zipfile
from typing import IO, Any, NamedTuple

_FILLS = ("SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD")
_NUMBER_FORMATS = {"Double": "<d", "Float": "<f", "Half": "<e", "BFloat16": "<f", "Long": "<q", "Int": "<i"}
_WIDTHS = {
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int", "QInt32"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}


class Node:
    """Whatever an opcode would have built from `parts`, with the `items` that were put into it afterwards."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self.items: list[Any] = []


class Storage(NamedTuple):
    """The bytes of a PyTorch tensor, which are stored outside the pickle."""

    key: str
    kind: str
    length: int

    @property
    def width(self) -> int:
        return _WIDTHS.get(self.kind, 1)


def read(file: IO[bytes]) -> tuple[Any, dict[str, Storage]]:
    """The next pickle in a file, as plain values and Nodes, and the storages that it refers to.

    Raises ValueError or LookupError if it is cut short or is no pickle.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    storages: dict[str, Storage] = {}
    for opcode, argument, _ in pickletools.genops(file):
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name != "STOP":
            first = _first_operand(opcode, len(stack), marks)
            stack[first:] = [_built(name, argument, stack[first:], storages)] if opcode.stack_after else []
    return stack[-1], storages


def _first_operand(opcode: pickletools.OpcodeInfo, height: int, marks: list[int]) -> int:
    if pickletools.markobject in opcode.stack_before:
        return marks.pop() - opcode.stack_before.index(pickletools.markobject)
    return height - len(opcode.stack_before)


def _built(name: str, argument: Any, operands: list[Any], storages: dict[str, Storage]) -> Any:
    if name in _FILLS:
        if name != "BUILD" and isinstance(operands[0], Node):
            operands[0].items += operands[1:]
        return operands[0]
    if name == "STACK_GLOBAL":
        return " ".join(map(str, operands))
    if name == "BINPERSID" and parts(operands[0])[:1] == ["storage"]:
        _, kind, key, _, length, *_ = parts(operands[0])
        return storages.setdefault(key, Storage(key, str(kind).split()[-1][: -len("Storage")], length))
    return Node(operands) if operands or argument is None else argument


def parts(value: Any) -> list[Any]:
    return value.parts if isinstance(value, Node) else []


def entries(value: Any) -> dict[Any, Any]:
    """What a Node holds, if it stands for a dictionary."""
    return dict(zip(value.items[::2], value.items[1::2])) if isinstance(value, Node) else {}


class TorchFile:
    """The dictionary that torch.save wrote to a zip file."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._folder = archive.namelist()[0].partition("/")[0]
        self.entries = entries(read(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))[0])

    def number(self, value: Any) -> float | None:
        """A plain number, or the first of a tensor."""
        if isinstance(value, (int, float)):
            return value
        arguments = parts(parts(value)[-1]) if parts(value) else []
        storage = arguments[0] if arguments else None
        if not isinstance(storage, Storage):
            return None
        with self._archive.open(f"{self._folder}/data/{storage.key}") as file:
            file.seek(arguments[1] * storage.width)
            data = file.read(storage.width)
        layout = _NUMBER_FORMATS[storage.kind]
        # A bfloat16 is the upper half of a float.
        return float(struct.unpack(layout, data.rjust(struct.calcsize(layout), b"\0"))[0])
