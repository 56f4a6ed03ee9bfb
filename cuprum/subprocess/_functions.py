"""Our versions of ``run``, ``call`` and the four other functions of ``subprocess``.

Each takes the standard function's arguments and raises its errors, but runs the command on our
engine, through ``_running.py``. Type checkers see the standard signatures in place of these.
"""

from subprocess import DEVNULL, PIPE, STDOUT, CalledProcessError, CompletedProcess
from typing import Any

from cuprum.subprocess._patches import honouring_patches
from cuprum.subprocess._running import PopenArguments, complete

# Three of our frames lie between the user's code and ``complete``: the decorator, one of the six
# functions, and one helper. An ``EncodingWarning`` needs that count to name the user's line.
_DEPTH = 3


@honouring_patches
def run(
    *popenargs: Any,
    input: Any = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
    **kwargs: Any,
) -> CompletedProcess[Any]:
    """:func:`subprocess.run`, but a timeout or an interruption ends the whole tree."""
    return _run(PopenArguments(*popenargs, **kwargs), input, capture_output, timeout, check)


def _run(
    given: PopenArguments,
    input: Any = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
) -> CompletedProcess[Any]:
    """The body of ``run``, which the other functions call so as not to check twice for patches."""
    if input is not None:
        if given.stdin is not None:
            raise ValueError("stdin and input arguments may not both be used.")
        given.stdin = PIPE
    if capture_output:
        if given.stdout is not None or given.stderr is not None:
            raise ValueError("stdout and stderr arguments may not be used with capture_output.")
        given.stdout = given.stderr = PIPE
    completed = complete(given, input, timeout, _DEPTH)
    if check:
        completed.check_returncode()
    return completed


@honouring_patches
def call(*popenargs: Any, timeout: float | None = None, **kwargs: Any) -> int:
    """:func:`subprocess.call`, but a timeout or an interruption ends the whole tree."""
    return _without_output(PopenArguments(*popenargs, **kwargs), timeout).returncode


@honouring_patches
def check_call(*popenargs: Any, timeout: float | None = None, **kwargs: Any) -> int:
    """:func:`subprocess.check_call`, but a timeout or an interruption ends the whole tree."""
    completed = _without_output(PopenArguments(*popenargs, **kwargs), timeout)
    if completed.returncode:
        raise CalledProcessError(completed.returncode, completed.args)
    return 0


@honouring_patches
def check_output(*popenargs: Any, timeout: float | None = None, **kwargs: Any) -> Any:
    """:func:`subprocess.check_output`, but a timeout or an interruption ends the whole tree."""
    for name in ("stdout", "check"):
        if name in kwargs:
            raise ValueError(f"{name} argument not allowed, it will be overridden.")
    input, capture_output = kwargs.pop("input", ...), kwargs.pop("capture_output", False)
    # Unlike ``run``, the standard ``check_output`` takes ``input=None`` for empty input. Empty
    # bytes serve for that in text mode too.
    input = None if input is ... else b"" if input is None else input
    kwargs["stdout"] = PIPE
    given = PopenArguments(*popenargs, **kwargs)
    return _run(given, input, capture_output, timeout, check=True).stdout


@honouring_patches
def getstatusoutput(
    cmd: Any, *, encoding: str | None = None, errors: str | None = None
) -> tuple[int, str]:
    """:func:`subprocess.getstatusoutput`, but an interruption ends the whole tree."""
    completed = _run(_in_a_shell(cmd, encoding, errors))
    return completed.returncode, completed.stdout.removesuffix("\n")


@honouring_patches
def getoutput(cmd: Any, *, encoding: str | None = None, errors: str | None = None) -> str:
    """:func:`subprocess.getoutput`, but an interruption ends the whole tree."""
    output: str = _run(_in_a_shell(cmd, encoding, errors)).stdout
    return output.removesuffix("\n")


def _in_a_shell(cmd: Any, encoding: str | None, errors: str | None) -> PopenArguments:
    """The arguments with which the standard ``getoutput`` and ``getstatusoutput`` run a command."""
    return PopenArguments(
        cmd, shell=True, stdout=PIPE, stderr=STDOUT, text=True, encoding=encoding, errors=errors
    )


def _without_output(given: PopenArguments, timeout: float | None) -> CompletedProcess[Any]:
    """Run for ``call`` or ``check_call``, sending to DEVNULL any output that was to be piped.

    These give the caller no way to read a pipe. Capturing it would only fill memory, and make us
    wait for the pipe to close.
    """
    if given.stdout == PIPE:
        given.stdout = DEVNULL
    if given.stderr == PIPE:
        given.stderr = DEVNULL
    return complete(given, None, timeout, _DEPTH)
