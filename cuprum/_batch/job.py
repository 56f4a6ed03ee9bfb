"""A target with options of its own, and the jobs that it follows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Unpack
from weakref import WeakKeyDictionary

from cuprum._command.command import Command, Target, commands_of
from cuprum._options.options import BlockingOptions
from cuprum._options.settings import refuse_unknown


@dataclass(frozen=True, repr=False, eq=False)
class Job:
    """A target for :func:`run_many`, with options that win over the batch's.

    Its ``env`` is laid over that of the batch. It starts only once the jobs in ``after``, which
    come earlier in the same batch, have succeeded. If one of them does not, it is ``SKIPPED``.
    """

    _commands: tuple[Command, ...]
    _options: Mapping[str, object]
    _after: "tuple[Job, ...]"

    def __init__(
        self, target: Target, /, *, after: "Iterable[Job]" = (), **options: Unpack[BlockingOptions]
    ) -> None:
        refuse_unknown("Job", options)
        if "check" in options:
            raise ValueError("check is for the whole batch; give a job's command ok_codes instead")
        vars(self).update(_commands=commands_of(target), _options=options, _after=_jobs(after))

    def __repr__(self) -> str:
        return f"<Job {self._options.get('label')!r}>"


def contents_of(job: Job) -> tuple[tuple[Command, ...], Mapping[str, object]]:
    return job._commands, job._options


def _jobs(after: object) -> tuple[Job, ...]:
    if isinstance(after, str) or not isinstance(after, Iterable):
        raise TypeError(f"after must be a list of jobs, such as [job], not {type(after).__name__}")
    jobs = tuple(after)
    for each in jobs:
        if not isinstance(each, Job):
            raise TypeError(
                f"after must hold the Job objects themselves, not {type(each).__name__}"
            )
    return jobs


class JobIndices:
    """Where in one batch each job has come so far."""

    def __init__(self) -> None:
        self._count = 0
        # A job that nobody holds can never be named, so a long batch need not keep it.
        self._indices: WeakKeyDictionary[Job, list[int]] = WeakKeyDictionary()

    def add(self, target: Target | Job) -> set[int]:
        """Note the next target, and return the indices of those that it follows."""
        index, after = self._count, set[int]()
        self._count += 1
        if isinstance(target, Job):
            for place, leader in enumerate(target._after):
                if leader not in self._indices:
                    raise ValueError(
                        f"after[{place}] of target {index} names no earlier job of this batch; "
                        "put that same Job object among the targets, before those that follow it"
                    )
                after.update(self._indices[leader])
            self._indices.setdefault(target, []).append(index)
        return after
