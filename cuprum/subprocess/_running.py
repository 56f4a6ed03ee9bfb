"""Runs one call on the engine, and gives its result or its error the standard form."""

import os
import subprocess
import sys
from subprocess import PIPE, CompletedProcess
from typing import Any

from cuprum._host.interrupts import ignoring
from cuprum._options.budget import innermost
from cuprum._results import errors
from cuprum._run.attempts import Attempts
from cuprum._run.waiting import drive_to_the_end
from cuprum.subprocess._arguments import PopenArguments, translate
from cuprum.subprocess._text import Codec

# Where something else has reaped the child, the standard module reports 0, and so a success that
# nobody has seen. This is what asyncio reports.
_UNKNOWN_STATUS = 255


def complete(given: PopenArguments, input: Any, timeout: float | None) -> CompletedProcess[Any]:
    codec = Codec(given)
    command, settings, routes = translate(given, codec.encode(input), timeout)
    attempts = Attempts((command,), settings, routes, innermost.get())
    drive_to_the_end(attempts, attempts.whole_run())
    error = attempts.error()
    if isinstance(error, errors.TimeoutExpired):
        raise _timed_out(error, given, timeout, codec)
    if isinstance(error, errors.SpawnError) and not isinstance(error, errors.ProgramNotAllowed):
        assert attempts.handle is not None
        raise _not_started(attempts.handle.run.launch.error, error)
    result = attempts.checked_result()
    no_status = 0 if settings.dry_run else _UNKNOWN_STATUS
    return CompletedProcess(
        given.args,
        no_status if result.returncode is None else result.returncode,
        codec.decode(result.stdout_bytes) if given.stdout == PIPE else None,
        codec.decode(result.stderr_bytes) if given.stderr == PIPE else None,
    )


def _timed_out(
    ours: errors.TimeoutExpired, given: PopenArguments, timeout: float | None, codec: Codec
) -> subprocess.TimeoutExpired:
    def so_far(stream: object, output: bytes) -> Any:
        if sys.platform == "win32" and stream == PIPE:
            with ignoring(UnicodeError):  # The end may have cut a character in two.
                return codec.decode(output)
        return output or None  # On POSIX it is bytes even in text mode.

    result = ours.result
    error = subprocess.TimeoutExpired(
        given.args,
        timeout if ours.clock == "timeout" and timeout is not None else ours.timeout,
        so_far(given.stdout, result.stdout_bytes),
        so_far(given.stderr, result.stderr_bytes),
    )
    if ours.clock != "timeout" or result.survivors or result.search_failed:
        error.add_note(str(ours))  # The standard message has no words for these.
    return error


def _not_started(cause: Exception | None, ours: errors.SpawnError) -> OSError:
    """``Popen``'s own error, unless a scope's look-up or the simulator failed before it."""
    if isinstance(cause, OSError):
        return cause
    return OSError(ours.errno, os.strerror(ours.errno or 0), ours.filename)
