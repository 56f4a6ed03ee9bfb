"""The *driver*: the bash code that loads a session's state, runs one script, and saves the state.

Each script gets a new bash, which runs :func:`command`. That needs two open descriptors, and
nothing else of ours. From the first it reads the *payload*: two texts that each end in a NUL, the
program that restores the state and then the script. It evaluates them in turn. To the second it
writes the new state. ``state.py`` builds the payload, and parses the new state.

The code itself is in the folder ``bash``. Start with ``main.bash`` and ``lifecycle.bash``.

All of it is written for bash 3.2, which macOS ships. Newer syntax is kept in strings, which only a
newer bash evaluates. It also has to survive whatever a script does to its shell:

- Our names start with ``__cuprum_``, and we call builtins through ``builtin``, since a script may
  define a function of the same name.
- Our functions are defined before the state defines any alias. Text that is parsed later, such as
  a trap or a command substitution, has a backslash before each command, which no alias matches.
- ``command && :`` keeps the command's status, and stops ``set -e`` and the ERR trap acting on it.
- Our commands run with their output redirected, which hides them from ``set -x``.
- ``${1+"$@"}`` stands for ``"$@"``, which an old bash refuses under ``set -u`` if it is empty.

bash parses this code for every script, which is much of what a script costs. So code that few
scripts need has a file of its own, which the others do not load, or is kept in a string.
"""

import re
from typing import NamedTuple

from cuprum._host.shell_code import load_shell_code


def load_bash(name: str) -> bytes:
    return load_shell_code(__file__, "bash", f"{name}.bash")


# The top of each file says what it is for, and which scripts need it.
FUNCTIONS = load_bash("lifecycle") + b"\n" + load_bash("save_state")
"""What every payload begins with."""
TRAP_FUNCTION = load_bash("trap")
MOVED_DIRECTORY_FUNCTIONS = load_bash("moved_directory").decode()
# This has to be one line, or bash would misnumber the lines of the script.
_MAIN = re.sub(r"(?<!{)\n", "; ", load_bash("main").decode()).replace("\n", " ")

STATE_BEGIN, STATE_END = b"\0cuprum-state\0", b"\0cuprum-end\0"
"""The markers that ``save_state.bash`` writes around a state."""

END_ON_INTERRUPT = b"trap -- '\\builtin exit 130' SIGINT\n"
"""Without this trap, bash goes on after a command that has handled SIGINT. That is right for a
Ctrl-C typed at a prompt, and wrong for a stop signal. It is spelt as ``trap -p`` prints it, so that
we can find it in a saved state and take it out."""


class Descriptors(NamedTuple):
    """The file descriptors that the driver uses, by their numbers in the script's bash."""

    given: int
    """Open for reading the payload."""
    saved: int
    """Open for writing the state. It stays open, so it should be one that scripts do not pick."""
    spare: int
    """A number that is not in use, where ``stage.bash`` can keep a copy of stderr."""


def command(descriptors: Descriptors) -> str:
    """The argument of ``bash -c``."""
    return with_descriptor(_MAIN, "given", descriptors.given)


def with_descriptor(code: str, name: str, number: int) -> str:
    """Write a descriptor's number in place of ``{name}`` and ``$name``."""
    return code.replace(f"{{{name}}}", str(number)).replace(f"${name}", str(number))
