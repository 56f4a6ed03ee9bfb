"""Tells whether a process that a search could not identify may be a daemon of a run.

An orphan in a session of its own is known only by the mark in its environment, and some hide that:
``ssh-agent`` does, and so does any process of another user. Such a process gets no signal, but the
result has to admit that it may be ours. Every test here serves to rule a stranger out.
"""

import os
from collections.abc import Container

from cuprum._core.membership import Entry
from cuprum._system import processes
from cuprum._system.posix.tree import PosixTree, unreaped

_NEARBY_PIDS = 1000
"""Far fewer than a system hands out before it wraps round to the low ones again."""


def lineage() -> dict[int, int]:
    """The session of the host, and of each of its ancestors. Only they can adopt our orphans."""
    sessions, pid = {}, os.getpid()
    while pid and pid not in sessions and (entry := processes.host.entry(pid)):
        sessions[pid], pid = entry.session, entry.parent
    return {1: 1} | sessions  # The first process adopts orphans even if it is hidden from us.


def may_be_ours(
    entry: Entry, tree: PosixTree, ours: Container[int], adopters: dict[int, int]
) -> bool:
    """``adopters`` is the ``lineage``, and ``ours`` are the processes that were identified."""
    return (
        entry.parent in adopters
        and entry.pid not in unreaped
        and not _is_older(entry, tree)
        and not _is_in_a_strangers_session(entry, tree, ours, adopters)
        and processes.host.could_descend_from_us(entry.pid)
        and processes.host.hides_marks(entry.pid)
    )


def _is_older(entry: Entry, tree: PosixTree) -> bool:
    if not tree.children or entry.started < tree.began - processes.host.resolution:
        return True
    # Start times are too coarse to rule out the daemon of the run just before, but pids ascend.
    first = tree.children[0]
    return entry.started <= first.spawned_at and 0 < first.pid - entry.pid < _NEARBY_PIDS


def _is_in_a_strangers_session(
    entry: Entry, tree: PosixTree, ours: Container[int], adopters: dict[int, int]
) -> bool:
    """A process can found a session, but can never join one."""
    if entry.session == entry.pid or entry.session in ours:
        return False
    if tree.shared_group is not None and entry.session == os.getsid(0):
        # The stages are in this session too. So are the host's other children, and its shell's.
        return entry.session == adopters[entry.parent]
    leader = processes.host.entry(entry.session)
    return entry.session in adopters.values() or (leader is not None and not leader.zombie)
