"""Formats commands for people, either to paste into a shell or to read in a message.

Nothing here masks secrets, so callers pass arguments that are already masked.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence

from cuprum._command.arguments import Overlay
from cuprum._command.quoting import escape

__all__ = ["Verbatim", "describe", "escape", "in_directory", "join", "one_line", "paste_form"]

_LONGEST_COMMAND = 200
_SHELL_KEYWORDS = "case|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while"


class Verbatim(str):
    """A word of our own that is shown without quotes, such as ``<(sort a)``.

    An argument from the user is never a ``Verbatim``, so it is always quoted where it needs to be.
    """


def one_line(pasteable: str) -> str:
    """Rewrite a command so that it prints as one line, and still means the same to bash or zsh.

    A control character could forge a line in a log. Quoting has left each one inside single quotes,
    so we close those, write the character as ``$'...'``, and open them again.
    """
    if sys.platform == "win32" or pasteable.isprintable():
        return escape(pasteable)
    return "".join(c if c.isprintable() else f"'$'{_byte_escapes(c)}''" for c in pasteable)


def _byte_escapes(character: str) -> str:
    named = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
    return named.get(character) or "".join(rf"\x{byte:02x}" for byte in os.fsencode(character))


def join(argv: Sequence[str]) -> str:
    """Quote the arguments and join them into a command line for this system's shell."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(argv)
    first, *args = (word if isinstance(word, Verbatim) else shlex.quote(word) for word in argv)
    # Unquoted, a shell would take this program for an assignment or a keyword.
    if first == argv[0] and ("=" in first or first in _SHELL_KEYWORDS.split("|")):
        first = f"'{first}'"
    return " ".join([first, *args])


def paste_form(argv: Sequence[str], env: Overlay) -> str:
    """The command with its environment, as it could be pasted into a shell."""
    if sys.platform == "win32" or not env:
        return join(argv)
    removals = [word for name, value in env if value is None for word in ("-u", name)]
    settings = [f"{name}={value}" for name, value in env if value is not None]
    return f"{shlex.join(['env', *removals, *settings])} {join(argv)}"


def in_directory(quoted: str, pasteable: str) -> str:
    return pasteable if sys.platform == "win32" else f"(cd -- {quoted} && {pasteable})"


def describe(argvs: Sequence[Sequence[str]]) -> str:
    """A command or a pipeline, in backticks, short and safe to print."""
    text = " | ".join(_as_written(argv, len(argvs) > 1) for argv in argvs)
    if len(text) > _LONGEST_COMMAND:
        text = text[:_LONGEST_COMMAND] + "..."
    return f"`{escape(text)}`"


def _as_written(argv: Sequence[str], piped: bool) -> str:
    """One stage, for :func:`describe`. ``piped`` says that it is a part of a longer pipeline.

    A shell script is shown by itself, which is easier to read than ``sh -c`` and more quotes.
    """
    if len(argv) == 4 and (*argv[:2], argv[3]) == ("/bin/sh", "-c", "sh"):
        return f"({argv[2]})" if piped else argv[2]
    return join(argv)
