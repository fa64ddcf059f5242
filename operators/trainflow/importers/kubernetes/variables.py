"""A container's `env`, and the `$(NAME)` by which Kubernetes lets its values and its command refer to it."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from trainflow.importers.draft import Draft, is_secret
from trainflow.importers.manifest import Fields

_REFERENCE = re.compile(r"\$\$|\$\((\w+)\)")


def read_variables(entries: Iterable[Fields], given: Mapping[str, str], draft: Draft) -> list[Any]:
    """Fills `env` and `secrets`, and returns the entries that only Kubernetes can make.

    The launcher sets the variables in `given`. Those whose value a template can tell have that template there.
    """
    known = {name: template for name, template in given.items() if template}
    left = []
    for entry in entries:
        name, line = entry.required("name"), entry.line()
        if name in given:
            entry.skip("value", "valueFrom")
            draft.note(line, f"{name} is left out: the launcher sets it, as the operator did")
        elif source := entry.value("valueFrom"):
            draft.remove(f"env.{name}")
            left.append({"name": name, "valueFrom": source})
        elif (value := entry.table.get("value")) and is_secret(name, value):
            entry.skip("value")
            draft.secret(name, line)
        elif not (name.isidentifier() and name.isascii()):
            left.append({"name": name, "value": entry.text("value") or ""})
        else:
            known[name] = _expanded(entry.text("value") or "", known, line, draft)
            draft.set(f"env.{name}", known[name], line)
    return left


def _expanded(value: str, known: dict[str, str], line: int, draft: Draft) -> str:
    """Kubernetes replaces $(NAME) by an earlier variable, and $$ by $."""

    def expand(match: re.Match[str]) -> str:
        if match[1] and match[1] not in known:
            draft.note(line, f"{match[0]} is not expanded in 'env'; export this variable in 'setup' instead")
        return known.get(match[1], match[0]) if match[1] else "$"

    return _REFERENCE.sub(expand, value) if _REFERENCE.search(value) else value


def as_script(words: Iterable[str], variables: Collection[str]) -> str:
    """A shell line that gives a program these words, with the references to `variables` expanded."""
    return " ".join(_quoted(word, variables) for word in words)


def _quoted(word: str, variables: Collection[str]) -> str:
    def mark(match: re.Match[str]) -> str:
        return f"\0{match[1]}\0" if match[1] in variables else match[0] if match[1] else "$"

    if re.fullmatch(r"[\w=./:-]*\{\{ [\w.]+ \}\}[\w=./:-]*", word):  # A template quotes its own value.
        return word
    pieces = _REFERENCE.sub(mark, word).split("\0")
    quoted = (f'"${piece}"' if index % 2 else shlex.quote(piece) for index, piece in enumerate(pieces) if piece)
    return "".join(quoted) or "''"
