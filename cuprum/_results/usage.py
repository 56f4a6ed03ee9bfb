"""What a run used, and what its processes were doing. These are values, for any thread."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, cast

from cuprum._command.masking import mask, mask_arguments
from cuprum._core.usage import Figures, ProcessSample

Wait: TypeAlias = Literal["input", "child", "pipe", "socket", "lock", "sleep"]


@dataclass(frozen=True)
class Usage:
    """What a run or a stage used, descendants included. A figure that is not known is None."""

    cpu_time: float | None = None
    """Seconds of user and system time."""
    peak_memory: int | None = None
    """Bytes: the peak of its largest process or, if that is more, the most that a sample under
    ``limits`` found in all of them together. It includes the clean pages of mapped files, which
    do not count towards a limit."""


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """One process of a run, at one moment."""

    pid: int
    parent: int
    name: str
    """The program's name. A process can choose its own, so escape it before you print it."""
    argv: tuple[str, ...] = field(repr=False)
    """With the run's secrets masked. Empty if it could not be read."""
    cpu_time: float
    """Its own seconds so far, without those of its children."""
    memory: int
    """Its resident bytes, with all the pages that it shares."""
    waiting_for: Wait | None
    """``"input"`` (the run's stdin or terminal), ``"child"``, ``"pipe"``, ``"socket"``, ``"lock"``
    or ``"sleep"``. None if it is running, or if that cannot be told."""


def usage_from(figures: Figures) -> Usage:
    cpu, peak = figures
    return Usage(None if cpu is None else cpu / 1e9, peak)


def process_infos(
    samples: Sequence[ProcessSample], secrets: Collection[str]
) -> tuple[ProcessInfo, ...]:
    """Turn samples into public records, with each parent followed by its descendants."""
    return tuple(
        ProcessInfo(
            pid=each.pid,
            parent=each.parent,
            name=mask(each.name, secrets),
            argv=mask_arguments(each.argv, secrets),
            cpu_time=each.counters.cpu / 1e9,
            memory=each.counters.resident,
            waiting_for=cast(Wait | None, each.waiting_for),
        )
        for each in _depth_first(samples)
    )


def _depth_first(samples: Sequence[ProcessSample]) -> list[ProcessSample]:
    pids, children = {each.pid for each in samples}, defaultdict(list)
    for each in samples:
        children[each.parent].append(each)
    stack = [each for each in reversed(samples) if each.parent not in pids]
    ordered = []
    while stack:
        ordered.append(stack.pop())
        stack += reversed(children.pop(ordered[-1].pid, []))
    return ordered
