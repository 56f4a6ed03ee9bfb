"""Keeps a run's output until it is known where, and whether, it is to go."""

import os
from contextlib import suppress

from cuprum._engine.errors import naming_failed_writes

_MOST_IN_MEMORY = _PIECE_SIZE = 1 << 20


class Spool:
    """It is filled to the end, and then emptied. Large output goes to a file that has no name."""

    def __init__(self) -> None:
        import tempfile  # It is slow to import, and most programs never need it.

        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._directory = os.environ.get("TMPDIR") or "the temporary directory"
        self.is_used_up = False

    def put(self, data: bytes, is_last: bool) -> None:
        with naming_failed_writes(self._directory):
            self._file.write(data)
            if is_last:
                self._file.seek(0)

    def take(self) -> bytes:
        """The next piece, which is empty at the end."""
        data = self._file.read(_PIECE_SIZE)
        self.is_used_up = not data
        return data

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again if the disk is full.
            self._file.close()
