# shellcheck shell=bash
#
# Writes the shell's state to the descriptor $__cuprum_fd. Every script loads this file.
#
# The state is a series of sections that each end in a NUL, between the markers "cuprum-state" and
# "cuprum-end". `parse` in ../state.py reads it, and `_Saved` there lists the sections in the order
# in which they are written here. Most sections are bash code, as `declare -p` and its relatives
# print it.
#
# bash takes quadratic time to list all its variables or functions. So if the last state had many,
# state.py names them in __cuprum_known and __cuprum_known_functions. We print those by name and
# unset them, which leaves only the new ones to be listed.
#
# shellcheck disable=SC2016 # Code in single quotes is expanded later, by `eval`.
# shellcheck disable=SC2154 # Some variables are set by Python, or by another file.
# shellcheck disable=SC2046,SC2086 # Lists of variables' names are split on purpose.

__cuprum_newline=$'\n'
# This is saved to show whether this bash prints such a character wrongly. See `parse` in ../state.py.
__cuprum_control=$'\1'

# Code that removes every local variable. An `exit` inside a function runs the EXIT trap while that
# function's locals still hide the globals, and the globals are what we have to save. Each `unset`
# removes one layer of locals. We give the global the trace attribute (-t), to tell when we have
# reached it and must stop. This is a string because only bash 4.4 and later can parse and run it.
__cuprum_drop_locals='
builtin shopt -u localvar_unset
for __cuprum_name in $(builtin compgen -v); do
  [[ $__cuprum_name != __cuprum_* && ! -R $__cuprum_name ]] || builtin continue
  builtin declare -gt "$__cuprum_name" || builtin continue
  for __cuprum_layer in "${FUNCNAME[@]}"; do
    [[ ${!__cuprum_name@a} == *t* ]] || builtin unset -v "$__cuprum_name"
  done
  builtin declare -g +t "$__cuprum_name"
done'

# Code that prints the attributes of the script's functions, and then each definition as a section
# of its own. It is a string so that a script that has no functions does not pay for parsing it.
__cuprum_write_functions='
if (( BASH_VERSINFO[0] >= 4 )) && [[ ${__cuprum_known_functions-} ]]; then
  builtin declare -Fp -- "${__cuprum_known_functions[@]}"; builtin printf "\0"
  for __cuprum_n in "${__cuprum_known_functions[@]}"; do
    builtin declare -f -- "$__cuprum_n" && builtin printf "\0"
  done
  builtin unset -f -- "${__cuprum_known_functions[@]}"
fi
builtin declare -F; builtin printf "\0"
for __cuprum_n in $(builtin compgen -A function -X "__cuprum_*"); do
  builtin declare -f -- "$__cuprum_n"; builtin printf "\0"
done'

# Evaluates one of the two strings above, splitting words only at newlines, whatever the script's
# IFS.
__cuprum_by_lines() { builtin local IFS="$__cuprum_newline"; builtin eval "$1"; }

# Writes the opening marker and the traps of signals.
__cuprum_write_traps() {
  builtin printf '\0cuprum-state\0' >&"$__cuprum_fd"
  builtin trap -p "${__cuprum_signals[@]}" >&"$__cuprum_fd"
}

# Saves the state and leaves this shell as it was, by running __cuprum_write in a subshell. That is
# needed if bash has more to do, such as an EXIT trap or jobs to wait for. It is also needed if the
# script may have limited the size of files, since going over that limit kills the writer.
__cuprum_save() {
  [[ $__cuprum_remembers ]] || builtin return 0
  __cuprum_note_jobs
  # Before bash 5, a subshell cannot see its parent's traps, so this shell has to write them. A
  # subshell tries first whether writing is fatal. What that leaves is no whole state, and is ignored.
  (( BASH_VERSINFO[0] >= 5 )) || ! (__cuprum_write_traps) || __cuprum_write_traps
  (
    (( BASH_VERSINFO[0] < 5 )) || __cuprum_write_traps
    # Under `set -T` the script's DEBUG trap runs before each of our commands, and may print. So
    # stdout is redirected to the state only once that trap is off.
    builtin trap '' DEBUG ERR RETURN
    __cuprum_write ${1+"$@"} >&"$__cuprum_fd"
  )
}

# Saves the state without a fork, and exits with the status $1. Signals that would cut the writing
# short are ignored.
__cuprum_save_and_exit() {
  __cuprum_note_jobs
  __cuprum_write_traps
  builtin trap '' DEBUG ERR RETURN HUP INT QUIT TERM USR1 USR2 ALRM XFSZ; builtin trap - EXIT
  __cuprum_write "${@:2}" >&"$__cuprum_fd"
  builtin exit "$1"
}

# Prints the remaining sections. It changes options and unsets variables as it goes, so the shell is
# of no use afterwards. Its arguments are the script's positional parameters.
__cuprum_write() {
  # The options of `set` and `shopt` come first, so that we are then free to change them.
  builtin printf '\0%s\0' "$SHELLOPTS"
  builtin set +euaxvTE -f; builtin shopt -p
  builtin shopt -u nocasematch; builtin printf '\0'
  # The directory by the name that the script knows (see moved_directory.bash).
  if [[ $__cuprum_physical && . -ef $__cuprum_physical ]] && __cuprum_is_astray
  then builtin printf '%s\n' "$PWD"
  elif [[ -d ${PWD-} ]] || ! (builtin pwd -P); then builtin pwd; fi
  # The directory without links. `pwd -P` resolves the name by which the directory was entered,
  # though a link in that name may have been switched since. Only in POSIX mode does it notice that,
  # and ask the system.
  builtin printf '\0'; builtin set -o posix; builtin pwd -P
  builtin set +o posix; builtin shopt -u expand_aliases
  builtin printf '\0%s\0' "$SECONDS"
  [[ ! $__cuprum_checks_limits ]] || builtin ulimit -a
  builtin printf '\0'
  # Our own calls are three deep. Any more means that the script exited inside a function, whose
  # arguments hide the script's.
  if (( ${#FUNCNAME[@]} < 4 )); then
    builtin printf 'set --'; (( ! $# )) || builtin printf ' %q' "$@"
  fi
  # The umask, the aliases, and the directory stack of `pushd`.
  builtin printf '\0'; builtin umask -p; builtin alias -p
  for (( __cuprum_n = ${#DIRSTACK[@]} - 1; __cuprum_n > 0; __cuprum_n-- )); do
    builtin printf 'pushd -n -- %q\n' "$(builtin dirs -l +$__cuprum_n)"
  done
  # Our own tables of traps and of jobs (see trap.bash and jobs.bash).
  builtin printf '\0'; [[ ! ${__cuprum_traps[*]+set} ]] || builtin declare -p __cuprum_traps
  builtin printf '\0'
  [[ ! $__cuprum_last_job ]] || builtin declare -p __cuprum_running __cuprum_ended __cuprum_last_job
  builtin printf '\0'
  if (( ${#FUNCNAME[@]} > 3 && BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404 )); then
    __cuprum_by_lines "$__cuprum_drop_locals"
  fi
  # The remembered paths of commands, and then the functions.
  builtin hash -l; builtin printf '\0'
  if [[ ${__cuprum_known_functions-} ]] || builtin compgen -A function -X '__cuprum_*' >/dev/null
  then
    __cuprum_by_lines "$__cuprum_write_functions"
  fi
  # The variables. IFS is printed first and then unset, since we need the default word splitting.
  builtin declare -p __cuprum_control IFS || builtin printf 'unset -v IFS\n'
  if [[ ${__cuprum_known-} ]]; then
    builtin declare -p "${__cuprum_known[@]}"
    builtin unset -n "${__cuprum_known[@]}"
    builtin unset -v "${__cuprum_known[@]}"
  fi
  # Each bash sets these variables for itself, and each run has its own mark, so they are not saved.
  # A few others like them cannot be unset. Those are saved, and bash refuses to load them.
  builtin unset -v IFS BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND \
    BASH_EXECUTION_STRING BASH_MONOSECONDS BASH_SUBSHELL BASH_VERSION DIRSTACK EPOCHREALTIME \
    EPOCHSECONDS FUNCNAME GROUPS HISTCMD LINENO PIPESTATUS PWD RANDOM SECONDS SRANDOM \
    CUPRUM_RUNS
  builtin unset -v ${!__cuprum_*}
  if (( BASH_VERSINFO[0] < 4 )); then builtin declare -p $(builtin compgen -v)
  else builtin declare -p; fi
  builtin printf '\0cuprum-end\0'
}
