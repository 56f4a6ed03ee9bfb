# shellcheck shell=bash
#
# The process that a run starts for a script that may start a background job. It runs the script's
# own bash as a grandchild, and exits with the script's status. That lets the run end while the
# script's bash stays behind to wait for its jobs:
#
#     this bash (the stage)   exits with the script's status
#       a subshell            is killed by the script's bash, to let the stage go on
#         the script's bash   notes its status in a file first (see jobs.bash)
#
# The subshell is there because bash runs no trap while it waits for a command, and a command that
# is started with `&` would ignore Ctrl-C.
#
# The arguments are the text of main.bash, the file of statuses, the key under which the script's
# status is noted there, and the script's own arguments. ../jobs.py replaces `$spare` and
# `{spare}` with the number of an unused descriptor, since bash 3.2 cannot open one by a variable.

# A signal to the process group must not end us before the script has dealt with it. The signals are
# caught and not ignored, since the script would inherit the ignoring.
outlast() { trap : HUP INT QUIT TERM USR1 USR2 ALRM; }
outlast; driver=$1 file=$2 key=$3; shift 3

# Only the script gets the real stderr. Our own messages, such as "Killed", are discarded.
exec {spare}>&2 2>/dev/null
(outlast; SHLVL=$((SHLVL - 1)) "$BASH" -c "$driver" bash "$@" 2>&$spare {spare}>&-; exit)
status=$?

# A signal ended either the subshell or the script's bash. If the file has a status for us, the
# script's bash killed the subshell on purpose. Otherwise we die of the same signal, with no core
# dump, so that the run reports the signal.
if ((status > 128)); then
  while read -r name value; do [[ $name != "$key" ]] || exit "$value"; done <"$file"
  case $status in 129 | 13[4-9] | 14[0-3]) ulimit -c 0; trap - $((status - 128))
    kill -$((status - 128)) $$
  esac
fi
exit $status
