"""Tells a signal to our whole process group, such as a typed Ctrl-C, from one to us alone.

At a terminal the program shares our process group. A signal to the group has reached it already,
and forwarding that would deliver it twice. A signal to us alone must be forwarded. A handler cannot
see the difference, so we fork a helper that stays in the group and writes each signal that it gets
to a socket. If the helper reports the same signal soon after ours, it went to the group.
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cuprum._cli.inheritance import open_descriptors

assert sys.platform != "win32"

_REPORT_TIMEOUT = 0.25


@contextmanager
def group_signal_test() -> Iterator[Callable[[int], bool]]:
    """Yield a function that says whether a signal that we just got went to the whole group.

    Enter the block before any thread has started, since it forks.
    """
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if not (pid := os.fork()):
                try:
                    _report_signals(theirs.fileno())
                finally:
                    os._exit(0)
        # Wait for the helper's handlers. A signal that came before them would go unreported.
        ours.recv(1)

        def went_to_the_group(number: int) -> bool:
            readable, _, _ = select.select([ours], [], [], _REPORT_TIMEOUT)
            return bool(readable) and number in ours.recv(16)

        try:
            yield went_to_the_group
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _report_signals(channel: int) -> None:
    """The helper's work: write the number of each stop signal to ``channel``, as one byte."""
    # The helper must not keep a pipe open, nor the parent's end of the socket, whose closing is how
    # it learns of the parent's death.
    for descriptor in open_descriptors():
        if descriptor != channel:
            with suppress(OSError):
                os.close(descriptor)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: os.write(channel, bytes([number])))
    # Tell the parent that the handlers are in place.
    os.write(channel, b"\0")
    # The parent never writes, so this returns only if the parent dies, and then we exit too.
    os.read(channel, 1)
