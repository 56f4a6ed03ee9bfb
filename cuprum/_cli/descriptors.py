"""Lists our open descriptors, without trying each of the millions that the limit may allow."""

import os
from contextlib import suppress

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
