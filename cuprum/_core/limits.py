"""Limits on what a run's whole tree may use, and when to look at the tree.

A limit is checked against samples, so it can be overshot by whatever the tree takes between two of
them. The next sample is therefore due before the tree could use up its headroom and a small margin.
"""

from typing import NamedTuple

MS = 1_000_000
SHORTEST_GAP = 1 << 21
LONGEST_GAP = 1 << 29
"""About 2 ms and half a second."""
SAMPLES_PER_AGE = 16
"""A tree that changes is sampled this often within its own age, so that its peak is seen."""

# For each limit, how far it may be overshot, and how fast a tree is assumed to grow. CPU time needs
# no such guess, since it cannot grow faster than the clock on every core.
MEMORY_MARGIN, BYTES_PER_MS = 64_000_000, 2_000_000
CPU_MARGIN = 40 * MS
PROCESS_MARGIN, MS_PER_PROCESS = 8, 16

LONGEST_HOLD = 10 * MS
"""How long a sample that ends a run may wait for a snapshot of the tree."""
SHORTEST_LEAD, LONGEST_LEAD = 20 * MS, 200 * MS
"""How long before a deadline its snapshot is begun."""


class ResourceLimits(NamedTuple):
    """Bytes, nanoseconds and a count. None is no limit."""

    memory: int | None = None
    cpu_time: int | None = None
    processes: int | None = None


class Use(NamedTuple):
    """What a tree uses, in the units of ``ResourceLimits``."""

    memory: int = 0
    cpu_time: int = 0
    processes: int = 0


class Excess(NamedTuple):
    """A limit that was passed: the name of its field, how high it was, and what was used."""

    limit: str
    allowed: int
    used: int


class Pace(NamedTuple):
    """The latest sample, and when to take the next."""

    began: int
    sampled_at: int
    changed_at: int
    use: Use
    sample_at: int


def excess(limits: ResourceLimits | None, use: Use) -> Excess | None:
    """The first limit that ``use`` is past."""
    for place, allowed in enumerate(limits or ()):
        if allowed is not None and use[place] > allowed:
            return Excess(Use._fields[place], allowed, use[place])
    return None


def pace_from(now: int) -> Pace:
    return Pace(now, now, now, Use(), _on_grid(now, SHORTEST_GAP))


def paced(pace: Pace, limits: ResourceLimits, now: int, use: Use, cores: int) -> Pace:
    """The pace after a sample that found ``use``."""
    changed_at = pace.changed_at if use == pace.use else now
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
    """A tree may grow faster than we assumed, so allow for twice its latest speed."""
    return min(gap, headroom * elapsed // (2 * grown)) if grown > 0 else gap


def _on_grid(now: int, gap: int) -> int:
    """Samples fall on multiples of a power of two, so that many runs share one search."""
    step = 1 << (min(max(gap, SHORTEST_GAP), LONGEST_GAP).bit_length() - 1)
    return now - now % step + step


def snapshot_time(length: int, ends_at: int) -> int:
    """When to look at a tree that will be signalled at ``ends_at``, after a wait of ``length``.

    Looking ahead of time means that the signal never has to wait.
    """
    return ends_at - min(max(length // 20, SHORTEST_LEAD), LONGEST_LEAD, length // 2)
