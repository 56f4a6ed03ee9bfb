"""Grows pipes, within a total.

Linux gives a user 64 MiB of pipe buffers, and after that shrinks all their new pipes.
"""

import fcntl
from contextlib import suppress

GROWN_SIZE = 256 << 10
STAGE_PIPE_SIZE = 1 << 20  # The most that an ordinary user may ask for, and the steadiest in speed.
_TOTAL = 16 << 20


class Growth:
    def __init__(self) -> None:
        self._charges: dict[object, int] = {}

    def grow(self, end: int, size: int, payer: object) -> None:
        """It counts towards the total until ``payer`` is refunded."""
        used = sum(self._charges.values())
        if used >= _TOTAL // 2:
            size = GROWN_SIZE  # So that a few long pipelines do not take it all.
        if hasattr(fcntl, "F_SETPIPE_SZ") and used + size <= _TOTAL:
            self._charges[payer] = self._charges.get(payer, 0) + size
            with suppress(OSError):
                fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, size)

    def refund(self, payer: object) -> None:
        self._charges.pop(payer, None)
