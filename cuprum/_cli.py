"""The command line: a thin layer for shell scripts and CI steps."""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from cuprum._command.display import escape
from cuprum._options.scope import scope
from cuprum._options.streams import INHERIT
from cuprum._results import errors
from cuprum._results.events import Event, Finished
from cuprum._results.result import Result
from cuprum._run.handle import ForwardedSignal
from cuprum._run.run import run_sync

TIMED_OUT, OUR_ERROR, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with our own exit code."""

    def error(self, message: str) -> NoReturn:
        sys.exit(_complain(f"{message} (see --help)", OUR_ERROR))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    command, report_path = options.pop("command"), options.pop("report", None)
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("no program was given")
    results: list[Result] = []

    def note_result(event: Event) -> None:
        if isinstance(event, Finished):
            results.append(event.result)

    try:
        with ExitStack() as stack:
            # Opened first, so that a bad path is found before the program has run.
            report = None if report_path is None else stack.enter_context(open(report_path, "w"))
            with scope(observe=note_result):
                code, clock = _run(command, options)
            if report is not None and results:
                print(json.dumps(_as_json(results[0], code, clock), indent=2), file=report)
    except OSError as error:
        return _complain(f"cannot write the report {report_path!r}: {error.strerror}", OUR_ERROR)
    return code


def _parser() -> _Parser:
    parser = _Parser(
        prog="cuprum",
        usage="cuprum [--timeout D] [--idle-timeout D] [--grace D] [--report FILE] "
        "-- PROGRAM [ARG ...]",
        description="Run a program under a timeout that holds. A duration D is 30, 1.5s, 2m or 1h.",
        epilog="The exit code is the program's own, 128+N for signal N, 124 if it timed out, 125 "
        "for an error of ours, 126 if it is not executable, and 127 if it was not found.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for flag, meaning in (
        ("--timeout", "wall time for the whole run"),
        ("--idle-timeout", "how long it may go without output or work"),
        ("--grace", "from SIGTERM to SIGKILL (default: 2)"),
    ):
        parser.add_argument(flag, metavar="D", type=_duration, help=meaning)
    parser.add_argument("--report", metavar="FILE", help="write the result there as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


def _duration(text: str) -> float:
    parts = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smh]?)", text.strip().lower())
    if parts is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30, 1.5s, 2m or 1h")
    return float(parts[1]) * _UNITS[parts[2]]


def _run(command: list[str], options: dict[str, Any]) -> tuple[int, str | None]:
    """The exit code, and the clock that fired."""
    try:
        _handle_stop_signals(_interrupt)
        try:
            run_sync(command, stdin=INHERIT, stdout=INHERIT, stderr=INHERIT, **options)
        finally:
            _handle_stop_signals(lambda number, frame: None)  # The report is still to be written.
    except ForwardedSignal as interruption:
        return 128 + interruption.signal, None
    except errors.CommandFailed as error:
        code = error.result.returncode
        if code is None:
            return _complain(str(error), OUR_ERROR), None
        return 128 - code if code < 0 else code, None
    except errors.TimeoutExpired as error:
        return _complain(str(error), TIMED_OUT), error.clock
    except errors.ProgramNotFound as error:
        return _complain(str(error), NOT_FOUND), None
    except errors.ProgramNotExecutable as error:
        return _complain(str(error), NOT_EXECUTABLE), None
    except Exception as error:
        return _complain(str(error), OUR_ERROR), None
    return 0, None


def _handle_stop_signals(handler: Any) -> None:
    for name in _STOP_SIGNALS:
        # One that we inherited as ignored, as under nohup, stays ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), handler)
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or we could not learn the exit code.


def _interrupt(number: int, frame: object) -> NoReturn:
    raise ForwardedSignal(number)


def _complain(message: str, code: int) -> int:
    with suppress(OSError):
        os.write(2, f"cuprum: {escape(message)}\n".encode())
    return code


def _as_json(result: Result, code: int, clock: str | None) -> dict[str, object]:
    (stage,) = result.stages
    return {
        "argv": stage.argv,
        "pid": stage.pid,
        "outcome": result.outcome.value,
        "ok": result.ok,
        "returncode": result.returncode,
        "exit_code": code,
        "clock": clock,
        "duration": result.duration,
        "terminated": stage.terminated,
        "killed": stage.killed,
        "late": result.late,
        "survivors": result.survivors,
    }
