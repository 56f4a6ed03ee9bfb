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
    """A command or pipeline for :func:`run_many` that has its own options, or waits for other jobs.

    The job's options take priority over those of the batch, except that its ``env`` is merged with
    the batch's.

    The job starts only once all the jobs in ``after`` have succeeded. They have to come earlier in
    the same batch. If one of them does not succeed, this job's outcome is ``SKIPPED``.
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
        leaders = tuple(after) if isinstance(after, Iterable) else (after,)
        if isinstance(after, Job) or not all(isinstance(each, Job) for each in leaders):
            raise TypeError("after must be a list of the Job objects themselves, such as [job]")
        # The dataclass is frozen, so an ordinary assignment would raise.
        vars(self).update(_commands=commands_of(target), _options=options, _after=leaders)

    def __repr__(self) -> str:
        return f"<Job {self._options.get('label')!r}>"


def contents_of(job: Job) -> tuple[tuple[Command, ...], Mapping[str, object]]:
    """The commands and the options of a job, whose fields are private to hide them from users."""
    return job._commands, job._options


def leaders_of(job: Job, index: int, earlier: WeakKeyDictionary[Job, list[int]]) -> set[int]:
    """The indices of the targets that a job follows. The job is then added to ``earlier``.

    ``earlier`` has the indices of the batch's jobs so far. The same ``Job`` may be among the
    targets several times, and a job that follows it then waits for each of its earlier appearances.
    """
    for place, leader in enumerate(job._after):
        if leader not in earlier:
            raise ValueError(
                f"after[{place}] of target {index} names no earlier job of this batch; "
                "put that same Job object among the targets, before those that follow it"
            )
    leaders = {each for leader in job._after for each in earlier[leader]}
    earlier.setdefault(job, []).append(index)
    return leaders
