"""The events that a run sends to its observers. Users import them from :mod:`cuprum.events`."""

from dataclasses import dataclass
from typing import TypeAlias

from cuprum._results.result import Result


@dataclass(frozen=True, slots=True)
class Started:
    """A stage was spawned. ``argv`` has its secrets masked."""

    run_id: str
    time: float
    stage: int
    pid: int
    argv: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Signalled:
    """A signal was sent to a stage, or (where ``stage`` is None) to another process of the run."""

    run_id: str
    time: float
    stage: int | None
    pid: int
    signal: int


@dataclass(frozen=True, slots=True)
class Exited:
    """A stage was reaped."""

    run_id: str
    time: float
    stage: int
    pid: int
    returncode: int | None


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event of a run. Every run has exactly one."""

    run_id: str
    time: float
    result: Result


Event: TypeAlias = Started | Signalled | Exited | Finished
