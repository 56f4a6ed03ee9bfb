"""Our versions of ``run``, ``call`` and the four other functions of ``subprocess``.

``run`` and ``call`` take the standard arguments and raise the standard errors, but run the command
on our engine, through ``_running.py``. The other four are the standard code, made to call these
two. Type checkers see the standard signatures in place of ours.
"""

from subprocess import DEVNULL, PIPE, CompletedProcess
from typing import Any

from cuprum.subprocess._patches import built_on, honouring_patches
from cuprum.subprocess._running import PopenArguments, complete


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
    given = PopenArguments(*popenargs, **kwargs)
    if input is not None:
        if given.stdin is not None:
            raise ValueError("stdin and input arguments may not both be used.")
        given.stdin = PIPE
    if capture_output:
        if given.stdout is not None or given.stderr is not None:
            raise ValueError("stdout and stderr arguments may not be used with capture_output.")
        given.stdout = given.stderr = PIPE
    completed = complete(given, input, timeout)
    if check:
        completed.check_returncode()
    return completed


@honouring_patches
def call(*popenargs: Any, timeout: float | None = None, **kwargs: Any) -> int:
    """:func:`subprocess.call`, but a timeout or an interruption ends the whole tree."""
    given = PopenArguments(*popenargs, **kwargs)
    # The caller has no way to read a pipe. Capturing it would only fill memory, and make us wait
    # for the pipe to close.
    if given.stdout == PIPE:
        given.stdout = DEVNULL
    if given.stderr == PIPE:
        given.stderr = DEVNULL
    return complete(given, None, timeout).returncode


check_call = built_on(call, "check_call")
check_output = built_on(run, "check_output")
getstatusoutput = built_on(check_output, "getstatusoutput")
getoutput = built_on(getstatusoutput, "getoutput")
