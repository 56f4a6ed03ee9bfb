"""``Job``: a target of a batch that has its own options, and may have to wait for other jobs.

A job *follows* the jobs in its ``after``, which means that it starts only once they have succeeded.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Unpack
from weakref import WeakKeyDictionary

from cuprum._command.command import Command, Target, commands_of
from cuprum._options.options import Options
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
        self, target: Target, /, *, after: "Iterable[Job]" = (), **options: Unpack[Options]
    ) -> None:
        refuse_unknown("Job", options)
        if "check" in options:
            raise ValueError("check is for the whole batch; give a job's command ok_codes instead")
        # The dataclass is frozen, so an ordinary assignment would raise.
        vars(self).update(_commands=commands_of(target), _options=options, _after=_jobs(after))

    def __repr__(self) -> str:
        return f"<Job {self._options.get('label')!r}>"


def contents_of(job: Job) -> tuple[tuple[Command, ...], Mapping[str, object]]:
    """The commands and the options of a job, whose fields are private to hide them from users."""
    return job._commands, job._options


def _jobs(after: object) -> tuple[Job, ...]:
    """Check the argument ``after``, and return it as a tuple."""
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
    """Translates the jobs in an ``after`` into their indices among the targets of one batch.

    The same ``Job`` may be among the targets several times. A job that follows it then waits for
    each of its earlier appearances.
    """

    def __init__(self) -> None:
        self._count = 0
        # The keys are weak so that a long batch does not keep every job in memory. A job that
        # nobody else refers to can never turn up in a later ``after``.
        self._indices: WeakKeyDictionary[Job, list[int]] = WeakKeyDictionary()

    def add(self, target: Target | Job) -> set[int]:
        """Record the batch's next target, and return the indices of the targets that it follows."""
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
