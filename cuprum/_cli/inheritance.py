"""Finds what the ``cuprum`` command inherited, so that it can pass that on to the program.

The program should get the same descriptors and the same locale as it would without us.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from cuprum._options.destinations import status_behind

_ALWAYS_TRIED = 256
"""Descriptors below this number are tried even if ``/dev/fd`` does not list them. That directory
may be missing, or hold only a fixed few as on the BSDs. The numbers that shells use are below
this."""


def open_descriptors() -> list[int]:
    """List our open descriptors, without trying each of the millions that the limit may allow."""
    candidates = set(range(_ALWAYS_TRIED))
    with suppress(OSError):
        candidates.update(map(int, os.listdir("/dev/fd")))
    return [each for each in sorted(candidates) if status_behind(each) is not None]


_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def callers_locale() -> dict[str, str | None]:
    """The ``env`` option that gives the program the ``LC_CTYPE`` that we were started with.

    If Python starts in the C locale, it sets that variable to one of ``_COERCED_LOCALES`` for its
    own sake (PEP 538), and the program would inherit the change.
    """
    if sys.platform != "win32" and os.environ.get("LC_CTYPE") in _COERCED_LOCALES:
        with suppress(Exception):  # Where the system will not tell, the variable stays as it is.
            return {"LC_CTYPE": _initial_environment().get("LC_CTYPE")}
    return {}


def _initial_environment() -> dict[str, str]:
    """The environment that this process was started with, before Python changed it."""
    if sys.platform == "linux":
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    import psutil

    return psutil.Process().environ()
