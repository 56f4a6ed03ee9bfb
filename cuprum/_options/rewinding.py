"""Lets each attempt of a retried run start from where the first did, or refuses the run.

Otherwise the attempt that succeeds would read only the input that the failed one left, or its
output would follow the failed one's, and the result would be ok all the same.
"""

import os
import stat
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from cuprum._engine.plan import Connection, FilePlan, Plan, Route
from cuprum._host.system_errors import suppress_system_errors
from cuprum._options.destinations import (
    is_appended_to,
    is_fifo,
    is_for_watching,
    status_behind,
    unwrapped,
)
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings

if sys.platform != "win32":
    import fcntl

Rewind = Callable[[], object]


def rewinds_for(plan: Plan, settings: Settings, routes: Routes) -> list[Rewind]:
    """The calls that put a run's files back as they are now, before another attempt."""
    _refuse_input_for_one_attempt(settings, routes.stdin)
    if settings.retry.attempts == 1:
        return []
    passed = {number for stage in plan.stages for number in stage.descriptors if number > 2}
    return _rewinds_for_stdout(routes.stdout.destinations) + _rewinds_for_passed(passed)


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


def _rewinds_for_stdout(destinations: Iterable[object]) -> list[Rewind]:
    """The calls that remove from the destinations whatever is written from now on."""
    rewinds = []
    for destination in destinations:
        if is_for_watching(destination) or is_appended_to(destination):
            continue
        if not isinstance(destination, FilePlan):
            rewinds.append(_rewind_for(unwrapped(destination)))
        elif is_fifo(destination):
            # Any other path needs no rewind, since each attempt empties the file as it opens it.
            _refuse_stdout()
    return rewinds


def _rewinds_for_passed(descriptors: Iterable[int]) -> list[Rewind]:
    """The calls that rewind the files in ``pass_fds``, which the child may read or write."""
    rewinds: list[Rewind] = []
    for descriptor in descriptors:
        status = status_behind(descriptor)
        if status is None or is_for_watching(descriptor) or is_appended_to(descriptor):
            continue
        if stat.S_ISFIFO(status.st_mode):
            raise ValueError(
                f"retry cannot undo what an attempt does to the pipe {descriptor} in pass_fds; "
                "pass a file, or use as_file"
            )
        if stat.S_ISREG(status.st_mode):
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            rewinds.append(partial(os.lseek, descriptor, position, os.SEEK_SET))
            if position == status.st_size and _is_write_only(descriptor):
                rewinds.append(partial(os.ftruncate, descriptor, position))
    return rewinds


def _rewind_for(file: Any) -> Rewind:
    if isinstance(file, int):
        file = open(file, "wb", buffering=0, closefd=False)  # noqa: SIM115
    with suppress_system_errors(AttributeError, TypeError, ValueError):
        position = file.tell()
        file.seek(0, os.SEEK_END)
        end = file.tell()
        # What an attempt overwrites in the middle of a file could not be put back.
        if position == end:
            # Try it now, while it changes nothing, to find out whether the file allows it.
            _truncate_at(file, position)
            return partial(_truncate_at, file, position)
        file.seek(position)
    _refuse_stdout()


def _truncate_at(file: Any, position: int) -> None:
    file.seek(position)
    file.truncate()


def _is_write_only(descriptor: int) -> bool:
    """Whether it is safe to truncate: a file that is also read may be a lock or a database."""
    if sys.platform != "win32":
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return False


def _refuse_stdout() -> NoReturn:
    raise ValueError(
        "retry cannot take a failed attempt's output back from a sink in stdout; use a Path, a "
        "File or an open file that can seek and is at its end, or on_line to watch every attempt"
    )
