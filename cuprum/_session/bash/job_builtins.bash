# shellcheck shell=bash
#
# Replaces four builtins with functions that also know the jobs of earlier scripts. jobs.bash does
# the work. This file is loaded only once the session has had a job, so other scripts keep the
# builtins.
#
# Each function discards stderr, to hide our commands from `set -x`, and passes the real stderr on
# as descriptor 3. `_STAND_IN` in ../state.py recognises them, and keeps them out of the
# state.

wait() { { __cuprum_wait ${1+"$@"} && :; } 3>&2 2>/dev/null; }
kill() { { __cuprum_kill ${1+"$@"} && :; } 3>&2 2>/dev/null; }
jobs() { { __cuprum_jobs ${1+"$@"} && :; } 3>&2 2>/dev/null; }
disown() { { __cuprum_disown ${1+"$@"} && :; } 3>&2 2>/dev/null; }
