# shellcheck shell=bash
#
# Replaces the `trap` builtin with a function, so that a script's EXIT trap does not replace ours.
# It is loaded only for a script that might set a trap.
#
# Traps of real signals go straight to the builtin. The other four are recorded in the array
# __cuprum_traps, which is saved with the state. EXIT is there because our own EXIT trap runs it.
# DEBUG, ERR and RETURN are there because bash hides them inside a function, such as this `trap`.
#
# These functions run with their output discarded, to hide them from `set -x`. The caller's stderr
# is on descriptor 3, and its stdout on descriptor 4.
#
# shellcheck disable=SC1007 # `name= ` sets a variable to nothing on purpose.
# shellcheck disable=SC2154 # Some variables are set by another file.
# shellcheck disable=SC2064 # The action is the script's own text, so it has to be expanded now.

# The names for the indexes of __cuprum_traps. ../state.py relies on this order.
__cuprum_trap_names=(EXIT DEBUG ERR RETURN)

# Sets __cuprum_n to the index for the name $1. It fails for a real signal.
__cuprum_trap_index() {
  case $1 in
    0 | [Ee][Xx][Ii][Tt] | SIGEXIT) __cuprum_n=0 ;;
    [Dd][Ee][Bb][Uu][Gg]) __cuprum_n=1 ;;
    [Ee][Rr][Rr]) __cuprum_n=2 ;;
    [Rr][Ee][Tt][Uu][Rr][Nn]) __cuprum_n=3 ;;
    *) builtin return 1 ;;
  esac
}

# Prints one trap as `trap -p` would. It leaves out our own traps of SIGINT and SIGQUIT.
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

# Does the work of `trap`, and takes the same arguments.
__cuprum_trap() {
  builtin local __cuprum_n __cuprum_action=- __cuprum_each __cuprum_code=0
  if [[ $# == 0 || $1 == -p ]]; then
    if (( $# > 1 )); then builtin shift
    else builtin set -- EXIT "${__cuprum_signals[@]}" DEBUG ERR RETURN; fi
    for __cuprum_each; do __cuprum_show_trap "$__cuprum_each" || __cuprum_code=1; done
    builtin return "$__cuprum_code"
  fi
  case $1 in --) builtin shift ;; -?*) builtin trap "$@" >&4 2>&3; builtin return ;; esac
  # The first argument is the action, unless it is alone or is a signal's number. Then all the
  # arguments are traps to reset.
  if [[ $# -gt 1 && ( ! $1 || $1 == *[!0-9]* ) ]]; then __cuprum_action=$1; builtin shift; fi
  for __cuprum_each; do
    if ! __cuprum_trap_index "$__cuprum_each"; then
      builtin trap -- "$__cuprum_action" "$__cuprum_each" 2>&3 || __cuprum_code=$?
      builtin continue
    fi
    if [[ $__cuprum_action == - ]]; then builtin unset -v "__cuprum_traps[$__cuprum_n]"
    else __cuprum_traps[__cuprum_n]=$__cuprum_action; fi
    # Now set the real trap. To reset one we make it empty, because bash would put a trap that was
    # reset inside a function back when the function returns. A subshell does not have our EXIT
    # trap, so there the script's can be set directly. A RETURN trap is left for `trap` below to
    # set.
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

# A new RETURN trap would fire as this very function returns. So we set a RETURN trap whose only
# action is to set the real one.
trap() {
  {
    builtin local __cuprum_on_return= __cuprum_code=0
    __cuprum_trap ${1+"$@"} || __cuprum_code=$?
    [[ ! $__cuprum_on_return ]] || builtin trap -- "$__cuprum_on_return" RETURN
    __cuprum_return "$__cuprum_code" && :
  } 3>&2 4>&1 >/dev/null 2>&1
}
