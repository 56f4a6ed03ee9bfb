"""The descendants of a process that no run supervises: the child of ``cuprum.subprocess.Popen``.

All is done on the caller's thread, with no import and no wait, so that a finalizer can do it.
"""

import os
import signal
from collections.abc import Callable
from itertools import count
from typing import IO, Any

from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host import native
from cuprum._host.c_environment import env_and_preexec_fn
from cuprum._host.signals import suppress_system_errors
from cuprum._system import processes
from cuprum._system.posix.search import PosixMember, find_descendants

_TOKEN = os.urandom(4).hex()
_serial = count(1)
# Their places among the arguments of ``Popen._execute_child`` that follow ``args``.
_PREEXEC_FN, _ENV = 1, 5
_MOST_SEARCHES = 20
"""A process that we may not suspend can go on forking for ever."""


class Descendants:
    def __init__(self) -> None:
        self._host = os.getpid()
        self._mark = f"{_TOKEN}-{self._host}-{next(_serial)}"
        self._began = processes.host.now()
        self._known: dict[int, float] = {}
        """Those found so far, with their start times. A signal may since have orphaned them."""

    def prepare(self, *arguments: Any) -> list[Any]:
        """Put the mark into the environment among these arguments of the spawn."""
        marked, given = list(arguments), arguments[_ENV]
        mark = {MARK_VARIABLE: " ".join([*os.environ.get(MARK_VARIABLE, "").split(), self._mark])}
        if given is None:
            marked[_ENV], marked[_PREEXEC_FN] = env_and_preexec_fn(mark, arguments[_PREEXEC_FN])
        else:
            as_bytes = os.fsencode(MARK_VARIABLE)
            others = {k: v for k, v in given.items() if not isinstance(k, bytes) or k != as_bytes}
            marked[_ENV] = others | mark
        return marked

    def follow(self, pid: int) -> None:
        self._pid = pid

    @property
    def is_inherited(self) -> bool:
        """Whether we are a forked child, which must not touch its parent's processes."""
        return os.getpid() != self._host

    @staticmethod
    def may_hold(pipe: IO[Any]) -> bool:
        """Whether both ends of one of the child's pipes are still open."""
        if pipe.closed:
            return False
        poller = native.select.poll()
        poller.register(pipe.fileno(), native.select.POLLIN | native.select.POLLOUT)
        ended = native.select.POLLERR | native.select.POLLHUP | native.select.POLLNVAL
        return not any(events & ended for _, events in poller.poll(0))

    def signal(self, number: int, signal_child: Callable[[], None], is_reaped: bool) -> None:
        """Signal each process once, at what is to them a single moment.

        The tree is suspended while we search. Otherwise a process that was forked just after the
        search would be missed, and a second search could not tell it from a command that a handler
        has started in order to clean up.
        """
        members: dict[int, PosixMember] = {}
        try:
            with suppress_system_errors():  # Without /proc, the child still gets its signal.
                self._suspend(members, None if is_reaped else self._pid)
        finally:
            try:
                # This may reap, so it comes while the child cannot exit. asyncio waits for the
                # child by itself, and would lose its status.
                signal_child()
            finally:
                # Children go first, so that no shell wakes to find that its job is suspended.
                for member in reversed(members.values()):
                    member.send(*(() if member.pid == self._pid else (number,)), signal.SIGCONT)

    def _suspend(self, members: dict[int, PosixMember], child: int | None) -> None:
        for _ in range(_MOST_SEARCHES):
            found = find_descendants(self._mark, self._began, self._pid, child, self._known)
            if not (new := [member for member in found if member.pid not in members]):
                return
            for member in new:
                members[member.pid] = member
                member.send(signal.SIGSTOP)
