"""Finds a program by PATH and PATHEXT, and writes its command line."""

import errno
import ntpath
import os
import re
import stat
import subprocess

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Environment, StagePlan
from cuprum._host.files import mode_of

# PATHEXT also lists scripts, such as .js, which only the shell knows how to start.
_STARTABLE = (".com", ".exe", ".bat", ".cmd")
_LONGEST_COMMAND_LINE = 32766
_LONGEST_FOR_CMD = 8191
# cmd.exe acts on these even inside quotes.
_UNQUOTABLE = re.compile(r'["%!\r\n]')
_PLAIN = re.compile(r"[\w.:\\/@#$+*?-]+")


def locate(program: str, env: Environment) -> str:
    """Return the absolute path of the program, going by the child's ``PATH`` and ``PATHEXT``.

    Unlike Windows itself, this never looks in the current directory unless it is asked to.
    """
    extensions = env.get("PATHEXT", ";".join(_STARTABLE)).lower().split(";")
    names = [program + extension for extension in extensions if extension in _STARTABLE]
    own_extension = ntpath.splitext(program)[1].lower()
    if own_extension in _STARTABLE:
        names.insert(0, program)
    directories = [entry.strip('"') for entry in env.get("PATH", "").split(";") if entry]
    directories = [""] if ntpath.dirname(program) else directories
    candidates = [ntpath.join(directory, name) for directory in directories for name in names]
    # An executable may have any extension. Such a name is tried last, so that a file called
    # ``python3.12`` does not hide ``python3.12.exe``.
    if own_extension:
        candidates += [ntpath.join(directory, program) for directory in directories]
    for candidate in candidates:
        if stat.S_ISREG(mode_of(candidate)):
            return os.path.abspath(candidate)
    where = "does not exist" if ntpath.dirname(program) else "was not found in PATH"
    raise CannotStart(SpawnFailure.NOT_FOUND, f"{program!r} {where}", errno.ENOENT, program)


def command_line(stage: StagePlan, program: str) -> tuple[str, str]:
    """Return the executable to start, and its command line.

    A batch file is run through cmd.exe, whose rules for quoting differ from those of other
    programs.
    """
    longest = _LONGEST_FOR_CMD
    if stage.shell:
        line = f'"{program}" /d /s /c "{stage.argv[-1]}"'
    elif program.lower().rstrip(". ").endswith((".bat", ".cmd")):
        words = [_for_batch_file(n, word) for n, word in enumerate((program, *stage.argv[1:]))]
        program = ntpath.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
        line = f'"{program}" /d /v:off /s /c "{" ".join(words)}"'
    else:
        line, longest = subprocess.list2cmdline([program, *stage.argv[1:]]), _LONGEST_COMMAND_LINE
    if len(line) > longest:
        reason = f"its command line is longer than {longest} characters; pass the data as input"
        raise CannotStart(SpawnFailure.OTHER, reason, errno.E2BIG, None)
    return program, line


def _for_batch_file(position: int, word: str) -> str:
    """Quote one argument for cmd.exe, or raise ``CannotStart`` if no quoting would be safe."""
    if _PLAIN.fullmatch(word):
        return word
    if _UNQUOTABLE.search(word) or word.endswith("\\"):
        reason = (
            f"argument {position} cannot be quoted safely for a batch file, as it holds a quote, "
            "%, !, a line break or a last backslash; pass it through env"
        )
        raise CannotStart(SpawnFailure.OTHER, reason, errno.EINVAL, None)
    return f'"{word}"'
