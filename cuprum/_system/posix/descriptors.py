"""The descriptors that we own."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress

_STANDARD = frozenset(range(3))


class Descriptors:
    """A register of them, so that a forked child can drop its copies."""

    def __init__(self) -> None:
        self._owned: set[int] = set()

    def own(self, *descriptors: int) -> Sequence[int]:
        """Take them over, moved above 2 so that a host that closed a standard stream cannot
        mistake one of ours for it."""
        owned = descriptors if _STANDARD.isdisjoint(descriptors) else _lifted(descriptors)
        self._owned.update(owned)
        return owned

    def close(self, descriptor: int) -> None:
        self._owned.remove(descriptor)
        os.close(descriptor)

    def close_all(self) -> None:
        while self._owned:
            with suppress(OSError):
                os.close(self._owned.pop())


def _lifted(descriptors: Sequence[int]) -> list[int]:
    owned = list(descriptors)
    try:
        for index, descriptor in enumerate(owned):
            if descriptor in _STANDARD:
                owned[index] = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
                os.close(descriptor)
    except OSError:
        for descriptor in owned:
            os.close(descriptor)
        raise
    return owned
