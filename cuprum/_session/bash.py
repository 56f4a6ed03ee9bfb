"""The bash side of a session: a program that loads a state, runs a script, and saves the state.

A state is itself bash code, made of what ``declare -p`` and its relatives print. We keep it in
memory, and it travels in files that have no name.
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
# Each bash has its own of these. A few others cannot be unset, but refuse to be loaded.
_NOT_CARRIED = (
    "BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_EXECUTION_STRING "
    "BASH_MONOSECONDS BASH_SUBSHELL BASH_VERSION DIRSTACK EPOCHREALTIME EPOCHSECONDS FUNCNAME "
    f"GROUPS HISTCMD LINENO PIPESTATUS PWD RANDOM SECONDS SRANDOM {MARK_VARIABLE}"
)
# It is one compound command, so that bash has parsed all of it before it knows of any alias. The
# state is saved after the script, or by the EXIT trap if the script never gets that far.
# Nothing is saved until the script begins: a signal may come while the state is half loaded.
# It is joined into one line, since bash numbers the script's lines from that of its ``eval``.
# ``&& :`` keeps the script's ERR trap off our commands, and leaves the status as it was.
# An ``exit`` in a function runs the trap among that function's locals. Each ``unset`` takes one
# layer of them off, down to the global, which has been given the trace attribute to tell it by.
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
    """None until a script has saved one."""
    delayed_options: tuple[bytes, ...] = ()
    """Those that must not act on our own commands."""


def driver(given: int, saved: int) -> str:
    """It reads a ``payload`` from the first descriptor, and writes a state to the second."""
    return _DRIVER % {"given": given, "saved": saved}


def is_variable(name: str) -> bool:
    """bash passes other entries of the environment on, but ``declare`` does not list them."""
    return bool(_NAME.fullmatch(name)) or name.startswith("BASH_FUNC_")


def payload(state: State, script: str, own_env: Overlay, removed: str | None) -> bytes:
    """``own_env`` is for this script alone. ``removed`` is from ``nearest_directory``."""
    program = b"shopt -s expand_aliases" if state.program is None else state.program
    changes = "" if removed is None else _enter_and_remove(removed)
    changes += "".join(_temporary(name, value) for name, value in own_env)
    # These go on the script's first line, so that its line numbers stay right.
    first = b""
    if state.delayed_options:
        first = b"{ %b; } 2>/dev/null; " % b"; ".join(map(_builtin, state.delayed_options))
    return b"%b\n%b\0%b%b\0" % (program, os.fsencode(changes), first, os.fsencode(script))


def parse(saved: bytes) -> State | None:
    """None if it is not whole: the script was killed, or replaced its bash."""
    if len(sections := saved.split(b"\0")) != _SECTIONS:
        return None
    undo, options, shopts, cwd, umask_and_aliases, variables, functions, _ = sections
    settings = [line for line in (options + shopts).splitlines() if line not in _DELAYED_OPTIONS]
    # No alias is expanded until the options are set. A function may need extglob to be parsed.
    # bash makes up a PATH that ends in ".". POSIX mode, which a variable can turn on, refuses
    # some names of functions.
    before_functions = b"shopt -s extglob; [[ ! -o posix ]] || set +o posix"
    program = [b"unset -v PATH", variables, undo, umask_and_aliases, before_functions, functions]
    delayed_options = tuple(line for line in options.splitlines() if line in _DELAYED_OPTIONS)
    program += map(_builtin, settings)
    return State(os.fsdecode(cwd.removesuffix(b"\n")), b"\n".join(program), delayed_options)


def nearest_directory(cwd: str) -> tuple[str, str | None]:
    """Where to start. If ``cwd`` cannot be entered, also the name in there that leads to it."""
    missing = None
    while not (stat.S_ISDIR(mode_of(cwd)) and os.access(cwd, os.X_OK)) and cwd != "/":
        cwd, missing = os.path.split(cwd)
    return cwd, missing


def _enter_and_remove(name: str) -> str:
    """A real shell stays in its removed directory. In the parent, ``rm -r *`` would do harm.

    So we make a directory and remove it again: in the same place if we can, for ``cd ..`` to work.
    """
    here, away = shlex.quote(f"./{name}"), PLACEHOLDER_PREFIX + os.urandom(8).hex()
    make, enter, remove = r"\command -p mkdir", r"\builtin cd", r"\command -p rmdir"
    in_place = f"{make} {here} 2>/dev/null && {enter} {here} && {remove} ../{here}"
    elsewhere = f"{make} {away} {away}/0 && {enter} {away}/0 && {remove} {away}/0 {away}"
    return f"{in_place} || {{ {elsewhere}; }} || \\builtin exit 1\n"


def _temporary(name: str, value: Word | None) -> str:
    """The way back is saved first."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} in env is not a name that bash can set")
    undo = f"\\builtin echo unset -v {name}; \\builtin declare -p {name}"
    change = f"unset -v {name}" if value is None else f"export {name}={shlex.quote(reveal(value))}"
    return f"{{ {undo}; }} >&{_STATE_FD}\n\\builtin {change}\n"


def _builtin(line: bytes) -> bytes:
    return b"\\builtin " + line
