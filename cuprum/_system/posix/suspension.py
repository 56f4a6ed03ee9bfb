"""Suspends the processes of some runs while Ctrl-Z has this program suspended.

Stages have sessions of their own, so the terminal's SIGTSTP does not reach them.
"""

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
    """Stop every process of these trees for the length of the block, and then continue them."""
    paused: dict[int, PosixMember] = {}
    try:
        # A process may start another before our signal arrives, so we search until none is new.
        for _ in range(_MOST_ROUNDS):
            if not (fresh := [each for each in _members(trees) if each.pid not in paused]):
                break
            for member in fresh:
                paused[member.pid] = member
                # Not SIGTSTP, which the system discards for a process that has no terminal.
                member.send(signal.SIGSTOP)
        yield
    finally:
        for member in paused.values():
            member.send(signal.SIGCONT)


def _members(trees: Sequence[ProcessTree]) -> list[PosixMember]:
    # If the search fails, this program is suspended without its runs.
    with suppress_system_errors():
        queries = [Query(tree, CleanupScope.EVERYTHING) for tree in trees]
        found = search_processes(queries) if trees else []
        return [m for each in found for m in each.members if isinstance(m, PosixMember)]
    return []
