# shellcheck shell=bash
#
# Replaces `cd`, `pushd` and `pwd` for a script that is "astray": $PWD no longer leads to the
# directory that it is in, because a link has been switched or the directory has been removed.
#
# One long-lived bash would still go by the old name in `pwd` and `cd ..`, but a new bash does not
# accept that name. `_stay_in_directory` in ../state.py loads this file in that case alone. It sets
# __cuprum_logical to the old name, and __cuprum_physical to the path without links.
#
# shellcheck disable=SC2154 # Some variables are set by Python, or by another file.
# shellcheck disable=SC2164 # Each function passes the status of its `cd` on.

# True until the script moves elsewhere, or the name leads to this directory again.
__cuprum_is_astray() { [[ ${PWD-} == "$__cuprum_logical" && ! . -ef $PWD ]]; }

# Moves to wherever $PWD leads now, without changing $OLDPWD.
__cuprum_enter_name() { builtin local OLDPWD; builtin cd -- "$PWD"; }

# bash tries a move from the name first, and from the real directory if that fails. So this tries
# the command "$@" from the name, in a subshell. If that works, it enters the name, ready for the
# real move.
__cuprum_rejoin() {
  __cuprum_is_astray && (__cuprum_enter_name && builtin "$@") && __cuprum_enter_name
}

# The replacements for the builtins.
cd() { { __cuprum_rejoin cd ${1+"$@"} && :; } >/dev/null 2>&1; builtin cd ${1+"$@"}; }
pushd() { { __cuprum_rejoin pushd ${1+"$@"} && :; } >/dev/null 2>&1; builtin pushd ${1+"$@"}; }
pwd() {
  if { [[ ${1--L} == -L ]] && __cuprum_is_astray; } 2>/dev/null; then builtin printf '%s\n' "$PWD"
  else builtin pwd ${1+"$@"}; fi
}
