"""The standard ``subprocess``, with timeouts that end the whole tree.

``from cuprum import subprocess`` is the whole change. Six functions are ours, and every other name
is the standard module's own.
"""

import subprocess as _standard

from cuprum.subprocess._functions import (  # noqa: F401
    call,
    check_call,
    check_output,
    getoutput,
    getstatusoutput,
    run,
)

__all__ = list(_standard.__all__)


def __getattr__(name: str) -> object:
    """Look the name up at each use, so that we see a ``Popen`` that the host patches in later."""
    return getattr(_standard, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_standard)})
