"""The exit codes that are our own, which are those of coreutils' ``timeout``."""

import os
from contextlib import suppress

from cuprum._command.display import escape

TIMED_OUT, OUR_ERROR, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127


def complain(message: str, code: int) -> int:
    with suppress(OSError):
        os.write(2, f"cuprum: {escape(message)}\n".encode())
    return code
