"""The events that a run sends to its observers. Users import them from :mod:`cuprum.events`."""

from dataclasses import dataclass
from typing import TypeAlias

from cuprum._results.result import Result


@dataclass(frozen=True, slots=True)
class Started:
    """A stage has started. Secrets are masked in ``argv``."""

    run_id: str
    time: float
    stage: int
    pid: int
    argv: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Signalled:
    """cuprum sent a signal to a stage. If ``stage`` is None, the signal went to another process of
    the run."""

    run_id: str
    time: float
    stage: int | None
    pid: int
    signal: int


@dataclass(frozen=True, slots=True)
class Exited:
    """A stage has exited, and cuprum has collected its exit code."""

    run_id: str
    time: float
    stage: int
    pid: int
    returncode: int | None


@dataclass(frozen=True, slots=True)
class Finished:
    """The run is over. Every run sends this event exactly once, as its last."""

    run_id: str
    time: float
    result: Result


Event: TypeAlias = Started | Signalled | Exited | Finished
