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
    from rich.live import Live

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
    print(*_aligned(rows), sep="\n")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


class Display:
    """Shows a run's events: steps, messages, the program's output, and a line of progress or a table that redraws."""

    def __init__(self, to_errors: bool) -> None:
        self.console = console(to_errors)
        self.step = ""
        self.shown_step = ""
        self.redrawing = False
        self.live: Live | None = None

    def close(self) -> None:
        if self.live:
            self.live.stop()
        self.live = None

    def _show_table(self, rows: list[list[str]]) -> None:
        """As many of the best trials as fit, and all that are running."""
        from rich.live import Live
        from rich.text import Text

        room = max(self.console.height - 4 - sum(row[1] == "running" for row in rows), 2)
        shown = [row for place, row in enumerate(rows) if place < room or row[1] == "running"]
        lines = [*_aligned(shown), *([f"and {len(rows) - len(shown)} more"] if len(shown) < len(rows) else [])]
        if not self.live:
            self.live = Live(console=self.console, auto_refresh=False, transient=True, redirect_stdout=False)
            self.live.start()
        self.live.update(Text("\n".join(f"  {line}"[: self.console.width - 1] for line in lines)), refresh=True)

    def show(self, kind: str, level: int, text: str) -> None:
        if kind == "step":
            self.close()
            self.step = text
            return
        # On a terminal, the table says what the lines about single trials would.
        if kind in ("detail", "trial" if self.console.is_terminal else "table"):
            return
        if self.redrawing:
            self.console.file.write("\r\033[K")
        if self.step != self.shown_step:
            self.console.print(self.step, style="bold blue")
            self.shown_step = self.step
        if kind == "table":
            self._show_table(json.loads(text))
            return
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
