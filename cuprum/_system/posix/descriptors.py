"""The descriptors that we own."""

import fcntl
import os
from contextlib import suppress


class Descriptors:
    """A register of them, so that a forked child can drop its copies."""

    def __init__(self) -> None:
        self._owned: set[int] = set()

    def own(self, *descriptors: int) -> list[int]:
        """Take them over, moved above 2 so that a host that closed a standard stream cannot
        mistake one of ours for it."""
        owned = list(descriptors)
        if min(owned) < 3:
            self._lift(owned)
        self._owned.update(owned)
        return owned

    @staticmethod
    def _lift(owned: list[int]) -> None:
        try:
            for index, descriptor in enumerate(owned):
                if descriptor < 3:
                    owned[index] = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
                    os.close(descriptor)
        except OSError:
            for descriptor in owned:
                os.close(descriptor)
            raise

    def close(self, descriptor: int) -> None:
        self._owned.remove(descriptor)
        os.close(descriptor)

    def close_all(self) -> None:
        while self._owned:
            with suppress(OSError):
                os.close(self._owned.pop())
