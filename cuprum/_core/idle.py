"""Whether a run is still making progress.

A run is idle once a whole *window* has passed with no progress. Output and heartbeats are progress,
and we know when they came. The caller may ask for work to count too: CPU time, bytes written and
traffic on sockets. Work can only be sampled, so the tree is then sampled several times a window.
"""

from typing import NamedTuple, TypeAlias

BUSY_PERCENT = 5
SAMPLES_PER_WINDOW = 4

Traffic: TypeAlias = frozenset[tuple[int, object]]
"""Figures that stay the same while a tree's sockets are silent, each with the id of its socket or
thread. They are not added up, since a socket that closes would hide the traffic on another."""


class Work(NamedTuple):
    """Running totals for a whole process tree. They fall when a process leaves it."""

    cpu: int = 0
    written: int = 0
    newest: float = 0
    """When its newest descendant started. This is given only by a system that forgets the CPU time
    of a process that has ended, where starting programs is all that can be seen of a build."""
    traffic: Traffic = frozenset()


class IdleWatch(NamedTuple):
    """When a run last made progress, and when to look again."""

    window: int
    counts_work: bool
    progress_at: int
    baseline: Work
    """The totals as they were at ``progress_at``."""
    check_at: int | None
    """None while a sample is on its way."""


def watch_from(window: int, counts_work: bool, now: int) -> IdleWatch:
    return _scheduled(IdleWatch(window, counts_work, now, Work(), None), now)


def judge(watch: IdleWatch, now: int, active_at: int, work: Work) -> IdleWatch | None:
    """The watch after a sample, or None if the run has been idle for a whole window.

    ``active_at`` is the latest output, heartbeat or moment of being held up by our own reader.
    """
    busy = (work.cpu - watch.baseline.cpu) * 100 > watch.window * BUSY_PERCENT
    moved_data = work.written > watch.baseline.written or work.traffic - watch.baseline.traffic
    if busy or moved_data or work.newest > watch.baseline.newest:
        # The work was done at some time since the last sample. We date it as late as possible, so
        # that no run is ended early.
        watch = watch._replace(progress_at=now, baseline=work)
    else:
        # Small amounts of CPU time add up over a window, so that baseline is not raised. It is
        # lowered if a process has left, or its total would hide the work of the others.
        baseline = work._replace(
            cpu=min(work.cpu, watch.baseline.cpu), newest=watch.baseline.newest
        )
        watch = watch._replace(progress_at=max(active_at, watch.progress_at), baseline=baseline)
    if now >= watch.progress_at + watch.window:
        return None
    return _scheduled(watch, now)


def _scheduled(watch: IdleWatch, now: int) -> IdleWatch:
    check_at = watch.progress_at + watch.window
    if watch.counts_work:
        check_at = min(check_at, now + max(watch.window // SAMPLES_PER_WINDOW, 1))
    return watch._replace(check_at=check_at)
