"""The interface of the command line: its flags, its own exit codes, and how it reports an error."""

import argparse
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from cuprum._command.display import escape
from cuprum._options.values import Limits

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)"
_STARTS_A_DURATION = re.compile(r"-?\.?\d|inf(inity)?$", re.IGNORECASE)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LIMITS = ("memory", "cpu_time", "processes")

# These are the exit codes of coreutils' ``timeout``.
TIMED_OUT, OUR_ERROR, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127


class Request(NamedTuple):
    """What the command line asks for. ``options`` are those of ``run``."""

    command: list[str]
    options: dict[str, Any]
    report: str | None
    preserve_status: bool
    is_quiet: bool
    """Whether a timeout passes without a message, as it does under ``timeout`` without ``-v``."""
    reports_kill: bool
    """Whether a timeout that took SIGKILL gives code 137, as it does under ``timeout``."""


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with our own exit code."""

    def error(self, message: str) -> NoReturn:
        sys.exit(print_error(f"{message} (see --help)", OUR_ERROR))


def parse(argv: Sequence[str] | None) -> Request:
    """Parse the command line, or exit with a message if it has a mistake."""
    parser = _parser()
    options = vars(parser.parse_args(argv))
    if options.pop("version", False):
        from importlib.metadata import version

        print(f"cuprum {version('cuprum')}")
        sys.exit(0)
    command = _without_dashes(options.pop("command"))
    # Nearly no program's name starts like a number, so such a word is meant as a duration.
    first = "".join(command[:1]) if "timeout" not in options else ""
    has_duration = bool(_STARTS_A_DURATION.match(first)) and not shutil.which(first)
    try:
        if has_duration:
            options["timeout"], command = _or_never(first), _without_dashes(command[1:])
        if limits := {name: options.pop(name) for name in _LIMITS if name in options}:
            options["limits"] = Limits(**limits)
    except (ValueError, argparse.ArgumentTypeError) as error:
        parser.error(str(error))
    if not command:
        parser.error("no program was given")
    if reports_kill := "kill_after" in options:
        options["grace"] = options.pop("kill_after")
    options.pop("foreground", None)
    is_quiet = not options.pop("verbose", False) and has_duration
    report, preserve_status = options.pop("report", None), options.pop("preserve_status", False)
    return Request(command, options, report, preserve_status, is_quiet, reports_kill)


def _without_dashes(words: list[str]) -> list[str]:
    return words[words[:1] == ["--"] :]


def _parser() -> _Parser:
    parser = _Parser(
        prog="cuprum",
        usage="cuprum [OPTION ...] [D] [--] PROGRAM [ARG ...]",
        description="Run a program under a timeout that holds. A duration D is 30, 1.5s, 2m, 1h "
        "or 1d. As with timeout, one before the program is its time limit, where 0 means none.",
        epilog="The exit code is the program's own, 128+N for signal N, 124 if it timed out or "
        "passed a limit, 125 for an error of ours, 126 if it is not executable, "
        "and 127 if it was not found.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--timeout", metavar="D", type=duration, help="wall time for the whole run")
    add("--idle-timeout", metavar="D", type=duration, help="how long it may do nothing")
    add("--grace", metavar="D", type=duration, help="from the signal to SIGKILL (default: 2)")
    meaning = "what a timeout sends (default: TERM)"
    add("-s", "--signal", dest="stop_signal", metavar="NAME", type=signal_number, help=meaning)
    add("--memory", metavar="SIZE", type=size, help="for the whole tree, such as 512M or 1.5GiB")
    add("--cpu-time", metavar="D", type=duration, help="for the whole tree")
    add("--processes", metavar="N", type=int, help="how many the tree may have at once")
    add("-k", "--kill-after", metavar="D", type=_or_never, help="like --grace, but exit with 137")
    add("-p", "--preserve-status", action="store_true", help="exit as the program did, always")
    add("-v", "--verbose", action="store_true", help="with a bare D, say so if it times out")
    add("-f", "--foreground", action="store_true", help="no effect: the terminal is shared anyway")
    add("--version", action="store_true", help="print the version and exit")
    add("--report", metavar="FILE", help="write the result there as JSON")
    add("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


def duration(text: str) -> float:
    """Parse a duration such as ``30``, ``1.5s`` or ``2m`` into seconds."""
    parts = re.fullmatch(_NUMBER + r" ?([smhd]?)", text.strip().lower())
    if parts is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30, 1.5s, 2m or 1h")
    return float(parts[1]) * _SECONDS[parts[2]]


def _or_never(text: str) -> float | None:
    """Parse a duration of ``timeout``, for which both 0 and infinity mean no limit."""
    return None if text.lower() in ("inf", "infinity") else duration(text) or None


def size(text: str) -> int:
    """Parse a size into bytes. As in coreutils, M and MiB count in 1024s, and MB in 1000s."""
    parts = re.fullmatch(_NUMBER + r" ?(?:([kmgt])(i|ib|b)?|b)?", text.strip().lower())
    if parts is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M, 2g or 1.5GiB")
    power = " kmgt".index(parts[2] or " ")
    return int(min(float(parts[1]), 2.0**63) * (1000 if parts[3] == "b" else 1024) ** power)


def signal_number(text: str) -> int:
    name = text.strip().upper().removeprefix("SIG")
    number = int(name) if name.isdecimal() else signal.Signals.__members__.get(f"SIG{name}")
    if number is None or number not in signal.valid_signals():
        raise argparse.ArgumentTypeError(f"{text!r} is not a signal such as TERM, SIGINT or 1")
    return int(number)


def print_error(message: str, code: int) -> int:
    """Write the message to stderr as one line, and return ``code`` for the caller to exit with."""
    with suppress(OSError):
        os.write(2, f"cuprum: {escape(_on_one_line(message))}\n".encode())
    return code


def _on_one_line(message: str) -> str:
    """Fold the table of processes that ends a timeout's message into the first line."""
    summary, _, table = message.partition("\n  running | ")
    rows = [re.sub(r"  +", ", ", row.lstrip(" |")) for row in table.split("\n")]
    return f"{summary}; running: {'; '.join(rows)}" if table else summary
