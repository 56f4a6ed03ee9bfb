"""Decides whether a run is still making progress, for the ``idle_timeout`` option.

The length of the idle timeout is called the *window*. A run is idle once a whole window has passed
with no progress. Output and heartbeats are progress, and we know exactly when they came. The caller
may ask for *work* to count too: CPU time, bytes written and traffic on sockets. We can learn of
work only by sampling the tree, so the tree is then sampled several times in each window.
"""

from typing import NamedTuple, TypeAlias

BUSY_PERCENT = 5
"""CPU time counts as progress once it adds up to more than this percentage of a window."""
SAMPLES_PER_WINDOW = 4

Traffic: TypeAlias = frozenset[tuple[int, object]]
"""Readings that stay the same while a tree's sockets are silent, each with the id of its socket or
thread. Any new pair means that there was traffic. The readings are not added up, because the total
would fall when one socket closes, and that would hide the traffic on another."""


class Work(NamedTuple):
    """Running totals of the work that a whole tree has done. They can fall when a process exits."""

    cpu: int = 0
    written: int = 0
    newest: float = 0
    """When the newest descendant started. This is given only on a system that forgets the CPU
    time of a process once it has ended. There, the only visible sign that a build is making
    progress may be that it keeps starting programs."""
    traffic: Traffic = frozenset()


class IdleWatch(NamedTuple):
    """The state of a run's idle timeout: when it last made progress, and when to check again."""

    window: int
    counts_work: bool
    progress_at: int
    baseline: Work
    """The totals against which the next sample is compared."""
    check_at: int | None
    """When to take the next sample. It is None while we wait for the answer to one."""


def watch_from(window: int, counts_work: bool, now: int) -> IdleWatch:
    """Start an idle timeout, whose first window begins ``now``."""
    return _scheduled(IdleWatch(window, counts_work, now, Work(), None), now)


def judge(watch: IdleWatch, now: int, active_at: int, work: Work) -> IdleWatch | None:
    """Update the watch with a sample. Return None if the run has been idle for a whole window.

    ``active_at`` is the time of the latest output or heartbeat. It also covers time in which we
    were not reading the output, since a child that we are blocking is not to blame for its silence.
    """
    busy = (work.cpu - watch.baseline.cpu) * 100 > watch.window * BUSY_PERCENT
    moved_data = work.written > watch.baseline.written or work.traffic - watch.baseline.traffic
    if busy or moved_data or work.newest > watch.baseline.newest:
        # The work was done at some time since the last sample. We date it as late as possible, so
        # that no run is ended early.
        watch = watch._replace(progress_at=now, baseline=work)
    else:
        # The baseline for CPU time is not raised, so that small amounts add up over a window. It is
        # lowered if the total has fallen because a process exited. Otherwise the other processes
        # would have to make up that loss before their work showed.
        cpu = min(work.cpu, watch.baseline.cpu)
        baseline = work._replace(cpu=cpu, newest=watch.baseline.newest)
        watch = watch._replace(progress_at=max(active_at, watch.progress_at), baseline=baseline)
    if now >= watch.progress_at + watch.window:
        return None
    return _scheduled(watch, now)


def _scheduled(watch: IdleWatch, now: int) -> IdleWatch:
    """Set the time of the next check: at the end of the window, or sooner if work is sampled."""
    check_at = watch.progress_at + watch.window
    if watch.counts_work:
        check_at = min(check_at, now + max(watch.window // SAMPLES_PER_WINDOW, 1))
    return watch._replace(check_at=check_at)
