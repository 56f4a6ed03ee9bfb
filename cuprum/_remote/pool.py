"""The connections that a ``Via.connect`` block or a remote shell session keeps between runs."""

from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from cuprum._core.remote import CLIENT_EXIT_TIME
from cuprum._host import native
from cuprum._host.threads import try_in_raw_thread

if TYPE_CHECKING:
    from cuprum._remote.connection import Connection

Key: TypeAlias = tuple[tuple[str, ...], bool]
"""The client's argv, and whether the connection is for the scripts of a shell session."""
_EXIT_CHECK = 0.002


class Pool:
    """The idle connections. Any thread or signal handler may use it, so it has no lock.

    A connection belongs to whoever pops it from its deque, which only one thread can do.
    """

    def __init__(self) -> None:
        self.is_open = False
        """Whether a block is there to close the connections. If not, none is kept."""
        self._idle: dict[Key, deque[Connection]] = {}

    def take(self, key: Key) -> "Connection | None":
        """Take the connection that was used last, since it is the most likely to be alive."""
        with suppress(KeyError, IndexError):
            return self._idle[key].pop()
        return None

    def put(self, key: Key, connection: "Connection") -> None:
        # We append and then read ``is_open``, while ``closing`` clears that and then empties the
        # deques. So if the block has just ended, at least one of us closes the connection.
        connection.rest()
        self._idle.setdefault(key, deque()).append(connection)
        if not self.is_open:
            self.close()

    def close(self) -> None:
        for pause in self.closing():
            native.time.sleep(pause)

    def closing(self) -> Generator[float]:
        """Close the idle connections. Yield seconds to sleep for, while their clients exit.

        The clients that are left after a second, or when the wait is interrupted, are killed.
        """
        self.is_open, left = False, []
        try:
            for key in [*self._idle]:
                while (connection := self.take(key)) is not None:
                    left.append(connection)
                    connection.hang_up()
            give_up_at = native.time.monotonic_ns() + CLIENT_EXIT_TIME
            while left := [each for each in left if not each.has_exited()]:
                if native.time.monotonic_ns() > give_up_at:
                    return
                yield _EXIT_CHECK
        finally:
            for connection in left:
                connection.kill()
                try_in_raw_thread(connection.dispose)
