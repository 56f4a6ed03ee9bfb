"""Builds what we send to start a remote stage, and picks the reports out of what comes back.

A connection starts in two steps. The client runs a one-line bootstrap (see ``planning.py``),
which reads ``remote_side.sh`` from stdin (``opening``). Whenever the script is ready, we can send
it a run (``start_frame``). The top of the script describes the rest.

A *token* is a random word that starts each report, so that the program's output cannot be mistaken
for one. A *mark* is a word in the environment by which the script finds a stage's processes.
"""

import errno
import os
import shlex
import signal
from collections.abc import Iterator

from cuprum._command.via import join_remote, quote_remote_path
from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import MARK_VARIABLE, Plan, Route, StagePlan
from cuprum._host.shell_code import load_shell_code

# The script is in braces, so that none of it runs if the connection cuts it short.
_SCRIPT = b"{\n%b\n}" % load_shell_code(__file__, "remote_side.sh")
_FOR_EVER = _NO_PID = 2**31 - 1
"""Stands for no time limit, and is too large to be the pid of any process."""
_NANOSECONDS_PER_HUNDREDTH = 10_000_000
_LONGEST_REPORT = 4096


def script_mark(mark: str) -> str:
    """Return the mark that a session's remote scripts carry, given the mark of its clean-up run.

    Neither of the two marks contains the other, so a search for one never finds the other.
    """
    return mark.removesuffix("remote") + "script"


def opening(token: str, plan: Plan, is_kept: bool, saves: bool) -> bytes:
    """Return the first bytes that we send: a line that sets the script's variables, and the script.

    ``saves`` says that the connection is for a session's scripts, which have a state to send back.
    """
    earlier = ""
    if plan.earlier_marks:
        patience = hundredths(plan.policy.grace) if plan.lost_a_connection else 0
        marks = f"({'|'.join(plan.earlier_marks)})"
        earlier = run_settings(plan, marks, program=_NO_PID, patience=patience)
    settings = _assignments(
        cuprum_token=token, cuprum_is_kept=is_kept, cuprum_saves=saves, cuprum_earlier=earlier
    )
    # A shell's ``read`` takes one byte at a time, which is slow. So the first line is short, and
    # has ``dd`` fetch the script in one block.
    fetch = f"dd bs={len(_SCRIPT)} count=1 iflag=fullblock 2>/dev/null"
    fail = "echo 'the remote side needs a dd that has iflag=fullblock' >&2"
    return f'{settings}; eval "$({fetch} || {fail})"\n'.encode() + _SCRIPT


def run_settings(plan: Plan, mark: str, **others: object) -> str:
    """Return the assignments that tell the script how to find and stop a run's processes."""
    return _assignments(
        mark=mark,
        script_mark=script_mark(mark),
        stop_signal=signal_name(plan.policy.stop_signal),
        grace=hundredths(plan.policy.grace),
        leftovers=plan.policy.leftovers.value,
        stages_only=plan.policy.stages_only,
        **others,
    )


def _assignments(**values: object) -> str:
    """Write shell assignments on one line. False becomes an empty value."""
    texts = {name: "" if value is False else str(value) for name, value in values.items()}
    return " ".join(f"{name}={shlex.quote(text)}" for name, text in texts.items())


def start_frame(
    plan: Plan, stage: StagePlan, mark: str, timeout: str, pids: dict[str, int]
) -> bytes:
    """Return the frame that starts a stage's program. ``pids`` are as the remote side reported."""
    assert stage.remote is not None
    outer, has_input = plan.outer_run, stage.descriptors[0].route is not Route.DEVNULL
    code = _command(stage, mark if outer is None else f"{script_mark(outer)} {mark}", has_input)
    facts = {"program": pids["program"], "relay": pids["stdout"], "timeout": timeout}
    settings = run_settings(plan, mark, command_size=len(code), has_input=has_input, **facts)
    data = code + (stage.remote.given or b"")
    return b"start %d %b\n%b" % (len(data), settings.encode(), data)


def _command(stage: StagePlan, marks: str, has_input: bool) -> bytes:
    """The shell code that sets up the directory and environment, and execs the program.

    Only built-in commands are given the environment's values, so none shows in a process list.
    """
    assert stage.remote is not None
    # The remote shell may itself be inside a run of cuprum, whose marks the program has to keep. We
    # hold them in $1, where clearing the environment cannot reach them.
    steps = [f'set -- "${MARK_VARIABLE}" {shlex.join(stage.argv)}']
    if stage.remote.given is not None:
        steps.append(f"give {len(stage.remote.given)}")
    if stage.cwd is not None:
        # With a bare name, ``cd`` would search CDPATH, or take "-" for the previous directory.
        directory = quote_remote_path(join_remote(".", stage.cwd))
        steps.append(f"cd -P {directory} || refuse directory")
    if stage.remote.umask is not None:
        steps.append(f"umask {stage.remote.umask:03o}")
    if not stage.env.inherits:
        steps.append("clear_environment")
    for name, value in stage.env.changes.items():
        change = f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        steps.append(f"command {change} || refuse environment")
    stdin = "" if has_input else "</dev/null"
    stderr = "2>&1" if stage.descriptors[1] == stage.descriptors[2] else "2>&4"
    steps += [
        f'export {MARK_VARIABLE}="${{1:+$1 }}{marks}"',
        'require_program "$2"',
        "shift",
        f'exec ${{cuprum_setsid:+"$cuprum_setsid" --}} "$@" {stdin} {stderr} 3>&- 4>&-',
    ]
    # The code is in braces, so that none of it runs if the connection cuts it short.
    return b"{\n%b\n}" % os.fsencode("\n".join(steps))


_REFUSALS = {
    "not-found": (errno.ENOENT, "{!r} was not found in PATH"),
    "missing": (errno.ENOENT, "{!r} does not exist"),
    "interpreter": (errno.ENOENT, "{!r} has Windows line endings, or its #! is not there"),
    "not-executable": (errno.EACCES, "{!r} is not an executable file"),
    "directory": (errno.ENOENT, "cwd {!r} does not exist, or may not be entered"),
    "tool": (errno.ENOSYS, "the remote side needs {1}, which it does not have"),
    "earlier-attempt": (errno.EBUSY, "what an earlier attempt left could not be confirmed gone"),
    "temporary": (errno.EROFS, "a shell session needs a writable temporary directory there"),
    "environment": (errno.EINVAL, "env sets a variable that is read-only in the remote shell"),
}


def refusal(why: str, tool: str, stage: StagePlan) -> CannotStart:
    """Return the error for a ``refused`` report, whose word for the reason is ``why``."""
    number, reason = _REFUSALS[why]
    path = stage.cwd if why == "directory" else stage.shown[0]
    kinds = {errno.ENOENT: SpawnFailure.NOT_FOUND, errno.EACCES: SpawnFailure.NOT_EXECUTABLE}
    kind = SpawnFailure.OTHER if why == "directory" else kinds.get(number, SpawnFailure.OTHER)
    return CannotStart(kind, reason.format(path, tool), number, path)


def signal_name(number: int) -> str:
    """The name without ``SIG``. We send names, since systems number their signals differently."""
    names = (each.name.removeprefix("SIG") for each in signal.Signals if each == number)
    return next(names, str(number))


def hundredths(length: int | None) -> int:
    """Convert nanoseconds to the script's unit, hundredths of a second, rounding up."""
    return _FOR_EVER if length is None else -(-length // _NANOSECONDS_PER_HUNDREDTH)


class Splitter:
    """Separates the remote side's reports from the output around them, on one stream.

    A report is the byte 0xFF, the token, some words, and a newline. It can begin anywhere, even in
    the middle of a line of output.
    """

    def __init__(self, token: str) -> None:
        self._start = b"\xff" + token.encode() + b" "
        self.held = b""
        """The end of the stream so far, if it looks like the start of a report."""

    def split(self, data: bytes) -> Iterator[bytes | list[str]]:
        """Yields output as bytes, and each report as its words.

        A report can arrive in two pieces, so output that ends like the start of one is held back
        until more comes.
        """
        data, self.held = self.held + data, b""
        while (start := data.find(self._start)) >= 0:
            if start:
                yield data[:start]
            line, newline, rest = data[start:].partition(b"\n")
            if not newline:
                self.held = line[:_LONGEST_REPORT]
                return
            yield line[len(self._start) :].decode(errors="replace").split()
            data = rest
        start = data.rfind(b"\xff", -len(self._start))
        if start >= 0 and self._start.startswith(data[start:]):
            data, self.held = data[:start], data[start:]
        if data:
            yield data
