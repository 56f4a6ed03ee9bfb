"""A target of a batch that has options of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

from cuprum._command.command import Command, Target, commands_of
from cuprum._options.options import BlockingOptions
from cuprum._options.settings import refuse_unknown


@dataclass(frozen=True, repr=False, eq=False)
class Job:
    """A target for :func:`run_many`, with options that win over the batch's.

    Its ``env`` is laid over that of the batch.
    """

    _commands: tuple[Command, ...]
    _options: Mapping[str, object]

    def __init__(self, target: Target, /, **options: Unpack[BlockingOptions]) -> None:
        refuse_unknown("Job", options)
        if "check" in options:
            raise ValueError("check is for the whole batch; give a job's command ok_codes instead")
        vars(self).update(_commands=commands_of(target), _options=options)

    def __repr__(self) -> str:
        return f"<Job {self._options.get('label')!r}>"
