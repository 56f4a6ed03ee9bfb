"""Builds what we send to start a remote stage, and picks the reports out of what comes back.

A stage starts in three steps. The client runs a one-line bootstrap (``client_arguments``). That
line reads ``remote_side.sh`` and its settings from stdin (``opening``). Once the script is ready,
we send it the user's command (``command_line``). The top of the script describes the rest.

A *token* is a random word that starts each report, so that the program's output cannot be mistaken
for one. A *mark* is a word in the environment by which the script finds a stage's processes.
"""

import os
import re
import signal
from collections.abc import Iterator

from cuprum._engine.plan import MARK_VARIABLE, Plan, Route, StagePlan
from cuprum._host.shell_code import load_shell_code

# The script is in braces, so that none of it runs if the connection cuts it short.
_SCRIPT = b"{\n%b\n}" % load_shell_code(__file__, "remote_side.sh")
# The command that the client runs remotely, which reads everything else from stdin. So this is all
# that a login shell or a process list ever sees. In single quotes it means the same to bash, fish
# and tcsh. If the connection cuts the line short, ``read`` fails and nothing is evaluated.
_BOOTSTRAP = 'IFS= read -r cuprum_line && eval "$cuprum_line"'
_FOR_EVER = 2**31 - 1
"""Stands for no time limit. It is ``cuprum_forever`` in the script."""
_NANOSECONDS_PER_HUNDREDTH = 10_000_000
_NEEDS_ESCAPE = re.compile(rb"[^ -~]|['%\\]")
_LONGEST_REPORT = 4096


def client_arguments(prefix: tuple[str, ...], has_login_shell: bool) -> list[str]:
    """The client's argv. A login shell, as under ssh, parses the command again, so we quote it."""
    if has_login_shell:
        return [*prefix, f"exec sh -c '{_BOOTSTRAP}'"]
    return [*prefix, "sh", "-c", _BOOTSTRAP]


def script_mark(mark: str) -> str:
    """Return the mark that a session's remote scripts carry, given the mark of its clean-up run.

    Neither of the two marks contains the other, so a search for one never finds the other.
    """
    return mark.removesuffix("remote") + "script"


def opening(token: str, mark: str, plan: Plan, *, saves: bool) -> bytes:
    """Return the first bytes that we send: a line that sets the script's variables, and the script.

    ``saves`` says that the stage is a session's script, which has a state to send back.
    """
    policy = plan.policy
    variables = {
        "token": token,
        "mark": mark,
        "script_mark": script_mark(mark),
        "stop_signal": signal_name(policy.stop_signal),
        "grace": hundredths(policy.grace),
        "leftovers": policy.leftovers.value,
        "stages_only": "1" * policy.stages_only,
        "saves": "1" * saves,
        "earlier_marks": _quoted("|".join(plan.earlier_marks)),
        "earlier_wait": hundredths(policy.grace) if plan.lost_a_connection else 0,
    }
    settings = "".join(f"cuprum_{name}={value}; " for name, value in variables.items())
    # A shell's ``read`` takes one byte at a time, which is slow. So the first line is short, and
    # has ``dd`` fetch the script in one block.
    fetch = f"dd bs={len(_SCRIPT)} count=1 iflag=fullblock 2>/dev/null"
    fail = "echo 'the remote side needs a dd that has iflag=fullblock' >&2"
    return f'{settings}eval "$({fetch} || {fail})"\n'.encode() + _SCRIPT


def command_line(stage: StagePlan, marks: str) -> bytes:
    """The line of shell code that sets up the directory and environment, and execs the program.

    Only built-in commands are given the environment's values, so none shows in a process list.
    """
    assert stage.remote is not None
    # The remote shell may itself be inside a run of cuprum, whose marks the program has to keep. We
    # hold them in $1, where clearing the environment cannot reach them.
    words = " ".join(map(_quoted, stage.argv))
    steps = [f'set -- "${MARK_VARIABLE}" {words}']
    if stage.remote.given is not None:
        steps.append(f"give '{_printf_format(stage.remote.given).decode()}'")
    if stage.cwd is not None:
        # With a bare name, ``cd`` would search CDPATH, or take "-" for the previous directory.
        directory = _quoted(os.path.join(".", stage.cwd))
        steps.append(f"cd -P {directory} || refuse directory")
    if stage.remote.umask is not None:
        steps.append(f"umask {stage.remote.umask:03o}")
    if not stage.env.inherits:
        steps.append("clear_environment")
    for name, value in stage.env.changes.items():
        change = f"unset {name}" if value is None else f"export {name}={_quoted(value)}"
        steps.append(f"command {change} || refuse environment")
    stdin = "</dev/null" * (stage.descriptors[0].route is Route.DEVNULL)
    stderr = "2>&1" if stage.descriptors[1] == stage.descriptors[2] else "2>&4"
    steps += [
        f'export {MARK_VARIABLE}="${{1:+$1 }}{marks}"',
        'require_program "$2"',
        "shift",
        f'exec ${{cuprum_setsid:+"$cuprum_setsid" --}} "$@" {stdin} {stderr} 3>&- 4>&-',
    ]
    return _as_one_line(os.fsencode("\n".join(steps)))


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _as_one_line(script: bytes) -> bytes:
    """Encode code as one line of ASCII, since ``read`` in some shells and locales loses other
    bytes."""
    return b"eval \"$(printf '%s')\"\n" % _printf_format(script)


def _printf_format(data: bytes) -> bytes:
    """Return a format, safe inside single quotes, for which ``printf`` prints exactly ``data``."""
    return _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], data)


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
        self._held = b""

    def split(self, data: bytes, *, may_hold: bool = True) -> Iterator[bytes | list[str]]:
        """Yields output as bytes, and each report as its words.

        A report can arrive in two pieces, so output that ends like the start of one is held back
        until more comes. While no report is due, ``may_hold=False`` lets all of it through.
        """
        data, self._held = self._held + data, b""
        while (start := data.find(self._start)) >= 0:
            if start:
                yield data[:start]
            line, newline, rest = data[start:].partition(b"\n")
            if not newline:
                self._held = line[:_LONGEST_REPORT]
                return
            yield line[len(self._start) :].decode(errors="replace").split()
            data = rest
        start = data.rfind(b"\xff", -len(self._start)) if may_hold else -1
        if start >= 0 and self._start.startswith(data[start:]):
            data, self._held = data[:start], data[start:]
        if data:
            yield data
