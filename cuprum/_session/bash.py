"""The bash side of a session: a program that loads a state, runs a script, and saves the state.

Each script gets a new bash, which runs ``_DRIVER`` with two files that have no name. From the
first, the driver reads two texts that each end in a NUL, the state and the script, and evaluates
them in turn. To the second it writes the new state, in sections that each end in a NUL:

1. the commands that undo the script's own ``env``;
2. the options of ``set``;
3. the options of ``shopt``;
4. the working directory;
5. the umask and the aliases;
6. the variables;
7. the functions.

All but the directory are themselves bash code, as ``declare -p`` and its relatives print it.
:func:`parse` joins them into the program that the next bash evaluates, and we keep that in memory.
"""

import os
import re
import shlex
import stat
from typing import NamedTuple

from cuprum._command.arguments import Overlay, Word
from cuprum._command.secrets import reveal
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host.files import mode_of

PLACEHOLDER_PREFIX = "/tmp/cuprum-removed-"
_STATE_FD = 217  # A descriptor that scripts are unlikely to pick for themselves.
# Each bash sets these variables for itself, so they are not saved. A few others like them cannot be
# unset, so they are saved, but bash refuses to load them.
_NOT_CARRIED = (
    "BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_EXECUTION_STRING "
    "BASH_MONOSECONDS BASH_SUBSHELL BASH_VERSION DIRSTACK EPOCHREALTIME EPOCHSECONDS FUNCNAME "
    f"GROUPS HISTCMD LINENO PIPESTATUS PWD RANDOM SECONDS SRANDOM {MARK_VARIABLE}"
)
# The driver has to survive whatever a script does to its shell, which explains its oddities:
#
# - It is one compound command, so bash has parsed all of it before the state defines any alias.
# - It is joined into one line below, since bash numbers a script's lines from that of its ``eval``.
# - The state is saved after the script, or by the EXIT trap if the script exits early.
# - ``__cuprum_saved`` is set until the script begins. Otherwise a signal that came while the state
#   was half loaded would have the EXIT trap save that half, and the session would lose the rest.
# - ``&& :`` keeps the script's ERR trap from firing for our commands, and preserves the status.
# - An ``exit`` inside a function runs the EXIT trap with that function's locals still hiding the
#   globals. Each ``unset`` removes one layer of locals. ``__cuprum_drop_locals`` gives the global
#   the trace attribute, so that it can tell when it has reached that and must stop.
_DRIVER = rf"""{{
__cuprum_drop_locals() {{
  builtin shopt -u localvar_unset nocasematch
  builtin local IFS=$'\n' __cuprum_name __cuprum_layer
  for __cuprum_name in $(builtin compgen -v); do
    [[ $__cuprum_name != __cuprum_* && ! -R $__cuprum_name ]] || builtin continue
    builtin declare -gt "$__cuprum_name" || builtin continue
    for __cuprum_layer in "${{FUNCNAME[@]}}"; do
      [[ ${{!__cuprum_name@a}} == *t* ]] || builtin unset -v "$__cuprum_name"
    done
    builtin declare -g +t "$__cuprum_name"
  done
}}
__cuprum_save() {{
  local __cuprum_status=$?
  [[ ${{__cuprum_saved-}} ]] || (
    builtin printf '\0'; builtin set +o
    builtin printf '\0'; builtin set +eua; builtin shopt -p || :
    builtin printf '\0'
    if [[ -d ${{PWD-}} ]] || ! (builtin pwd -P); then builtin pwd; fi
    builtin printf '\0'; builtin umask -p; builtin alias -p
    [[ ! ${{FUNCNAME[1]-}} ]] || __cuprum_drop_locals
    builtin unset -f __cuprum_save __cuprum_drop_locals
    builtin unset -v {_NOT_CARRIED} __cuprum_status __cuprum_state __cuprum_script
    builtin printf '\0'; builtin declare -p
    builtin printf '\0'; builtin declare -f
    builtin printf '\0'
  ) >&{_STATE_FD} || :
  __cuprum_saved=1
  builtin return $__cuprum_status
}}
__cuprum_saved=1
LC_ALL=C IFS= read -r -d '' -u %(given)d __cuprum_state
LC_ALL=C IFS= read -r -d '' -u %(given)d __cuprum_script
exec %(given)d<&- {_STATE_FD}>&%(saved)d-
trap '{{ \__cuprum_save && :; }} 2>/dev/null' EXIT
trap '\builtin exit 130' INT
trap '\builtin exit 131' QUIT
builtin eval "$__cuprum_state" 2>/dev/null
builtin unset -v __cuprum_saved
builtin eval "$__cuprum_script"
{{ __cuprum_save && :; }} 2>/dev/null
}}"""
_DRIVER = re.sub(r"(?:(?<=[{(])|(?<= do)|(?<= then))\n *", " ", _DRIVER).replace("\n", "; ")
_SECTIONS = 8
_DELAYED_OPTIONS = (b"set -o errexit", b"set -o verbose", b"set -o xtrace")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class State(NamedTuple):
    """What one script leaves for the next."""

    cwd: str
    program: bytes | None = None
    """The bash code that restores the state, or None until a script has saved one."""
    delayed_options: tuple[bytes, ...] = ()
    """Options such as ``errexit``, set just before the script so that they spare our commands."""


def driver(given: int, saved: int) -> str:
    """The driver, set to read a ``payload`` from ``given`` and to write the state to ``saved``."""
    return _DRIVER % {"given": given, "saved": saved}


def is_variable(name: str) -> bool:
    """Whether an entry of the environment becomes a variable or a function in the saved state.

    bash passes other entries on to its children, but ``declare`` does not list them.
    """
    return bool(_NAME.fullmatch(name)) or name.startswith("BASH_FUNC_")


def payload(state: State, script: str, own_env: Overlay, removed: str | None) -> bytes:
    """What the driver reads: the code that restores the state, and then the script.

    ``own_env`` applies to this script alone. ``removed`` comes from :func:`nearest_directory`.
    """
    program = b"shopt -s expand_aliases" if state.program is None else state.program
    changes = "" if removed is None else _enter_and_remove(removed)
    changes += "".join(_temporary(name, value) for name, value in own_env)
    # The delayed options go on the script's first line, so that its line numbers stay right.
    first = b""
    if state.delayed_options:
        first = b"{ %b; } 2>/dev/null; " % b"; ".join(map(_builtin, state.delayed_options))
    return b"%b\n%b\0%b%b\0" % (program, os.fsencode(changes), first, os.fsencode(script))


def parse(saved: bytes) -> State | None:
    """Read the state that the driver saved.

    Return None if it is incomplete, as when the script was killed, or replaced bash by ``exec``.
    """
    if len(sections := saved.split(b"\0")) != _SECTIONS:
        return None
    undo, options, shopts, cwd, umask_and_aliases, variables, functions, _ = sections
    settings = [line for line in (options + shopts).splitlines() if line not in _DELAYED_OPTIONS]
    # The order matters. The options come last, so that no alias is expanded while the state loads.
    # PATH is unset first, since a bash that starts without one makes up a value that ends in ".".
    # Before the functions we turn extglob on, which one may need to be parsed, and POSIX mode off,
    # which a variable may have turned on and which refuses some names.
    before_functions = b"shopt -s extglob; [[ ! -o posix ]] || set +o posix"
    program = [b"unset -v PATH", variables, undo, umask_and_aliases, before_functions, functions]
    delayed_options = tuple(line for line in options.splitlines() if line in _DELAYED_OPTIONS)
    program += map(_builtin, settings)
    return State(os.fsdecode(cwd.removesuffix(b"\n")), b"\n".join(program), delayed_options)


def nearest_directory(cwd: str) -> tuple[str, str | None]:
    """The directory to start bash in, which is ``cwd`` or its nearest ancestor that we can enter.

    For an ancestor, the second value is the name in it that led to ``cwd``. Otherwise it is None.
    """
    missing = None
    while not (stat.S_ISDIR(mode_of(cwd)) and os.access(cwd, os.X_OK)) and cwd != "/":
        cwd, missing = os.path.split(cwd)
    return cwd, missing


def _enter_and_remove(name: str) -> str:
    """The commands that put bash into a directory that no longer exists.

    A real shell stays in its directory when that is removed. If we ran the script in the parent
    instead, ``rm -r *`` would do harm. So we make a directory, enter it and remove it again. We do
    that in the old place if we can, so that ``cd ..`` works.
    """
    here, away = shlex.quote(f"./{name}"), PLACEHOLDER_PREFIX + os.urandom(8).hex()
    make, enter, remove = r"\command -p mkdir", r"\builtin cd", r"\command -p rmdir"
    in_place = f"{make} {here} 2>/dev/null && {enter} {here} && {remove} ../{here}"
    elsewhere = f"{make} {away} {away}/0 && {enter} {away}/0 && {remove} {away}/0 {away}"
    return f"{in_place} || {{ {elsewhere}; }} || \\builtin exit 1\n"


def _temporary(name: str, value: Word | None) -> str:
    """The commands that set a variable for one script, after saving how to restore it."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} in env is not a name that bash can set")
    undo = f"\\builtin echo unset -v {name}; \\builtin declare -p {name}"
    change = f"unset -v {name}" if value is None else f"export {name}={shlex.quote(reveal(value))}"
    return f"{{ {undo}; }} >&{_STATE_FD}\n\\builtin {change}\n"


def _builtin(line: bytes) -> bytes:
    return b"\\builtin " + line
