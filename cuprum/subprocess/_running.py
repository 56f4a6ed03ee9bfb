"""Runs one call of a ``subprocess`` function on our engine.

The first half of the file turns the arguments of ``Popen`` into a request for a run. Whatever only
the spawn needs is passed on to ``Popen`` as it came, to be checked and acted on by the standard
code. The engine is told just enough to supervise the run, and to show or simulate it.

The second half makes the call, and gives its result or its error the standard form.
"""

import io
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import field, make_dataclass
from inspect import currentframe, signature
from subprocess import DEVNULL, PIPE, STDOUT, CompletedProcess, SubprocessError
from typing import Any

from cuprum._command.command import Command, CommandSpec
from cuprum._engine.plan import NULL_DEVICE, Connection, Route
from cuprum._options.budget import current_budget
from cuprum._options.routing import CAPTURED, OutputRoute, Routes, has_to_be_read
from cuprum._options.settings import Settings
from cuprum._results import errors
from cuprum._run.api import new_invocation
from cuprum._run.invocation import Invocation
from cuprum._run.planning import plan_run
from cuprum._run.request import RunRequest
from cuprum._run.waiting import drive_to_the_end
from cuprum.subprocess._popen import standard_copy

_NOT_PASSED_ON = {"env", "universal_newlines", "text", "encoding", "errors"}
"""The arguments that we handle ourselves. The planner builds the environment, and ``Codec`` does
the work of text mode."""
_ALWAYS = {"retry": None, "check": False, "max_output": None, "leftovers": "keep"}
"""The options of every call. The standard functions run a command once, whatever a scope says."""

_OPTIONAL = [
    (each.name, Any, field(default=each.default, kw_only=each.kind is each.KEYWORD_ONLY))
    for each in signature(standard_copy().Popen).parameters.values()
    if each.name != "args"
]
PopenArguments: Any = make_dataclass("PopenArguments", ["args", *_OPTIONAL], repr=False)
"""The arguments of one call, as attributes. It takes just what ``Popen`` does."""


def translate(given: PopenArguments, input: bytes | None, timeout: float | None) -> RunRequest:
    """Build the request for a run that behaves as the standard function would."""
    popen = _popen_keywords(given)
    cwd = None if given.cwd is None else os.fsdecode(given.cwd)
    names = () if given.env is None else given.env.items()
    env = tuple((os.fsdecode(name), os.fsdecode(value)) for name, value in names)
    options = {
        "input": input,
        "inherit_env": given.env is None,
        # The standard module leaves the child in our process group, unless it is told not to.
        "terminal": not _leads_own_group(given),
    }
    # Adding 0.0 to the timeout accepts what the standard module does: numbers, but not text.
    limit = {} if timeout is None else {"timeout": timeout + 0.0}
    settings = Settings("run", {**limit, **_ALWAYS, **options})
    if given.cwd is not None and (outer := settings.scope.cwd) is not None:
        popen["cwd"] = os.path.join(outer, os.fsdecode(given.cwd))
    command = Command(CommandSpec(argv_of(given, popen["args"]), cwd, env))
    routes = _routes(given, settings)
    for name, route in routes.outputs.items():
        # This stream has to pass through our pipe, and the user's own argument would override that.
        if route.writers:
            popen.pop(name, None)
    return RunRequest((command,), settings, current_budget.get(), routes=routes, popen=popen)


def _popen_keywords(given: PopenArguments) -> dict[str, Any]:
    """The user's arguments that the launch is to pass on to ``Popen``."""
    popen = {name: value for name, value in vars(given).items() if name not in _NOT_PASSED_ON}
    if not isinstance(given.args, str | bytes | os.PathLike):
        popen["args"] = list(given.args)
    if given.cwd is None:
        del popen["cwd"]  # Passing None on would override a scope's directory.
    for stream in ("stdin", "stdout", "stderr"):
        if popen[stream] not in (None, STDOUT):
            del popen[stream]  # The launch supplies the descriptor.
    if given.pass_fds:
        popen["pass_fds"] = tuple(given.pass_fds)
        for number in map(int, popen["pass_fds"]):
            if number >= 0:  # Popen has its own error for the others.
                os.fstat(number)  # See ``_connection``.
    return popen


def _leads_own_group(given: PopenArguments) -> bool:
    """Whether the child leads a group that it cannot leave, and so may be signalled by group."""
    if sys.platform == "win32":
        return bool(given.creationflags & subprocess.CREATE_NEW_PROCESS_GROUP)
    return bool(given.start_new_session)


def argv_of(given: PopenArguments, args: Any) -> tuple[str, ...]:
    """The command as scopes, observers and the simulator see it. ``Popen`` gets the original."""
    is_one_word = isinstance(args, str | bytes | os.PathLike)
    words = [os.fsdecode(word) for word in ([args] if is_one_word else args)]
    if sys.platform == "win32":
        line = args if isinstance(args, str) else subprocess.list2cmdline(words)
        if given.shell:
            words = [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/c", line]
        elif isinstance(args, str):
            # Windows lets a quote stay open to the end of the line, and shlex does not.
            closed = line + '"' * (line.count('"') % 2)
            splitter = shlex.shlex(closed, posix=True)
            splitter.whitespace_split, splitter.quotes = True, '"'
            splitter.escape = splitter.commenters = ""
            words = list(splitter) or [line]
    elif given.shell:
        words = [os.fsdecode(given.executable or "/bin/sh"), "-c", *words]
    if not words and given.executable is None:
        raise IndexError("the list of arguments is empty")
    return tuple(words or [os.fsdecode(given.executable)])


def _routes(given: PopenArguments, settings: Settings) -> Routes:
    """Decide where the three streams go, by the rules of ``Popen``."""

    def output(stream: Any, number: int) -> OutputRoute:
        if stream == PIPE:
            return CAPTURED
        direct = _connection(stream, number)
        # A scope may want the output masked, or watched for its idle limit.
        if direct.route is not Route.DEVNULL and has_to_be_read("", direct, settings):
            return OutputRoute(None, writers=(direct.number,))
        return OutputRoute(direct)

    if given.stdout == STDOUT:
        raise ValueError("STDOUT can only be used for stderr")
    stdin = None if given.stdin == PIPE else _connection(given.stdin, 0)
    stdout = output(given.stdout, 1)
    return Routes(stdin, stdout, None if given.stderr == STDOUT else output(given.stderr, 2))


def _connection(stream: Any, number: int) -> Connection:
    """Convert a stream argument other than ``PIPE`` or ``STDOUT``. ``number`` is 0, 1 or 2."""
    if stream is None:
        return Connection(Route.INHERIT, number)
    if stream == DEVNULL:
        return NULL_DEVICE
    descriptor = stream if isinstance(stream, int) else stream.fileno()
    # This raises what ``Popen`` would for a closed descriptor. It has to be checked early, since
    # one of the run's own pipes could be given that free number.
    os.fstat(descriptor)
    return Connection(Route.DESCRIPTOR, descriptor)


# Making the call, and converting its result

# If something else has reaped the child, its status is lost. The standard module then reports 0,
# which claims a success that nobody saw. We report 255, as asyncio does.
_UNKNOWN_STATUS = 255


def _users_depth() -> int:
    """The stack level of the user's call, seen from our caller, for a warning to name its line."""
    frame, depth = currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("subprocess", __package__)):
        frame, depth = frame.f_back, depth + 1
    return depth


class Codec:
    """Converts one call's input and output as the standard module does, in text mode or not."""

    def __init__(self, given: PopenArguments) -> None:
        text, newlines = given.text, given.universal_newlines
        if text is not None and newlines is not None and bool(text) != bool(newlines):
            raise SubprocessError("text and universal_newlines disagree; pass only one of them")
        self._codec: tuple[str, str] | None = None
        """The encoding and the error handler, or None unless a pipe is in text mode."""
        if given.encoding or given.errors or text or newlines:
            encoding = io.text_encoding(given.encoding, _users_depth())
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
    """One call of a standard function, planned for the engine but not yet started.

    The owner drives ``call`` to its end, and then asks ``completed`` for the standard result.
    """

    def __init__(
        self, given: PopenArguments, input: Any, timeout: float | None, make: Any = new_invocation
    ) -> None:
        """``make`` turns the planned run into an ``Invocation``."""
        self._given, self._timeout, self._codec = given, timeout, Codec(given)
        self._request = translate(given, self._codec.encode(input), timeout)
        self.call: Invocation = make(plan_run(self._request))

    def completed(self) -> CompletedProcess[Any]:
        """Once the call has ended, return its result or raise its error."""
        call, given, codec = self.call, self._given, self._codec
        error = call.error()
        if isinstance(error, errors.TimeoutExpired):
            raise self._timed_out(error)
        if isinstance(error, errors.SpawnError) and not isinstance(error, errors.ProgramNotAllowed):
            if call.view is not None and isinstance(own := call.view.shared.launch.error, OSError):
                raise own
            # A scope's look-up or the simulator failed before ``Popen`` could raise its own error.
            raise OSError(error.errno, os.strerror(error.errno or 0), error.filename)
        result = call.checked_result()
        no_status = 0 if self._request.settings.dry_run else _UNKNOWN_STATUS
        code = no_status if result.returncode is None else result.returncode
        stdout = codec.decode(result.stdout_bytes) if given.stdout == PIPE else None
        stderr = codec.decode(result.stderr_bytes) if given.stderr == PIPE else None
        return CompletedProcess(given.args, code, stdout, stderr)

    def _timed_out(self, ours: errors.TimeoutExpired) -> subprocess.TimeoutExpired:
        """Convert our timeout error to the standard one, with the output that had come by then."""
        given, result, timeout = self._given, ours.result, self._timeout
        stdout = self._partial_output(given.stdout, result.stdout_bytes)
        stderr = self._partial_output(given.stderr, result.stderr_bytes)
        seconds = timeout if ours.clock == "timeout" and timeout is not None else ours.timeout
        error = subprocess.TimeoutExpired(given.args, seconds, stdout, stderr)
        if ours.clock != "timeout" or result.survivors or result.search_failed:
            # The standard message cannot mention a budget, an idle timeout or survivors.
            error.add_note(str(ours))
        return error

    def _partial_output(self, stream: object, output: bytes) -> Any:
        if sys.platform == "win32" and stream == PIPE:
            with suppress(UnicodeError):  # The end may have cut a character in two.
                return self._codec.decode(output)
        # On POSIX, the standard exception holds bytes even in text mode.
        return output or None


def complete(given: PopenArguments, input: Any, timeout: float | None) -> CompletedProcess[Any]:
    """Run one call to its end."""
    standard = StandardCall(given, input, timeout)
    drive_to_the_end(standard.call, standard.call.from_start_to_result())
    return standard.completed()
