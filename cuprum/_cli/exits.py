"""The exit codes that are our own, which are those of coreutils' ``timeout``."""

import os
import re
from contextlib import suppress

from cuprum._command.display import escape

TIMED_OUT, OUR_ERROR, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127


def complain(message: str, code: int) -> int:
    with suppress(OSError):
        os.write(2, f"cuprum: {escape(_on_one_line(message))}\n".encode())
    return code


def _on_one_line(message: str) -> str:
    """A timeout's message ends with a table of the processes that were running."""
    summary, _, table = message.partition("\n  running | ")
    rows = [re.sub(r"  +", ", ", row.lstrip(" |")) for row in table.split("\n")]
    return f"{summary}; running: {'; '.join(rows)}" if table else summary
