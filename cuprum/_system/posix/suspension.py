"""Pauses the processes of some runs, which are in sessions that Ctrl-Z does not reach."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cuprum._core.state import CleanupScope
from cuprum._engine.system import ProcessTree, Query
from cuprum._host.signals import suppress_system_errors
from cuprum._system.posix.search import PosixMember, search_processes

_MOST_ROUNDS = 10


@contextmanager
def suspended(trees: Sequence[ProcessTree]) -> Iterator[None]:
    paused: dict[int, PosixMember] = {}
    try:
        # A process may start another before its signal arrives, so look again.
        for _ in range(_MOST_ROUNDS):
            if not (fresh := [each for each in _members(trees) if each.pid not in paused]):
                break
            for member in fresh:
                paused[member.pid] = member
                member.send(signal.SIGSTOP)  # With no terminal, SIGTSTP is discarded.
        yield
    finally:
        for member in paused.values():
            member.send(signal.SIGCONT)


def _members(trees: Sequence[ProcessTree]) -> list[PosixMember]:
    with suppress_system_errors():  # If we cannot look, the host is suspended alone.
        found = (
            search_processes([Query(tree, CleanupScope.EVERYTHING) for tree in trees])
            if trees
            else []
        )
        return [m for each in found for m in each.members if isinstance(m, PosixMember)]
    return []
