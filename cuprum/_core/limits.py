"""Checks what a run's whole tree uses against its resource limits, and decides when to sample it.

A limit is checked only when the tree is sampled, so the tree can overshoot it by whatever it takes
between two samples. Sampling costs CPU time, so we do it as seldom as is safe. The *headroom* is
how far the tree is below a limit. The next sample is due before the tree could use up its headroom
and a small *margin* beyond it. The time between two samples is called the *gap*.

``meter.py`` calls these functions, and explains samples and snapshots.
"""

from typing import NamedTuple

MS = 1_000_000
SHORTEST_GAP = 1 << 21
LONGEST_GAP = 1 << 29
"""The bounds on the gap, about 2 ms and half a second. Both are powers of two for ``_on_grid``."""
SAMPLES_PER_AGE = 16
"""While a tree's use keeps changing, the gap is at most its age divided by this. So even a short
run is sampled often enough for us to see its peak."""

# For each limit, how far it may be overshot, and how fast a tree is assumed to grow. CPU time needs
# no such guess, since it cannot grow faster than the clock on every core.
MEMORY_MARGIN, BYTES_PER_MS = 64_000_000, 2_000_000
CPU_MARGIN = 40 * MS
PROCESS_MARGIN, MS_PER_PROCESS = 8, 16

LONGEST_SNAPSHOT_WAIT = 10 * MS
"""How long a sample that ends a run may wait for a snapshot of the tree."""
SHORTEST_LEAD, LONGEST_LEAD = 20 * MS, 200 * MS
"""The bounds on how long before a deadline we begin to take the snapshot for its error."""


class ResourceLimits(NamedTuple):
    """A run's limits, in bytes, nanoseconds and a number of processes. None means no limit."""

    memory: int | None = None
    cpu_time: int | None = None
    processes: int | None = None


class Use(NamedTuple):
    """What a tree uses, in the units of ``ResourceLimits``."""

    memory: int = 0
    cpu_time: int = 0
    processes: int = 0


class Excess(NamedTuple):
    """A limit that was exceeded: the name of its field, how high it was, and what was used."""

    limit: str
    allowed: int
    used: int


class Pace(NamedTuple):
    """The timing of a run's samples: what the latest one found, and when to take the next."""

    began: int
    sampled_at: int
    changed_at: int
    """The time of the latest sample that differed from the one before it."""
    use: Use
    sample_at: int


def excess(limits: ResourceLimits | None, use: Use) -> Excess | None:
    """Return the first limit that ``use`` exceeds, or None if it is within them all."""
    for place, allowed in enumerate(limits or ()):
        if allowed is not None and use[place] > allowed:
            return Excess(Use._fields[place], allowed, use[place])
    return None


def pace_from(now: int) -> Pace:
    """Return the pace of a run that starts ``now``, whose first sample is due almost at once."""
    return Pace(now, now, now, Use(), _on_grid(now, SHORTEST_GAP))


def paced(pace: Pace, limits: ResourceLimits, now: int, use: Use, cores: int) -> Pace:
    """Work out when to sample next, after a sample that found ``use``."""
    changed_at = pace.changed_at if use == pace.use else now
    # The older the tree is, or the longer it has stayed the same, the less often we sample it. Each
    # limit can then only shorten that gap.
    gap = max((now - pace.began) // SAMPLES_PER_AGE, now - changed_at)
    elapsed = now - pace.sampled_at
    if limits.memory is not None:
        headroom = limits.memory - use.memory
        gap = min(gap, (headroom + MEMORY_MARGIN) * MS // BYTES_PER_MS)
        # A tree that is seen to grow gets no margin. It might pass the limit and exit before the
        # next sample, and an exit cannot always tell us that it did.
        gap = _allow_for_growth(gap, headroom, use.memory - pace.use.memory, elapsed)
    if limits.cpu_time is not None:
        gap = min(gap, (limits.cpu_time - use.cpu_time + CPU_MARGIN) // cores)
    if limits.processes is not None:
        headroom = limits.processes - use.processes + PROCESS_MARGIN
        grown = use.processes - pace.use.processes
        gap = _allow_for_growth(min(gap, headroom * MS * MS_PER_PROCESS), headroom, grown, elapsed)
    return Pace(pace.began, now, changed_at, use, _on_grid(now, gap))


def _allow_for_growth(gap: int, headroom: int, grown: int, elapsed: int) -> int:
    """Shorten the gap so that the headroom would last even at twice the tree's latest growth rate.

    The tree may be growing faster than the constants above assume.
    """
    return min(gap, headroom * elapsed // (2 * grown)) if grown > 0 else gap


def _on_grid(now: int, gap: int) -> int:
    """Return the time of the next sample, within ``gap`` of now if the shortest gap allows.

    The time is a multiple of a power of two. The samples of different runs therefore tend to fall
    at the same moment, and can share one search of the machine's processes.
    """
    step = 1 << (min(max(gap, SHORTEST_GAP), LONGEST_GAP).bit_length() - 1)
    return now - now % step + step


def snapshot_time(length: int, ends_at: int) -> int:
    """Return when to take a snapshot of a tree that will be signalled at ``ends_at``.

    ``length`` is the length of the timeout or the grace that ends then. The snapshot is taken a
    little ahead of time, so that the signal never has to wait for it.
    """
    return ends_at - min(max(length // 20, SHORTEST_LEAD), LONGEST_LEAD, length // 2)
