"""The bash code that loads a session's state, runs one script, and saves the state.

Each script gets a new bash, which runs :func:`command`. That needs two open descriptors, and
nothing else of ours. From the first it reads two texts that each end in a NUL, the program that
restores the state and the script, and evaluates them in turn. To the second it writes the new
state, which ``state.py`` parses.

All of it is written for bash 3.2, which macOS ships. Newer syntax is kept in strings, which only a
newer bash evaluates. It also has to survive whatever a script does to its shell:

- Our functions are defined before the state defines any alias. Text that is parsed later, such as
  a trap or a command substitution, has a backslash before each command.
- ``&& :`` preserves a status, and keeps ``errexit`` and the ERR trap from acting on it.
- Our commands run with their output redirected, which hides them from ``xtrace``.

bash parses this code for every script, which is much of what a script costs. So what few scripts
need is left out for the others, or is kept in a string until it is needed.
"""

import re
from typing import NamedTuple

from cuprum._engine.plan import MARK_VARIABLE

BEGIN, END = "cuprum-state", "cuprum-end"
SIGNALS = " ".join(map(str, range(1, 32)))
"""They are written out, since a script may turn brace expansion off."""

# Each bash sets these variables for itself, so they are not saved. A few others like them cannot be
# unset, so they are saved, but bash refuses to load them.
_NOT_CARRIED = (
    "BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_EXECUTION_STRING "
    "BASH_MONOSECONDS BASH_SUBSHELL BASH_VERSION DIRSTACK EPOCHREALTIME EPOCHSECONDS FUNCNAME "
    f"GROUPS HISTCMD LINENO PIPESTATUS PWD RANDOM SECONDS SRANDOM {MARK_VARIABLE}"
)


class Descriptors(NamedTuple):
    """The numbers that a script's bash uses for our purposes."""

    given: int
    """Open for reading the payload."""
    saved: int
    """Open for writing the state. It stays open, so it should be one that scripts do not pick."""
    spare: int
    """Not open."""


# This is one line, since bash numbers a script's lines from that of its ``eval``. An ``eval`` that
# is called through ``builtin`` does not pass the effect of ``&& :`` on, so ``errexit`` and the ERR
# trap still work inside the script.
_COMMAND = r"""{
LC_ALL=C IFS= read -r -d '' -u %(given)d __cuprum_state
LC_ALL=C IFS= read -r -d '' -u %(given)d __cuprum_script
exec %(given)d<&-
builtin eval "$__cuprum_state" >/dev/null 2>&1
__cuprum_begin && :
builtin eval -- "$__cuprum_script" && { builtin :; } >/dev/null 2>&1
{ __cuprum_end ${1+"$@"}; } >/dev/null 2>&1
__cuprum_leave
}"""

# A script can end in two ways. At its last line it calls ``__cuprum_end``, and its EXIT trap is
# kept for later. If bash itself is ending, our EXIT trap runs the script's. That may call ``exit``,
# so the state is saved both before and after it. Until ``__cuprum_begin`` there is no EXIT trap, or
# a signal could have half of a state saved, and the session would lose the rest.
#
# If a signal is ending bash, the status that ``__cuprum_exiting`` sees is not the one it will have.
# After ``exit`` the current command is our ``eval``, but so it is if a script's last act is to kill
# itself. ``xtrace`` would show the ``eval`` of the script's trap, so it comes back on inside that.
_LIFE = r"""
__cuprum_return() { builtin return "$1"; }
__cuprum_note_jobs() { __cuprum_last_job=${!:-$__cuprum_last_job}; }
__cuprum_stay_for_jobs() { builtin :; }
__cuprum_begin() {
  if [[ ${__cuprum_notes-} ]]; then builtin printf %s "$__cuprum_notes" >&2; fi
  builtin trap -- '{ \__cuprum_exiting "$BASH_COMMAND" ${1+"$@"} && \:; } >/dev/null 2>&1
    \builtin eval -- "$__cuprum_on_exit" && { \:; } >/dev/null 2>&1
    { \__cuprum_exited ${1+"$@"}; } >/dev/null 2>&1; \__cuprum_leave' EXIT
  builtin return "$__cuprum_status"
}
__cuprum_end() {
  __cuprum_status=$? __cuprum_may_stay=1
  if [[ $__cuprum_remembers && ! $__cuprum_key_of_stage$__cuprum_checks_limits ]]; then
    __cuprum_save_and_exit "$__cuprum_status" ${1+"$@"} && :
  fi
  __cuprum_save ${1+"$@"} && :
  [[ ! $__cuprum_remembers ]] || builtin trap - EXIT
  __cuprum_quieten
  __cuprum_has_ended=1
}
__cuprum_exiting() {
  __cuprum_status=$? __cuprum_on_exit=${__cuprum_traps[0]-} __cuprum_may_stay=
  builtin unset -v '__cuprum_traps[0]'
  case $1 in exit | 'exit '* | *__cuprum_script*)
    [[ $__cuprum_status == 0 && $__cuprum_script == *kill* ]] || __cuprum_may_stay=1
  esac
  if [[ $- == *e* && $__cuprum_status != 0 ]]; then __cuprum_may_stay=1; fi
  builtin shift
  if [[ $__cuprum_on_exit ]]; then __cuprum_save ${1+"$@"}; fi
  if [[ $- == *x* ]]; then
    builtin set +x
    __cuprum_on_exit="{ \\builtin set -x; \\__cuprum_return $__cuprum_status && \\:; } 2>/dev/null
      $__cuprum_on_exit"
  fi
  builtin return "$__cuprum_status"
}
__cuprum_exited() { __cuprum_save ${1+"$@"} && :; __cuprum_quieten; }
__cuprum_quieten() { builtin set +euxvET; builtin trap '' DEBUG ERR RETURN; }
__cuprum_leave() {
  __cuprum_stay_for_jobs
  if [[ ${__cuprum_has_ended-} ]]; then builtin exit "$__cuprum_status"; fi
}
builtin trap '\builtin exit 131' QUIT
"""

# An ``exit`` inside a function runs the EXIT trap with that function's locals still hiding the
# globals. Each ``unset`` removes one layer of locals. ``__cuprum_drop_locals`` gives the global the
# trace attribute, so that it can tell when it has reached that and must stop.
#
# ``__cuprum_write`` spoils the shell that runs it, and a limit on file sizes may kill it. So it
# runs in a subshell if bash may have to stay for its jobs, or the script may have set a limit.
# Otherwise we save the fork, and ignore the signals that would cut the writing short. In an old
# bash a subshell cannot see the traps. Under ``set -T`` the script's DEBUG trap runs before each of
# our commands, so stdout goes to the state only once that trap is off.
#
# ``pwd -P`` resolves the name by which the directory was entered, though a link in that name may
# have been switched since. Only in POSIX mode does it notice that, and ask the system.
#
# bash takes quadratic time to list its variables or its functions. So if there are many, those that
# we know of are printed by name and unset, and only the rest are listed.
_SAVING = rf"""
__cuprum_newline=$'\n'
__cuprum_drop_locals='
builtin shopt -u localvar_unset
for __cuprum_name in $(builtin compgen -v); do
  [[ $__cuprum_name != __cuprum_* && ! -R $__cuprum_name ]] || builtin continue
  builtin declare -gt "$__cuprum_name" || builtin continue
  for __cuprum_layer in "${{FUNCNAME[@]}}"; do
    [[ ${{!__cuprum_name@a}} == *t* ]] || builtin unset -v "$__cuprum_name"
  done
  builtin declare -g +t "$__cuprum_name"
done'
__cuprum_write_functions='
if (( BASH_VERSINFO[0] >= 4 )) && [[ ${{__cuprum_known_functions-}} ]]; then
  builtin declare -Fp -- "${{__cuprum_known_functions[@]}}"; builtin printf "\0"
  for __cuprum_n in "${{__cuprum_known_functions[@]}}"; do
    builtin declare -f -- "$__cuprum_n" && builtin printf "\0"
  done
  builtin unset -f -- "${{__cuprum_known_functions[@]}}"
fi
builtin declare -F; builtin printf "\0"
for __cuprum_n in $(builtin compgen -A function -X "__cuprum_*"); do
  builtin declare -f -- "$__cuprum_n"; builtin printf "\0"
done'
__cuprum_by_lines() {{ builtin local IFS="$__cuprum_newline"; builtin eval "$1"; }}
__cuprum_write_traps() {{
  builtin printf '\0{BEGIN}\0' >&"$__cuprum_fd"; builtin trap -p {SIGNALS} >&"$__cuprum_fd"
}}
__cuprum_save() {{
  [[ $__cuprum_remembers ]] || builtin return 0
  __cuprum_note_jobs
  (( BASH_VERSINFO[0] >= 5 )) || __cuprum_write_traps
  (
    (( BASH_VERSINFO[0] < 5 )) || __cuprum_write_traps
    builtin trap '' DEBUG ERR RETURN
    __cuprum_write ${{1+"$@"}} >&"$__cuprum_fd"
  )
}}
__cuprum_save_and_exit() {{
  __cuprum_note_jobs
  __cuprum_write_traps
  builtin trap '' DEBUG ERR RETURN HUP INT QUIT TERM USR1 USR2 ALRM XFSZ; builtin trap - EXIT
  __cuprum_write "${{@:2}}" >&"$__cuprum_fd"
  builtin exit "$1"
}}
__cuprum_write() {{
  builtin printf '\0%s\0' "$SHELLOPTS"
  builtin set +euaxvTE -f; builtin shopt -p
  builtin shopt -u nocasematch; builtin printf '\0'
  if [[ $__cuprum_physical && . -ef $__cuprum_physical ]] && __cuprum_is_astray
  then builtin printf '%s\n' "$PWD"
  elif [[ -d ${{PWD-}} ]] || ! (builtin pwd -P); then builtin pwd; fi
  builtin printf '\0'; builtin set -o posix; builtin pwd -P
  builtin set +o posix; builtin shopt -u expand_aliases
  builtin printf '\0%s\0' "$SECONDS"
  [[ ! $__cuprum_checks_limits ]] || builtin ulimit -a
  builtin printf '\0'
  if (( ${{#FUNCNAME[@]}} < 4 )); then
    builtin printf 'set --'; (( ! $# )) || builtin printf ' %q' "$@"
  fi
  builtin printf '\0'; builtin umask -p; builtin alias -p
  for (( __cuprum_n = ${{#DIRSTACK[@]}} - 1; __cuprum_n > 0; __cuprum_n-- )); do
    builtin printf 'pushd -n -- %q\n' "$(builtin dirs -l +$__cuprum_n)"
  done
  builtin printf '\0'; [[ ! ${{__cuprum_traps[*]+set}} ]] || builtin declare -p __cuprum_traps
  builtin printf '\0'
  [[ ! $__cuprum_last_job ]] || builtin declare -p __cuprum_running __cuprum_ended __cuprum_last_job
  builtin printf '\0'
  if (( ${{#FUNCNAME[@]}} > 3 && BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404 )); then
    __cuprum_by_lines "$__cuprum_drop_locals"
  fi
  builtin hash -l; builtin printf '\0'
  if [[ ${{__cuprum_known_functions-}} ]] || builtin compgen -A function -X '__cuprum_*' >/dev/null
  then
    __cuprum_by_lines "$__cuprum_write_functions"
  fi
  builtin declare -p IFS || builtin printf 'unset -v IFS\n'
  if [[ ${{__cuprum_known-}} ]]; then
    builtin declare -p "${{__cuprum_known[@]}}"
    builtin unset -n "${{__cuprum_known[@]}}"
    builtin unset -v "${{__cuprum_known[@]}}"
  fi
  builtin unset -v IFS {_NOT_CARRIED}
  builtin unset -v ${{!__cuprum_*}}
  if (( BASH_VERSINFO[0] < 4 )); then builtin declare -p $(builtin compgen -v)
  else builtin declare -p; fi
  builtin printf '\0{END}\0'
}}
"""

# ``trap`` is a function, so that a script's EXIT trap does not replace ours. Inside a function,
# bash hides the DEBUG, ERR and RETURN traps, and puts back one that was reset. So we keep a record
# of those too, and reset them by ignoring them. A new RETURN trap would fire as our own function
# returns, so we set one whose only action is to set the real one.
TRAP_FUNCTION = rb"""
__cuprum_trap_names=(EXIT DEBUG ERR RETURN)
__cuprum_trap_index() {
  case $1 in
    0 | [Ee][Xx][Ii][Tt] | SIGEXIT) __cuprum_n=0 ;;
    [Dd][Ee][Bb][Uu][Gg]) __cuprum_n=1 ;;
    [Ee][Rr][Rr]) __cuprum_n=2 ;;
    [Rr][Ee][Tt][Uu][Rr][Nn]) __cuprum_n=3 ;;
    *) builtin return 1 ;;
  esac
}
__cuprum_show_trap() {
  builtin local __cuprum_text __cuprum_quote="'\\''"
  if ! __cuprum_trap_index "$1"; then
    __cuprum_text=$(\builtin trap -p -- "$1" 2>&3) || builtin return
    [[ $__cuprum_text == *'\builtin exit 13'[01]* ]] || builtin trap -p -- "$1" >&4
  elif [[ ${__cuprum_traps[__cuprum_n]+set} ]]; then
    __cuprum_text=${__cuprum_traps[__cuprum_n]//\'/"$__cuprum_quote"}
    builtin printf "trap -- '%s' %s\n" "$__cuprum_text" "${__cuprum_trap_names[__cuprum_n]}" >&4
  fi
}
__cuprum_trap() {
  builtin local __cuprum_n __cuprum_action=- __cuprum_each __cuprum_code=0
  if [[ $# == 0 || $1 == -p ]]; then
    if (( $# > 1 )); then builtin shift; else builtin set -- EXIT SIGNALS DEBUG ERR RETURN; fi
    for __cuprum_each; do __cuprum_show_trap "$__cuprum_each" || __cuprum_code=1; done
    builtin return "$__cuprum_code"
  fi
  case $1 in --) builtin shift ;; -?*) builtin trap "$@" >&4 2>&3; builtin return ;; esac
  if [[ $# -gt 1 && ( ! $1 || $1 == *[!0-9]* ) ]]; then __cuprum_action=$1; builtin shift; fi
  for __cuprum_each; do
    if ! __cuprum_trap_index "$__cuprum_each"; then
      builtin trap -- "$__cuprum_action" "$__cuprum_each" 2>&3 || __cuprum_code=$?
      builtin continue
    fi
    if [[ $__cuprum_action == - ]]; then builtin unset -v "__cuprum_traps[$__cuprum_n]"
    else __cuprum_traps[__cuprum_n]=$__cuprum_action; fi
    __cuprum_each=${__cuprum_traps[__cuprum_n]-}
    case $__cuprum_n in
      0) (( ! BASH_SUBSHELL )) || builtin trap -- "$__cuprum_action" EXIT ;;
      3) builtin printf -v __cuprum_each '{ \\builtin trap -- %q RETURN; } 2>/dev/null' \
           "$__cuprum_each"
         __cuprum_on_return=$__cuprum_each ;;
      *) builtin trap -- "$__cuprum_each" "${__cuprum_trap_names[__cuprum_n]}" ;;
    esac
  done
  builtin return "$__cuprum_code"
}
trap() {
  {
    builtin local __cuprum_on_return= __cuprum_code=0
    __cuprum_trap ${1+"$@"} || __cuprum_code=$?
    [[ ! $__cuprum_on_return ]] || builtin trap -- "$__cuprum_on_return" RETURN
    __cuprum_return "$__cuprum_code" && :
  } 3>&2 4>&1 >/dev/null 2>&1
}
""".replace(b"SIGNALS", SIGNALS.encode())

# A script is astray if ``$PWD`` no longer leads to the directory that it is in, as when a link has
# been switched. One bash would still go by that name in ``pwd`` and ``cd ..``, but a new bash will
# not accept it. So these functions stand in. As bash does, they try a move from the name first, and
# from the real directory if that fails.
ASTRAY_FUNCTIONS = r"""
__cuprum_is_astray() { [[ ${PWD-} == "$__cuprum_logical" && ! . -ef $PWD ]]; }
__cuprum_enter_name() { builtin local OLDPWD; builtin cd -- "$PWD"; }
__cuprum_rejoin() {
  __cuprum_is_astray && (__cuprum_enter_name && builtin "$@") && __cuprum_enter_name
}
cd() { { __cuprum_rejoin cd ${1+"$@"} && :; } >/dev/null 2>&1; builtin cd ${1+"$@"}; }
pushd() { { __cuprum_rejoin pushd ${1+"$@"} && :; } >/dev/null 2>&1; builtin pushd ${1+"$@"}; }
pwd() {
  if { [[ ${1--L} == -L ]] && __cuprum_is_astray; } 2>/dev/null; then builtin printf '%s\n' "$PWD"
  else builtin pwd ${1+"$@"}; fi
}
"""

FUNCTIONS = re.sub(r"(?m)^ +", "", _LIFE + _SAVING).encode()
"""What every payload begins with."""


END_ON_INTERRUPT = b"trap -- '\\builtin exit 130' SIGINT\n"
"""Without this, bash goes on after a command that has handled SIGINT. That is right for a Ctrl-C
typed at a prompt, and wrong for a stop signal. It is spelt as ``trap -p`` prints it."""


def command(descriptors: Descriptors) -> str:
    """The argument of ``bash -c``."""
    return re.sub(r"(?<!{)\n", "; ", _COMMAND).replace("\n", " ") % descriptors._asdict()
