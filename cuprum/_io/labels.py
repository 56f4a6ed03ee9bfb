"""``echo`` for a run that has a label: the label goes before each line.

Other runs may be writing to the same stream, so a line is held back until it is whole. But a row of
dots, or a question, has no end for a long time. So a line that has waited for a second is shown as
far as it has come. That leaves an *open line* on the stream, which any other run ends before it
writes. The unfinished line then starts again below, so that the log still has it in one piece.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cuprum._io.sinks import SharedOutput, Sink
from cuprum._options.destinations import identity_of
from cuprum._options.settings import Settings
from cuprum._results.text import Colours
from cuprum._system.engines import current_engine

_WAIT_FOR_THE_END = 1_000_000_000
"""How many nanoseconds an unfinished line is held back."""
_LONGEST_UNFINISHED = 4096
"""A line that has grown by more than this in that time is data on its way, and not a sign of life
for a person to watch. It waits for its end. Nor do we start a line again if it is this long."""
_LONGEST_LINE = 1 << 20
"""A longer line is echoed in parts, each with the label and a line ending of its own."""

_outside_batches = SharedOutput()
"""The open lines of all other labelled runs. Threads share it without a lock, so if two write at
the same instant, one may continue the other's open line."""


@dataclass(eq=False)
class _CurrentLine:
    """The line that one pipe is in the middle of."""

    shown: str = ""
    held: str = ""
    due: int | None = None
    """When to show ``held``, if the line has not ended by then."""
    colours: Colours = field(default_factory=Colours)


class LabelledSink(Sink):
    def __init__(
        self, writer: Any, settings: Settings, name: str, shared: SharedOutput | None, label: str
    ) -> None:
        super().__init__(writer, settings, name, text=True)
        self._label = label
        self._open_lines = (shared or _outside_batches).open_lines
        self._destination = identity_of(writer)
        self._now = current_engine().now
        self._pipes = defaultdict[int, Any](lambda: (settings.decoder(), _CurrentLine()))

    def put(self, source: int, data: bytes, is_last: bool) -> None:
        decoder, line = self._pipes[source]
        text = line.held + decoder.decode(data, is_last)
        end = text.rfind("\n") + 1
        if is_last or len(text) - end > _LONGEST_LINE:
            end = len(text)
        if end or (is_last and line.shown):
            self._show(line, text[:end].removesuffix("\n") + "\n")
        line.held = text[end:]
        if line.held and line.due is None:
            line.due = self._now() + _WAIT_FOR_THE_END

    def show_overdue_line(self) -> bool:
        """Show an unfinished line whose time has come. Return True if this is to be called again.

        Like ``put``, it needs the sink to be empty.
        """
        current = [line for _, line in self._pipes.values()]
        lines = [line for line in current if 0 < len(line.held) <= _LONGEST_UNFINISHED]
        for line in lines:
            if self._now() >= line.due:
                self._show(line, line.held)
                break
        return bool(lines)

    def _show(self, line: _CurrentLine, text: str) -> None:
        """Write text that continues ``line``: either whole lines, or a part of that one line."""
        owner = self._open_lines.pop(self._destination, None)
        start = "" if owner is line else "\n" * (owner is not None) + self._label
        again = "" if owner is line or len(line.shown) > _LONGEST_UNFINISHED else line.shown
        body = line.colours.confined(again + text)
        self.put_text(start + body[:-1].replace("\n", f"\n{self._label}") + body[-1], "replace")
        if is_open := not text.endswith("\n"):
            self._open_lines[self._destination] = line
        line.shown = (line.shown + text)[: _LONGEST_UNFINISHED + 1] if is_open else ""
        line.held, line.due = "", None
        # We write at once, so that the writes happen in the order that ``_open_lines`` assumes.
        self.push()


def end_open_lines(shared: SharedOutput) -> None:
    """End any labelled line that is open, since the user's own code is about to print."""
    for stream in (sys.stdout, sys.stderr) if shared.open_lines else ():
        if isinstance(shared.open_lines.get(destination := identity_of(stream)), _CurrentLine):
            del shared.open_lines[destination]
            print(file=stream, flush=True)
