"""The bar of ``run_many(progress=True)``.

tqdm formats it, but we draw it ourselves, since it shares stderr with the output of the runs. On a
terminal, the batch hides the bar while it passes output on or calls the user's code. Anywhere else,
as in the log of a CI job, the bar is an ordinary line that is printed now and then.
"""

import shutil
import sys
import time

from cuprum._io.sinks import SharedOutput
from cuprum._options.destinations import identity_of

_SECONDS_APART = 2
"""How often at most the bar is printed as a line."""


class ProgressBar:
    def __init__(self, total: int, shared: SharedOutput) -> None:
        """``total`` is 0 if the number of targets is not known."""
        try:
            from tqdm import tqdm
        except ImportError:
            raise ImportError("progress=True needs tqdm: pip install tqdm") from None
        self._format, self._total, self._open_lines = tqdm.format_meter, total, shared.open_lines
        self._began = self._shown_at = time.monotonic()
        self._done = 0
        """The count of ended runs that was last shown."""
        self._width = 0
        """How many columns the bar takes on the terminal, or 0 if it is hidden."""

    def hide(self) -> None:
        if self._width:
            print(end=f"\r{' ' * self._width}\r", file=sys.stderr, flush=True)
            self._width = 0

    def show(self, done: int, *, is_last: bool = False) -> None:
        self.hide()
        now, stream, is_terminal = time.monotonic(), identity_of(sys.stderr), sys.stderr.isatty()
        has_news = done != self._done and (is_terminal or now > self._shown_at + _SECONDS_APART)
        # Only news is worth ending another's unfinished line for, such as a row of dots.
        if is_last or has_news or (is_terminal and stream not in self._open_lines):
            columns = shutil.get_terminal_size().columns - 1
            plain = not (sys.stderr.encoding or "").lower().startswith("utf")
            bar = self._format(done, self._total, now - self._began, columns, "", plain, "run")
            self._done, self._shown_at = done, now
            self._width = len(bar) if is_terminal and not is_last else 0
            start = "" if self._open_lines.pop(stream, None) is None else "\n"
            print(start + bar, end="" if self._width else "\n", file=sys.stderr, flush=True)
