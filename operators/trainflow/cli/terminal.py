"""What the commands print. Results go to standard output; messages and progress to standard error."""

import functools
import json
import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainflow.events import log

if TYPE_CHECKING:
    from rich.console import Console

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


@functools.cache
def console(errors: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=errors, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(message: str) -> None:
    print(message, file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Never wrapped or cut, so that an id or a path can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


class Display:
    """Shows a run's events: steps, messages, the program's output, and one line of progress that redraws."""

    def __init__(self, to_errors: bool) -> None:
        self.console = console(to_errors)
        self.step = ""
        self.shown_step = ""
        self.redrawing = False

    def show(self, kind: str, level: int, text: str) -> None:
        if kind == "step":
            self.step = text
            return
        if self.redrawing:
            self.console.file.write("\r\033[K")
        if self.step != self.shown_step:
            self.console.print(self.step, style="bold blue")
            self.shown_step = self.step
        self.redrawing = kind == "progress" and self.console.is_terminal
        indented = "  " + text.replace("\n", "\n  ") if self.step else text
        if kind == "output" or self.redrawing:
            self.console.file.write(indented[: self.console.width - 1] if self.redrawing else indented + "\n")
            self.console.file.flush()
        else:
            self.console.print(indented, style="yellow" if level >= logging.WARNING else "dim")


class _ToTerminal(logging.Handler):
    @functools.cached_property
    def display(self) -> Display:
        return Display(to_errors=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.display.show(getattr(record, "kind", ""), record.levelno, record.getMessage())


def show_messages() -> None:
    log.addHandler(_ToTerminal())
    log.setLevel(logging.INFO)
    log.propagate = False
