"""Runs the program for the ``cuprum`` command, and exits as the program did.

The program should not notice that we are there. It gets our descriptors and our terminal, and the
signals that are sent to us are forwarded to it.
"""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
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
from cuprum._run.planning import RunRequest, plan_run
from cuprum._run.run import Run
from cuprum._run.signals import STOP_SIGNALS, SignalHandlers
from cuprum._run.waiting import drive_to_the_end
from cuprum._system.engines import retire_idle_supervisors

if sys.platform != "win32":
    import resource

    from cuprum._cli.group_signals import group_signal_test

_SIGKILL = 9


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code, or die of the signal that has stopped us."""
    stop_signals: list[int] = []
    code = _run_and_report(parse(argv), stop_signals)
    if stop_signals:
        _die_of(stop_signals[0])
    return code


def _die_of(number: int) -> None:
    """End this process with the signal's default action.

    A shell ends its script after Ctrl-C only if the command died of the signal. To the shell, an
    exit with 130 means that the command has dealt with it. As pid 1 we survive the signal, and
    return.
    """
    if sys.platform != "win32":
        retire_idle_supervisors()
        # SIGQUIT would otherwise write a core dump of this wrapper, which is of no use to anyone.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _run_and_report(request: Request, stop_signals: list[int]) -> int:
    """Run the program, write any report, and return the exit code.

    Any signals that tell us to stop meanwhile are added to ``stop_signals``.
    """
    try:
        if request.report is not None:
            report.check_writable(request.report)
        try:
            run = _prepare(request)
        except (TypeError, ValueError) as error:
            return print_error(str(error), OUR_ERROR)
        code = _exit_code(run, request, stop_signals)
        if request.report is not None and run.result is not None:
            report.write_report(request.report, run.result, code)
    except OSError as error:
        return print_error(
            f"cannot write the report {request.report!r}: {error.strerror}", OUR_ERROR
        )
    return code


def _prepare(request: Request) -> Run:
    """Plan a run that inherits all that we did, without starting it."""
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), INHERIT)
    options["env"] = callers_locale()
    if sys.platform != "win32":
        # Share the terminal only from the foreground. In the background, a program that read it
        # would have our whole group suspended, and with it the timer that enforces the timeout.
        options.update(terminal=is_in_foreground(), pass_fds=_inherited_descriptors())
    commands, settings = commands_of(request.command), Settings("cuprum", options | request.options)
    return Run(plan_run(RunRequest(commands, settings)))


def _inherited_descriptors() -> list[int]:
    """The extra descriptors that we were started with. Python's own are never inheritable."""
    return [number for number in open_descriptors() if number > 2 and os.get_inheritable(number)]


def _exit_code(run: Run, request: Request, stop_signals: list[int]) -> int:
    """Run the program, print any error of ours, and return the code that we should exit with."""
    try:
        _wait_for(run, stop_signals)
        if stop_signals:
            return 128 + stop_signals[0]
        run.checked_result()
    except errors.CommandFailed as error:
        return _status(error)
    except (errors.TimeoutExpired, errors.LimitExceeded) as error:
        print_error(str(error), TIMED_OUT)
        # As with coreutils' ``timeout``, ``--signal KILL`` gives the program's 137 and not 124.
        as_it_ended = request.preserve_status or run.settings.stop_signal == _SIGKILL
        has_status = error.result.returncode is not None
        return _status(error) if as_it_ended and has_status else TIMED_OUT
    except errors.ProgramNotFound as error:
        return print_error(str(error), NOT_FOUND)
    except errors.ProgramNotExecutable as error:
        return print_error(str(error), NOT_EXECUTABLE)
    except Exception as error:
        return print_error(str(error), OUR_ERROR)
    return 0


def _status(error: errors.CommandFailed | errors.TimeoutExpired | errors.LimitExceeded) -> int:
    """The program's status as a shell reports it: its exit code, or 128 plus the fatal signal."""
    if (code := error.result.returncode) is None:
        return print_error(str(error), OUR_ERROR)
    return 128 - code if code < 0 else code


def _wait_for(run: Run, stop_signals: list[int]) -> None:
    """Run the program to its end, forwarding signals."""

    def forward(number: int, frame: object) -> None:
        # Signal only the program. Its children may have no handler, and would be killed.
        run.tree.send_signal(number, whole_group=False)

    if sys.platform != "win32":
        # If we inherited SIGCHLD as ignored, the system would discard the exit code.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _install_handler(("SIGUSR1", "SIGUSR2"), forward)
    # As with coreutils' ``timeout``, SIGALRM makes the run time out at once.
    _install_handler(("SIGALRM",), lambda number, frame: run.tree.time_out(run.started_at))
    with ExitStack() as stack:
        went_to_the_group: Callable[[int], bool] = _never
        if sys.platform != "win32" and run.settings.terminal:
            went_to_the_group = stack.enter_context(group_signal_test())
        handlers = SignalHandlers(went_to_the_group, always_forward=True)
        # ``handlers`` replaces these handlers for its block, and puts them back afterwards. They
        # only record the signal, so that a late one cannot kill us before the report is written.
        _install_handler(STOP_SIGNALS, lambda number, frame: stop_signals.append(number))
        with suppress(KeyboardInterrupt, SystemExit), handlers:
            drive_to_the_end(run, run.from_start_to_result())
    if handlers.received is not None:
        stop_signals.insert(0, handlers.received)


def _never(number: int) -> bool:
    return False


def _install_handler(names: Sequence[str], handler: Callable[[int, Any], None]) -> None:
    for name in names:
        # A signal that we inherited as ignored, as under nohup, stays ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), handler)
