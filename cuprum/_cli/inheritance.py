"""What the command line inherited and has to pass on unchanged: descriptors and the locale."""

import os
import sys
from contextlib import suppress
from pathlib import Path

# Lists our open descriptors, without trying each of the millions that the limit may allow.

_ALWAYS_TRIED = 256
"""``/dev/fd`` may be missing, or hold a fixed few as on the BSDs. A shell's numbers are below."""


def open_descriptors() -> list[int]:
    candidates = set(range(_ALWAYS_TRIED))
    with suppress(OSError):
        candidates.update(map(int, os.listdir("/dev/fd")))
    return sorted(filter(_is_open, candidates))


def _is_open(descriptor: int) -> bool:
    try:
        os.get_inheritable(descriptor)
    except OSError:
        return False
    return True


# Undoes the one change that Python makes to the environment as it starts.

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def callers_locale() -> dict[str, str | None]:
    """The change that gives the program the ``LC_CTYPE`` that we were started with.

    In the C locale, Python sets that variable to one of these for itself (PEP 538).
    """
    if sys.platform != "win32" and os.environ.get("LC_CTYPE") in _COERCED_LOCALES:
        with suppress(Exception):  # Where the system will not tell, the variable stays as it is.
            return {"LC_CTYPE": _initial_environment().get("LC_CTYPE")}
    return {}


def _initial_environment() -> dict[str, str]:
    if sys.platform == "linux":
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    import psutil

    return psutil.Process().environ()
