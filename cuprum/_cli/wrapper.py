"""Runs the program for the ``cuprum`` command, and exits as the program did.

The program should not notice that we are there. It gets our descriptors and our terminal, and the
signals that are sent to us are forwarded to it.
"""

import errno
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from cuprum._cli import report
from cuprum._cli.flags import (
    NOT_EXECUTABLE,
    NOT_FOUND,
    OUR_ERROR,
    TIMED_OUT,
    Request,
    parse,
    print_error,
)
from cuprum._cli.inheritance import callers_locale, open_descriptors
from cuprum._command.command import commands_of
from cuprum._host.signals import is_in_foreground
from cuprum._options.settings import Settings
from cuprum._options.values import INHERIT
from cuprum._results import errors
from cuprum._run.planning import plan_run
from cuprum._run.request import RunRequest
from cuprum._run.run import Run
from cuprum._run.signals import STOP_SIGNALS, SignalHandlers
from cuprum._run.waiting import drive_to_the_end
from cuprum._system.engines import retire_idle_supervisors

if sys.platform != "win32":
    import resource

    from cuprum._cli.group_signals import group_signal_test

_SIGKILL = 9
_CANNOT_START: dict[type, int] = {
    errors.ProgramNotFound: NOT_FOUND,
    errors.ProgramNotExecutable: NOT_EXECUTABLE,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code, or die of the signal that has stopped us."""
    request, stop_signals = parse(argv), list[int]()
    try:
        if request.report is not None:
            report.write(request.report, None)
        run = _run(request.command, request, stop_signals)
        code = 128 + stop_signals[0] if stop_signals else _exit_code(run, request)
        if request.report is not None and run.result is not None:
            report.write(request.report, run.result.to_dict() | {"exit_code": code})
    except Exception as error:
        code = print_error(str(error), OUR_ERROR)
    # A shell ends its script after Ctrl-C only if the command died of the signal. To the shell, an
    # exit with 130 means that the command has dealt with it. As pid 1 we survive the signal.
    if sys.platform != "win32" and stop_signals:
        retire_idle_supervisors()
        # SIGQUIT would otherwise write a core dump of this wrapper, which is of no use to anyone.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(stop_signals[0], signal.SIG_DFL)
        signal.raise_signal(stop_signals[0])
    return code


def _run(command: list[str], request: Request, stop_signals: list[int]) -> Run:
    """Run the command with all that we inherited. Signals to stop are added to ``stop_signals``."""
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), INHERIT)
    options["env"] = callers_locale()
    if sys.platform != "win32":
        # Share the terminal only from the foreground. In the background, a program that read it
        # would have our whole group suspended, and with it the timer that enforces the timeout.
        options["terminal"] = is_in_foreground()
        # Python's own descriptors are never inheritable.
        options["pass_fds"] = [n for n in open_descriptors() if n > 2 and os.get_inheritable(n)]
    settings = Settings("cuprum", options | request.options)
    run = Run(plan_run(RunRequest(commands_of(command), settings)))
    _wait_for(run, stop_signals)
    error = None if stop_signals else run.error()
    # As ``timeout`` and every shell do, take a file with no #! line for a shell script.
    if isinstance(error, OSError) and error.errno == errno.ENOEXEC and command[0] != "/bin/sh":
        return _run(["/bin/sh", "--", error.filename, *command[1:]], request, stop_signals)
    return run


def _exit_code(run: Run, request: Request) -> int:
    """Print any error of ours, and return the code that we should exit with."""
    assert run.result is not None
    result, error = run.result, run.error()
    # As a shell reports it: the exit code, or 128 plus the fatal signal.
    status = code if (code := result.returncode) is None or code >= 0 else 128 - code
    if error is None or (isinstance(error, errors.CommandFailed) and status is not None):
        return status or 0
    if not isinstance(error, errors.TimeoutExpired | errors.LimitExceeded):
        return print_error(str(error), _CANNOT_START.get(type(error), OUR_ERROR))
    is_routine = getattr(error, "clock", None) == "timeout" and not result.survivors
    if not (request.is_quiet and is_routine and not result.search_failed):
        print_error(str(error), TIMED_OUT)
    by_kill = run.settings.stop_signal == _SIGKILL or (request.reports_kill and code == -_SIGKILL)
    return status if status is not None and (request.preserve_status or by_kill) else TIMED_OUT


def _wait_for(run: Run, stop_signals: list[int]) -> None:
    """Run the program to its end, forwarding signals."""
    if sys.platform != "win32":
        # If we inherited SIGCHLD as ignored, the system would discard the exit code.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # These go only to the program. Its children may have no handler, and would be killed.
    _install_handler(("SIGUSR1", "SIGUSR2"), partial(run.tree.send_signal, whole_group=False))
    # As with coreutils' ``timeout``, SIGALRM makes the run time out at once.
    _install_handler(("SIGALRM",), lambda number: run.tree.time_out(run.started_at))
    with ExitStack() as stack:
        handlers = SignalHandlers(always_forward=True)
        if sys.platform != "win32" and run.settings.terminal:
            handlers = SignalHandlers(stack.enter_context(group_signal_test()), always_forward=True)
        # ``handlers`` replaces these handlers for its block, and puts them back afterwards. They
        # only record the signal, so that a late one cannot kill us before the report is written.
        _install_handler(STOP_SIGNALS, stop_signals.append)
        with suppress(KeyboardInterrupt, SystemExit), handlers:
            drive_to_the_end(run, run.from_start_to_result())
    if handlers.received is not None:
        stop_signals.insert(0, handlers.received)


def _install_handler(names: Sequence[str], handler: Callable[[int], object]) -> None:
    for name in names:
        # A signal that we inherited as ignored, as under nohup, stays ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, frame: handler(number))
