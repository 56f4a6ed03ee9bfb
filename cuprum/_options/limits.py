"""The ``limits`` option."""

from dataclasses import dataclass

from cuprum._core.limits import ResourceLimits
from cuprum._options.checks import count
from cuprum._options.durations import Duration, non_negative


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a run's whole tree may use, daemons included. None is no limit.

    ``Limits()`` limits nothing, but still has the tree sampled for :attr:`Result.usage`.
    """

    memory: int | None = None
    """Bytes of resident memory, without clean pages of files. Shared pages count once."""
    cpu_time: Duration = None
    """User and system time on all cores together, with that of processes that have ended."""
    processes: int | None = None
    """How many may be alive at once. Threads do not count."""

    def __post_init__(self) -> None:
        for name in ("memory", "processes"):
            if (value := getattr(self, name)) is not None:
                count(name, value, 1)
        if non_negative("cpu_time", self.cpu_time) == 0:
            raise ValueError("cpu_time must be more than zero")


def resource_limits(name: str, value: object) -> ResourceLimits | None:
    if value is None:
        return None
    if not isinstance(value, Limits):
        raise TypeError(f"{name} must be Limits(...), not {type(value).__name__}")
    return ResourceLimits(value.memory, non_negative("cpu_time", value.cpu_time), value.processes)
