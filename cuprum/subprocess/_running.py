"""Runs one call on the engine, and gives its result or its error the standard form."""

import io
import os
import subprocess
import sys
from contextlib import suppress
from subprocess import PIPE, CompletedProcess, SubprocessError
from typing import Any

from cuprum._results import errors
from cuprum._run.api import new_call
from cuprum._run.planning import plan_run
from cuprum._run.waiting import drive_to_the_end
from cuprum.subprocess._arguments import PopenArguments, translate

# If something else has reaped the child, its status is lost. The standard module then reports 0,
# which claims a success that nobody saw. We report 255, as asyncio does.
_UNKNOWN_STATUS = 255


class Codec:
    """Converts one call's input and output as the standard module does, in text mode or not."""

    def __init__(self, given: PopenArguments, depth: int) -> None:
        """``depth`` counts our functions above this one, so that an ``EncodingWarning`` can name
        the user's line."""
        text, newlines = given.text, given.universal_newlines
        if text is not None and newlines is not None and bool(text) != bool(newlines):
            raise SubprocessError("text and universal_newlines disagree; pass only one of them")
        self._codec: tuple[str, str] | None = None
        if given.encoding or given.errors or text or newlines:
            encoding = io.text_encoding(given.encoding, depth + 2)
            if PIPE in (given.stdin, given.stdout, given.stderr):
                # This resolves "locale", and refuses an unknown name before anything starts.
                stream = io.TextIOWrapper(io.BytesIO(), encoding, given.errors)
                self._codec = stream.encoding, stream.errors or "strict"

    def encode(self, input: Any) -> bytes | None:
        if input is None or (isinstance(input, str | bytes) and not input):
            return None
        if self._codec is None:
            return input if type(input) is bytes else bytes(memoryview(input))
        if not isinstance(input, str):
            raise TypeError(f"in text mode, input must be str, not {type(input).__name__}")
        return input.replace("\n", os.linesep).encode(*self._codec)

    def decode(self, output: bytes) -> str | bytes:
        if self._codec is None:
            return output
        return output.decode(*self._codec).replace("\r\n", "\n").replace("\r", "\n")


class StandardCall:
    """One call on the engine.

    ``depth`` counts our functions between the constructor and the user's code, so that a warning
    can name the user's line.
    """

    def __init__(
        self, given: PopenArguments, input: Any, timeout: float | None, depth: int
    ) -> None:
        self._given, self._timeout, self._codec = given, timeout, Codec(given, depth + 1)
        self._request = translate(given, self._codec.encode(input), timeout)
        self.call = new_call(plan_run(self._request))

    def completed(self) -> CompletedProcess[Any]:
        """Once the call has ended, return its result or raise its error."""
        call, given, codec = self.call, self._given, self._codec
        error = call.error()
        if isinstance(error, errors.TimeoutExpired):
            raise _timed_out(error, given, self._timeout, codec)
        if isinstance(error, errors.SpawnError) and not isinstance(error, errors.ProgramNotAllowed):
            raise _not_started(None if call.view is None else call.view.launch_error, error)
        result = call.checked_result()
        no_status = 0 if self._request.settings.dry_run else _UNKNOWN_STATUS
        return CompletedProcess(
            given.args,
            no_status if result.returncode is None else result.returncode,
            codec.decode(result.stdout_bytes) if given.stdout == PIPE else None,
            codec.decode(result.stderr_bytes) if given.stderr == PIPE else None,
        )


def complete(
    given: PopenArguments, input: Any, timeout: float | None, depth: int
) -> CompletedProcess[Any]:
    """Run one call to its end. ``depth`` counts our functions above this one."""
    standard = StandardCall(given, input, timeout, depth + 1)
    drive_to_the_end(standard.call, standard.call.from_start_to_result())
    return standard.completed()


def _timed_out(
    ours: errors.TimeoutExpired, given: PopenArguments, timeout: float | None, codec: Codec
) -> subprocess.TimeoutExpired:
    def partial_output(stream: object, output: bytes) -> Any:
        if sys.platform == "win32" and stream == PIPE:
            with suppress(UnicodeError):  # The end may have cut a character in two.
                return codec.decode(output)
        # On POSIX, the standard exception holds bytes even in text mode.
        return output or None

    result = ours.result
    error = subprocess.TimeoutExpired(
        given.args,
        timeout if ours.clock == "timeout" and timeout is not None else ours.timeout,
        partial_output(given.stdout, result.stdout_bytes),
        partial_output(given.stderr, result.stderr_bytes),
    )
    if ours.clock != "timeout" or result.survivors or result.search_failed:
        # The standard message cannot mention a budget, an idle timeout or survivors.
        error.add_note(str(ours))
    return error


def _not_started(cause: Exception | None, ours: errors.SpawnError) -> OSError:
    """``Popen``'s own error, unless a scope's look-up or the simulator failed before it."""
    if isinstance(cause, OSError):
        return cause
    return OSError(ours.errno, os.strerror(ours.errno or 0), ours.filename)
