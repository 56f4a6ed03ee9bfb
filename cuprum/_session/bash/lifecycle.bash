# shellcheck shell=bash
#
# What happens just before a script starts, and after it ends. Every script loads this file.
#
# A script can end in two ways:
#
# - It runs to its last line. main.bash then calls __cuprum_end. The script's EXIT trap does not
#   run, since one long-lived bash would not be exiting. It is saved for later.
# - bash itself exits, because of `exit`, `set -e` or a signal. Our EXIT trap then calls
#   __cuprum_exiting, the script's EXIT trap, and __cuprum_exited. The script's trap may call
#   `exit`, so the state is saved both before and after it.
#
# `payload` in ../state.py sets these variables for the code in this folder. A flag is 1 or empty.
#
#   __cuprum_fd             the descriptor to which the state is written
#   __cuprum_status         the last script's exit status, and later this script's
#   __cuprum_notes          warnings to print before the script starts
#   __cuprum_remembers      flag: the session wants this script's state
#   __cuprum_checks_limits  flag: the script might call `ulimit`
#   __cuprum_on_pty         flag: the script runs on a terminal of its own
#   __cuprum_file           the file in which the exit statuses of background jobs are noted
#   __cuprum_key_of_stage   empty, unless this bash runs under stage.bash, which looks our status up
#                           in that file by this key
#   __cuprum_last_job       the pid of the session's latest background job, if any
#   __cuprum_traps          the script's EXIT, DEBUG, ERR and RETURN traps (see trap.bash)
#
# shellcheck disable=SC2154 # Some variables are set by Python, or by another file.

# The state and moved_directory.bash may give these a value.
__cuprum_last_job='' __cuprum_physical=''

# Sets $? to the given status.
__cuprum_return() { builtin return "$1"; }

# The numbers of the real signals. They are written out, since a script may turn brace expansion off.
__cuprum_signals=(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)

# Notes the script's jobs, if it has started any. Under `set -u`, an old bash refuses an unset $! even
# if it is given a default.
__cuprum_note_jobs() {
  builtin local __cuprum_options="$-"; builtin set -f +u
  if [[ $! ]]; then __cuprum_last_job=$!; __cuprum_list_jobs; fi
  [[ $__cuprum_options == *f* ]] || builtin set +f
  [[ $__cuprum_options != *u* ]] || builtin set -u
}

# jobs.bash replaces these two functions, if the script may have to do with background jobs.
__cuprum_list_jobs() { builtin :; }
__cuprum_stay_for_jobs() { builtin :; }

# Sets our EXIT trap, and gives the script the last script's status as its $?. The trap must not be
# set any earlier. A signal could then make it save a half-restored state, and the session would
# lose the other half.
__cuprum_begin() {
  if [[ ${__cuprum_notes-} ]]; then builtin printf %s "$__cuprum_notes" >&2; fi
  builtin trap -- '{ \__cuprum_exiting "$BASH_COMMAND" ${1+"$@"} && \:; } >/dev/null 2>&1
    \builtin eval -- "$__cuprum_on_exit" && { \:; } >/dev/null 2>&1
    { \__cuprum_exited ${1+"$@"}; } >/dev/null 2>&1; \__cuprum_leave' EXIT
  builtin return "$__cuprum_status"
}

# Called when the script has run to its last line, with the script's positional parameters.
# __cuprum_may_stay says that __cuprum_status is the true exit status, so that this bash may report
# it and stay behind to wait for its jobs.
__cuprum_end() {
  __cuprum_status=$? __cuprum_may_stay=1
  # The usual case, with no jobs to wait for and no limits, needs no fork.
  if [[ $__cuprum_remembers && ! $__cuprum_key_of_stage$__cuprum_checks_limits ]]; then
    __cuprum_save_and_exit "$__cuprum_status" ${1+"$@"} && :
  fi
  __cuprum_save ${1+"$@"} && :
  [[ ! $__cuprum_remembers ]] || builtin trap - EXIT
  __cuprum_quieten
  __cuprum_has_ended=1
}

# The first part of our EXIT trap. $1 is the command that was running, and the rest are the script's
# positional parameters. It leaves the script's own EXIT trap in __cuprum_on_exit.
__cuprum_exiting() {
  __cuprum_status=$? __cuprum_on_exit=${__cuprum_traps[0]-} __cuprum_may_stay=
  builtin unset -v '__cuprum_traps[0]'
  # If a signal is ending bash, $? is not the status that bash will end with. So we trust $? only
  # after `exit` or under `set -e`. After `exit`, the current command may be our own `eval`. But it
  # is that too when a script's last act is to kill itself, which leaves a status of 0.
  case $1 in exit | 'exit '* | *__cuprum_script*)
    [[ $__cuprum_status == 0 && $__cuprum_script == *kill* ]] || __cuprum_may_stay=1
  esac
  if [[ $- == *e* && $__cuprum_status != 0 ]]; then __cuprum_may_stay=1; fi
  builtin shift
  if [[ $__cuprum_on_exit ]]; then __cuprum_save ${1+"$@"}; fi
  # `set -x` would show our `eval` of the script's trap, so it is turned back on inside that `eval`.
  if [[ $- == *x* ]]; then
    builtin set +x
    __cuprum_on_exit="{ \\builtin set -x; \\__cuprum_return $__cuprum_status && \\:; } 2>/dev/null
      $__cuprum_on_exit"
  fi
  builtin return "$__cuprum_status"
}

# The last part of our EXIT trap, after the script's own trap has run.
__cuprum_exited() { __cuprum_save ${1+"$@"} && :; __cuprum_quieten; }

# Turns off the script's options and traps that would show or disturb our remaining commands.
__cuprum_quieten() { builtin set +euxvET; builtin trap '' DEBUG ERR RETURN; }

# The last step of both endings. Inside the EXIT trap, bash already has its exit status.
__cuprum_leave() {
  __cuprum_stay_for_jobs
  if [[ ${__cuprum_has_ended-} ]]; then builtin exit "$__cuprum_status"; fi
}

# bash ignores SIGQUIT by itself, but it has to end if that is the run's stop signal.
builtin trap '\builtin exit 131' QUIT
