"""Tells whether a process that a search could not identify may be a daemon of a run.

An orphan in a session of its own can be recognised only by the mark in its environment, and some
processes hide their environment: ``ssh-agent`` does, and so does any process of another user. We
never signal such a process, but the run's result has to admit that it may be ours. Each test here
serves to rule out a *stranger*, a process that has nothing to do with the run.
"""

import os
from collections.abc import Container

from cuprum._core.membership import Entry
from cuprum._system import processes
from cuprum._system.posix.tree import PosixTree, unreaped

_NEARBY_PIDS = 1000
"""Pids that are closer than this are taken to have been handed out in ascending order. A system
hands out far more before it wraps round to the low ones again."""


def lineage() -> dict[int, int]:
    """Return this program and its ancestors, as a map from each pid to its session.

    An orphan is adopted by one of its ancestors, so only these can be the parent of a run's orphan.
    """
    sessions, pid = {}, os.getpid()
    while pid and pid not in sessions and (entry := processes.machine.entry(pid)):
        sessions[pid], pid = entry.session, entry.parent
    return {1: 1} | sessions  # The first process adopts orphans even if it is hidden from us.


def may_be_ours(
    entry: Entry, tree: PosixTree, ours: Container[int], adopters: dict[int, int]
) -> bool:
    """True if the process hides its marks, and nothing rules it out as an orphan of this tree.

    ``ours`` has the pids that the search did identify, and ``adopters`` comes from ``lineage``.
    """
    return (
        entry.parent in adopters
        and entry.pid not in unreaped
        and not _is_older(entry, tree)
        and not _is_in_a_strangers_session(entry, tree, ours, adopters)
        and processes.machine.could_descend_from_us(entry.pid)
        and processes.machine.hides_marks(entry.pid)
    )


def _is_older(entry: Entry, tree: PosixTree) -> bool:
    """True if the process started before the run's first stage, or the run has no stage."""
    if not tree.children or entry.started < tree.began - processes.machine.resolution:
        return True
    # Start times are too coarse to rule out the daemon of the run just before, but pids ascend.
    first = tree.children[0]
    return entry.started <= first.spawned_at and 0 < first.pid - entry.pid < _NEARBY_PIDS


def _is_in_a_strangers_session(
    entry: Entry, tree: PosixTree, ours: Container[int], adopters: dict[int, int]
) -> bool:
    """True if the process is in a session that the run's processes cannot have got into.

    A process can start a new session, but can never join one. So a descendant of the run is in its
    stage's session, or in one that another descendant started.
    """
    if entry.session == entry.pid or entry.session in ours:
        return False
    if tree.shared_group is not None and entry.session == os.getsid(0):
        # The stages are in this session too, but so are this program's other children and those of
        # its shell. We take a process whose parent is in the session for one of those.
        return entry.session == adopters[entry.parent]
    leader = processes.machine.entry(entry.session)
    return entry.session in adopters.values() or (leader is not None and not leader.zombie)
