# shellcheck shell=bash
#
# The main program of the bash that runs one script of a session: the argument of `bash -c`.
# ../driver.py gives the overview, and the rules that all the code in this folder follows.
#
# driver.py joins these lines with semicolons. bash numbers a script's lines from the line of its
# `eval`, so the `eval` has to be on line 1 for error messages to be right. It also replaces
# `$given` and `{given}` with the number of a descriptor, since bash 3.2 cannot close one by a
# variable.
#
# shellcheck disable=SC2086,SC2154 # Python replaces $given with a number.

{
  # Read the two texts of the payload, each of which ends in a NUL. The C locale keeps every byte.
  LC_ALL=C IFS= read -r -d '' -u $given __cuprum_state
  LC_ALL=C IFS= read -r -d '' -u $given __cuprum_script
  exec {given}<&-
  # This defines the functions of the other files, and restores what the last script left.
  builtin eval "$__cuprum_state" >/dev/null 2>&1
  __cuprum_begin && :
  # Run the user's script. An `eval` that is called through `builtin` does not pass the effect of
  # `&&` on, so `set -e` and the ERR trap still work inside the script.
  builtin eval -- "$__cuprum_script" && { builtin :; } >/dev/null 2>&1
  # We get here only if the script ran to its last line. Otherwise our EXIT trap takes over.
  { __cuprum_end ${1+"$@"}; } >/dev/null 2>&1
  __cuprum_leave
}
