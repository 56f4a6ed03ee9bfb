"""Signals the child of ``cuprum.subprocess.Popen`` together with all its descendants.

No run supervises such a child. Everything is done on the caller's thread, with no import and no
wait for another thread, so that a finalizer can do it.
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
# The positions of ``preexec_fn`` and ``env`` among the arguments of ``Popen._execute_child`` that
# follow ``args``.
_PREEXEC_FN, _ENV = 1, 5
_MOST_SEARCHES = 20
"""A limit is needed, since a process that we may not suspend can go on forking for ever."""


class Descendants:
    """The tree of one ``Popen``. Call ``prepare`` before the spawn, and ``follow`` after it."""

    def __init__(self) -> None:
        self._creator_pid = os.getpid()
        self._mark = f"{_TOKEN}-{self._creator_pid}-{next(_serial)}"
        self._began = processes.machine.now()
        self._known: dict[int, float] = {}
        """The start time of each descendant found so far, by pid. Our signal may have orphaned them
        since, and they could then not be found again by their ancestry."""

    def prepare(self, *arguments: Any) -> list[Any]:
        """Return these arguments of ``Popen._execute_child``, with our mark in the environment."""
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
        return os.getpid() != self._creator_pid

    @staticmethod
    def may_hold(pipe: IO[Any]) -> bool:
        """True if both ends of one of the child's pipes are open, so a descendant may be using
        it."""
        if pipe.closed:
            return False
        poller = native.select.poll()
        poller.register(pipe.fileno(), native.select.POLLIN | native.select.POLLOUT)
        ended = native.select.POLLERR | native.select.POLLHUP | native.select.POLLNVAL
        return not any(events & ended for _, events in poller.poll(0))

    def signal(self, number: int, signal_child: Callable[[], None], is_reaped: bool) -> None:
        """Signal each process of the tree once, at what seems to them a single moment.

        ``signal_child`` is the standard ``terminate`` or ``kill``, which signals the child itself.

        The tree is suspended while we search. Otherwise a process that was forked just after the
        search would be missed, and a second search could not tell it from a command that a signal
        handler has started in order to clean up.
        """
        members: dict[int, PosixMember] = {}
        try:
            with suppress_system_errors():  # Without /proc, the child still gets its signal.
                self._suspend(members, None if is_reaped else self._pid)
        finally:
            try:
                # The standard method reaps the child if it has exited, so we call it while the
                # child is suspended and cannot exit. asyncio waits for the child by itself, and
                # would lose its status.
                signal_child()
            finally:
                # Children go first, so that no shell wakes to find that its job is suspended.
                for member in reversed(members.values()):
                    member.send(*(() if member.pid == self._pid else (number,)), signal.SIGCONT)

    def _suspend(self, members: dict[int, PosixMember], child: int | None) -> None:
        """Search and send SIGSTOP until no process is new.

        Each process is added to ``members`` before it is stopped, so that the caller continues it
        even if this raises.
        """
        for _ in range(_MOST_SEARCHES):
            found = find_descendants(self._mark, self._began, self._pid, child, self._known)
            if not (new := [member for member in found if member.pid not in members]):
                return
            for member in new:
                members[member.pid] = member
                member.send(signal.SIGSTOP)
