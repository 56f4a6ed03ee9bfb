"""Undoes the one change that Python makes to the environment as it starts."""

import os
import sys
from contextlib import suppress
from pathlib import Path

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
