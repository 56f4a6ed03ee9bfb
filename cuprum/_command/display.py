"""Text for people: commands as a shell would take them, and anything as one harmless line."""

import shlex
import subprocess
import sys
from collections.abc import Sequence

from cuprum._command.arguments import Overlay
from cuprum._command.quoting import escape

__all__ = ["describe", "escape", "join", "paste_form"]

_LONGEST_COMMAND = 200
_SHELL_WORDS = "case|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while"


def join(argv: Sequence[str]) -> str:
    if sys.platform == "win32":
        return subprocess.list2cmdline(argv)
    first, *rest = map(shlex.quote, argv)
    if first == argv[0] and ("=" in first or first in _SHELL_WORDS.split("|")):
        first = f"'{first}'"
    return " ".join([first, *rest])


def paste_form(argv: Sequence[str], cwd: str | None, env: Overlay) -> str:
    if sys.platform == "win32":
        return join(argv)
    text = join(argv)
    if cwd is not None and "/" in argv[0] and not argv[0].startswith("/"):
        text = f'"$OLDPWD"/{shlex.join(argv)}'
    if env:
        removals = [word for name, value in env if value is None for word in ("-u", name)]
        settings = [f"{name}={value}" for name, value in env if value is not None]
        text = f"{shlex.join(['env', *removals, *settings])} {text}"
    return text if cwd is None else f"(cd -- {shlex.quote(cwd)} && {text})"


def describe(argvs: Sequence[Sequence[str]]) -> str:
    """A command or a pipeline, in backticks, short and safe to print."""
    text = " | ".join(_as_written(argv, len(argvs) > 1) for argv in argvs)
    if len(text) > _LONGEST_COMMAND:
        text = text[:_LONGEST_COMMAND] + "..."
    return f"`{escape(text)}`"


def _as_written(argv: Sequence[str], piped: bool) -> str:
    """A shell script is easier to recognise without a second layer of quotes."""
    if len(argv) == 4 and (*argv[:2], argv[3]) == ("/bin/sh", "-c", "sh"):
        return f"({argv[2]})" if piped else argv[2]
    return join(argv)
