"""Lets each attempt of a retried run read what the first did, or refuses the run.

Otherwise the attempt that succeeds would get only the input that the failed one left, and the
result would be ok all the same.
"""

import os
import stat
import sys
from collections.abc import Callable, Iterable
from functools import partial

from cuprum._engine.plan import Connection, FilePlan, Plan, Route
from cuprum._options.destinations import (
    is_fifo,
    is_own_stream,
    status_behind,
)
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings

if sys.platform != "win32":
    import fcntl

Rewind = Callable[[], object]


def rewinds_for(plan: Plan, settings: Settings, routes: Routes) -> list[Rewind]:
    """The calls that put a run's files back as they are now, before another attempt."""
    _refuse_input_for_one_attempt(settings, routes.stdin)
    if settings.retry is None or settings.retry.attempts == 1:
        return []
    passed = {number for stage in plan.stages for number in stage.descriptors if number > 2}
    return _rewinds_for_passed(passed)


def _refuse_input_for_one_attempt(settings: Settings, stdin: Connection | FilePlan | None) -> None:
    if isinstance(stdin, FilePlan):
        is_repeatable = not is_fifo(stdin)
    elif stdin is None:
        is_repeatable = isinstance(settings.input, bytes | None)
    else:
        # With terminal=True a run inherits stdin without having asked for any input. Each attempt
        # can simply inherit it again.
        is_repeatable = stdin.route is Route.DEVNULL or settings.stdin is None
    if not is_repeatable:
        raise ValueError(
            "retry needs input that can be read again: text, bytes, a list, or a file's Path"
        )


def _rewinds_for_passed(descriptors: Iterable[int]) -> list[Rewind]:
    """The calls that rewind the files in ``pass_fds``, which the child may read or write."""
    rewinds: list[Rewind] = []
    for descriptor in descriptors:
        status = status_behind(descriptor)
        if status is None or is_own_stream(descriptor) or _flags(descriptor) & os.O_APPEND:
            continue
        if stat.S_ISFIFO(status.st_mode):
            raise ValueError(
                f"retry cannot undo what an attempt does to the pipe {descriptor} in pass_fds; "
                "pass a file, or use as_file"
            )
        if stat.S_ISREG(status.st_mode):
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            rewinds.append(partial(os.lseek, descriptor, position, os.SEEK_SET))
            # A file that is also read may be a lock or a database, and is not safe to truncate.
            if position == status.st_size and _flags(descriptor) & os.O_WRONLY:
                rewinds.append(partial(os.ftruncate, descriptor, position))
    return rewinds


def _flags(descriptor: int) -> int:
    if sys.platform != "win32":
        return fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return 0
