"""Tells a signal to our whole process group, such as a typed Ctrl-C, from one to us alone.

At a terminal the program shares our group. It has had the first kind already, and must be sent the
second. A handler cannot see the difference, but another process of the group gets only the first.
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

assert sys.platform != "win32"

_PATIENCE = 0.25


@contextmanager
def group_signal_test() -> Iterator[Callable[[int], bool]]:
    """Enter it before any thread has started, since it forks."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if not (pid := os.fork()):
                try:
                    _report_signals(theirs.fileno())
                finally:
                    os._exit(0)
        ours.recv(1)

        def went_to_the_group(number: int) -> bool:
            return bool(select.select([ours], [], [], _PATIENCE)[0]) and number in ours.recv(16)

        try:
            yield went_to_the_group
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _report_signals(channel: int) -> None:
    os.closerange(0, channel)
    os.closerange(channel + 1, os.sysconf("SC_OPEN_MAX"))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: os.write(channel, bytes([number])))
    os.write(channel, b"\0")  # Ready.
    os.read(channel, 1)  # It ends when we do.
