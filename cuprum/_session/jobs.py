"""Lets a script wait for, list and signal the background jobs of earlier scripts.

Only its parent can learn how a process ended. So a script's bash that still has jobs stays behind,
waits for them, and appends each status to a file. The run must end meanwhile, so for a script that
may start a job, the run's own process is another bash, which only passes the status on:

    the stage             exits with the script's status
      a subshell          is killed by the script's bash, to let the stage go on
        the script's bash

The subshell is there because bash runs no trap while it waits for a command, and a command that is
started with ``&`` would ignore Ctrl-C. The file holds only pids and statuses. bash makes it when it
is first needed, and the session's clean-up run removes it.

In later scripts, ``wait``, ``jobs``, ``kill`` and ``disown`` are functions that also know of those
jobs. Their tables are arrays by pid, which are saved with the state.
"""

import re

from cuprum._session.driver import SIGNALS, Descriptors

_AMPERSAND = r"&(?<![&<>|;]&)(?![&>])"
STARTS_A_JOB = re.compile(rf"{_AMPERSAND}|coproc\b".encode())

# The stage outlasts any signal that its group gets, and then ends as the script's bash did.
_STAGE = r"""
outlast() { trap : HUP INT QUIT TERM USR1 USR2 ALRM; }
outlast; driver=$1 file=$2 key=$3; shift 3
exec %(spare)d>&2 2>/dev/null
(outlast; SHLVL=$((SHLVL - 1)) "$BASH" -c "$driver" bash "$@" 2>&%(spare)d %(spare)d>&-; exit)
status=$?
if ((status > 128)); then
  while read -r name value; do [[ $name != "$key" ]] || exit "$value"; done <"$file"
  case $status in 129 | 13[4-9] | 14[0-3]) ulimit -c 0; trap - $((status - 128))
    kill -$((status - 128)) $$
  esac
fi
exit $status
"""

# ``__cuprum_running`` has "number parent first-pid command" for each job, by its last pid, and
# ``__cuprum_ended`` has its status. bash drops a job that has ended from its list, but still tells
# its status to whoever knows the pid. So we try the pids between our own and that of the last job.
FUNCTIONS = rb"""
__cuprum_say() { builtin printf 'bash: %s\n' "$1" >&3; }
__cuprum_collect() {
  builtin local IFS=' ' __cuprum_pid __cuprum_key __cuprum_code __cuprum_gone= __cuprum_job
  for __cuprum_pid in ${!__cuprum_running[*]}; do
    __cuprum_job=${__cuprum_running[__cuprum_pid]#* }
    builtin kill -0 "${__cuprum_job%% *}" || builtin kill -0 $__cuprum_pid ||
      __cuprum_gone+=" $__cuprum_pid"
  done
  if [[ -O $__cuprum_file ]]; then
    while builtin read -r __cuprum_key __cuprum_code; do
      [[ $__cuprum_key == *:* ]] || builtin continue
      __cuprum_pid=${__cuprum_key#*:}
      __cuprum_job=${__cuprum_running[__cuprum_pid]-}
      [[ ${__cuprum_job#* } == "${__cuprum_key%:*} "* ]] || builtin continue
      __cuprum_ended[__cuprum_pid]=$__cuprum_code
      builtin unset -v "__cuprum_running[$__cuprum_pid]"
    done <"$__cuprum_file"
  fi
  for __cuprum_pid in $__cuprum_gone; do
    [[ ${__cuprum_running[__cuprum_pid]-} ]] || builtin continue
    __cuprum_ended[__cuprum_pid]=unknown
    builtin unset -v "__cuprum_running[$__cuprum_pid]"
  done
}
__cuprum_count_jobs() {
  builtin local __cuprum_job
  __cuprum_collect
  __cuprum_offset=0
  for __cuprum_job in "${__cuprum_running[@]}"; do
    __cuprum_job=${__cuprum_job%% *}
    (( __cuprum_job <= __cuprum_offset )) || __cuprum_offset=$__cuprum_job
  done
  __cuprum_numbered=()
  for __cuprum_job in "${!__cuprum_running[@]}"; do
    __cuprum_numbered[${__cuprum_running[__cuprum_job]%% *}]=$__cuprum_job
  done
}
__cuprum_resolve() {
  __cuprum_pid= __cuprum_word=$1
  case $1 in
    % | %% | %+) [[ $(\builtin jobs -p) ]] || __cuprum_pid=${__cuprum_numbered[__cuprum_offset]-} ;;
    %*[!0-9]* | %0*) ;;
    %*) if (( ${1#%} > __cuprum_offset )); then __cuprum_word=%$(( ${1#%} - __cuprum_offset ))
        else __cuprum_pid=${__cuprum_numbered[${1#%}]-} __cuprum_word=%0; fi ;;
    '' | 0* | *[!0-9]*) ;;
    *) [[ ! ${__cuprum_running[$1]-}${__cuprum_ended[$1]-} ]] || __cuprum_pid=$1 ;;
  esac
}
__cuprum_await() {
  while __cuprum_collect; [[ ${__cuprum_running[$1]-} ]]; do builtin command -p sleep 0.02; done
}
__cuprum_wait() {
  builtin local IFS=' ' __cuprum_pid __cuprum_word __cuprum_each __cuprum_code=0
  [[ ${1-} != -- ]] || builtin shift
  if (( ! $# )); then
    builtin wait 2>&3 || builtin return
    for __cuprum_pid in ${!__cuprum_running[*]}; do __cuprum_await $__cuprum_pid; done
    __cuprum_ended=()
  elif [[ $* == -n && ${!__cuprum_running[*]} && ! $(\builtin jobs -p) ]]; then
    __cuprum_each=${!__cuprum_running[*]}
    while __cuprum_collect; do
      for __cuprum_pid in $__cuprum_each; do
        [[ ${__cuprum_running[__cuprum_pid]-} ]] || { __cuprum_wait $__cuprum_pid; builtin return; }
      done
      builtin command -p sleep 0.02
    done
  elif [[ $1 == -* ]]; then
    [[ ! ${!__cuprum_running[*]} ]] || __cuprum_say "wait $1: sees no job of an earlier script"
    builtin wait "$@" 2>&3; builtin return
  fi
  for __cuprum_each; do
    __cuprum_resolve "$__cuprum_each"
    if [[ ! $__cuprum_pid ]]; then builtin wait "$__cuprum_word" 2>&3; __cuprum_code=$?
    else __cuprum_await $__cuprum_pid; __cuprum_code=${__cuprum_ended[__cuprum_pid]-127}; fi
    if [[ $__cuprum_code == unknown ]]; then
      __cuprum_say "wait: $__cuprum_each has ended, but its status was lost with its script's bash"
      __cuprum_code=127
    fi
  done
  builtin return $__cuprum_code
}
__cuprum_kill() {
  builtin local IFS=' ' __cuprum_pid __cuprum_word __cuprum_each __cuprum_words
  __cuprum_words=(kill)
  __cuprum_collect
  for __cuprum_each; do
    __cuprum_word=$__cuprum_each __cuprum_pid=
    [[ $__cuprum_each != %* ]] || __cuprum_resolve "$__cuprum_each"
    if [[ ! $__cuprum_pid ]]; then __cuprum_words+=("$__cuprum_word")
    elif [[ ${__cuprum_running[__cuprum_pid]-} ]]; then
      __cuprum_word=${__cuprum_running[__cuprum_pid]#* * }; __cuprum_word=${__cuprum_word%% *}
      for __cuprum_pid in ${__cuprum_word//,/ }; do
        ! builtin kill -0 $__cuprum_pid || __cuprum_words+=($__cuprum_pid)
      done
    else __cuprum_say "kill: $__cuprum_each: no such job"; builtin return 1; fi
  done
  builtin "${__cuprum_words[@]}" 2>&3
}
__cuprum_disown() {
  builtin local __cuprum_pid __cuprum_word __cuprum_each
  (( $# )) || builtin set -- %%
  [[ $1 != -a ]] || __cuprum_running=()
  [[ $1 != -* ]] || { builtin disown "$@" 2>&3; builtin return; }
  for __cuprum_each; do
    __cuprum_resolve "$__cuprum_each"
    if [[ $__cuprum_pid ]]; then builtin unset -v "__cuprum_running[$__cuprum_pid]"
    else builtin disown "$__cuprum_word" 2>&3 || builtin return; fi
  done
}
__cuprum_jobs() {
  builtin local IFS=' ' __cuprum_pid __cuprum_n __cuprum_pids __cuprum_text __cuprum_own
  __cuprum_collect
  case $* in '' | -[lpr] | -rp | -pr) ;; *)
    [[ ! ${!__cuprum_running[*]} ]] || __cuprum_say "jobs $*: sees no job of an earlier script"
    builtin jobs "$@" 2>&3; builtin return
  esac
  __cuprum_own=$(\builtin jobs "$@")
  builtin local __cuprum_later="${#__cuprum_running[@]}" __cuprum_marks=+-
  case $__cuprum_own in *]-*) __cuprum_marks= ;; ?*) __cuprum_marks=- ;; esac
  for __cuprum_pid in ${__cuprum_numbered[*]-}; do
    [[ ${__cuprum_running[__cuprum_pid]-} ]] || builtin continue
    builtin read -r __cuprum_n __cuprum_text __cuprum_pids __cuprum_text \
      <<<"${__cuprum_running[__cuprum_pid]}"
    __cuprum_later=$(( __cuprum_later - 1 ))
    builtin printf -v __cuprum_n '%s]%1s' $__cuprum_n "${__cuprum_marks:__cuprum_later:1}"
    case $* in
      *p*) builtin printf '%s\n' "${__cuprum_pids%%,*}" ;;
      -l) builtin printf '[%s %5d %-24s%s\n' "$__cuprum_n" $__cuprum_pid Running "$__cuprum_text" ;;
      *) builtin printf '[%s  %-24s%s\n' "$__cuprum_n" Running "$__cuprum_text" ;;
    esac
  done
  [[ ! $__cuprum_own ]] || while IFS= builtin read -r __cuprum_text; do
    __cuprum_n=${__cuprum_text%%]*}; __cuprum_n=${__cuprum_n#[}
    if [[ $__cuprum_text == \[[0-9]*\]* && $__cuprum_n != *[!0-9]* ]]; then
      __cuprum_text="[$(( __cuprum_n + __cuprum_offset ))]${__cuprum_text#*]}"
    fi
    builtin printf '%s\n' "$__cuprum_text"
  done <<<"$__cuprum_own"
}
__cuprum_note_jobs() {
  [[ ${!:-} ]] || builtin return 0
  builtin local IFS=$'\n' __cuprum_line __cuprum_pid= __cuprum_n __cuprum_pids __cuprum_text
  builtin local __cuprum_first='^\[([0-9]+)\][-+ ] +([0-9]+) +[^ ]+ +(.*)'
  builtin local __cuprum_next='^ +([0-9]+) .* (\| .*)' __cuprum_options="$-"
  builtin set -f
  __cuprum_last_job=$! __cuprum_own_jobs=()
  builtin local __cuprum_match; __cuprum_match=(${BASH_REMATCH[@]+"${BASH_REMATCH[@]}"})
  for __cuprum_line in $(LC_ALL=C \builtin jobs -l); do
    if [[ $__cuprum_line =~ $__cuprum_first ]]; then
      __cuprum_n=$(( BASH_REMATCH[1] + __cuprum_offset )) __cuprum_pid=${BASH_REMATCH[2]}
      __cuprum_pids=$__cuprum_pid __cuprum_text=${BASH_REMATCH[3]}
    elif [[ $__cuprum_pid && $__cuprum_line =~ $__cuprum_next ]]; then
      builtin unset -v "__cuprum_running[$__cuprum_pid]" "__cuprum_own_jobs[$__cuprum_pid]"
      __cuprum_pid=${BASH_REMATCH[1]}
      __cuprum_pids+=,$__cuprum_pid __cuprum_text+=" ${BASH_REMATCH[2]}"
    else builtin continue; fi
    __cuprum_running[__cuprum_pid]="$__cuprum_n $$ $__cuprum_pids $__cuprum_text"
    __cuprum_own_jobs[__cuprum_pid]=1
  done
  if (( BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 501 )); then
    BASH_REMATCH=(${__cuprum_match[@]+"${__cuprum_match[@]}"})
  fi
  [[ $__cuprum_options == *f* ]] || builtin set +f
  __cuprum_n=$(( $! > $$ ? $$ : 0 ))
  for (( __cuprum_pid = $!; __cuprum_pid > __cuprum_n && $! - __cuprum_pid < 20000; \
         __cuprum_pid-- )); do
    [[ ! ${__cuprum_own_jobs[__cuprum_pid]-} ]] && ! builtin kill -0 $__cuprum_pid || continue
    builtin wait $__cuprum_pid && __cuprum_text=0 || __cuprum_text=$?
    (( __cuprum_text == 127 )) || __cuprum_ended[__cuprum_pid]=$__cuprum_text
  done
  for __cuprum_pid in "${!__cuprum_ended[@]}"; do
    (( ${#__cuprum_ended[@]} > 1000 )) || builtin break
    builtin unset -v "__cuprum_ended[$__cuprum_pid]"
  done
}
__cuprum_stay_for_jobs() {
  [[ $__cuprum_key_of_stage && $__cuprum_may_stay ]] || builtin return
  builtin local IFS=' '
  # The stage would take a high status for a signal's, unless it is told.
  [[ ${__cuprum_own_jobs[*]} || $__cuprum_status -gt 128 ]] || builtin return
  command exec </dev/null >/dev/null 2>&1 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-
  [[ -e $__cuprum_file ]] || (builtin umask 077; builtin set -C; builtin : >"$__cuprum_file")
  [[ -f $__cuprum_file && -O $__cuprum_file && ! -h $__cuprum_file ]] || builtin return
  builtin trap - SIGNALS; builtin set +o posix; builtin cd /
  {
    builtin printf '%s %s\n' $__cuprum_key_of_stage $__cuprum_status || builtin return
    __cuprum_release_stage
    while [[ ${__cuprum_own_jobs[*]} ]]; do
      for __cuprum_pid in "${!__cuprum_own_jobs[@]}"; do
        (( ${#__cuprum_own_jobs[@]} == 1 )) || ! builtin kill -0 $__cuprum_pid || builtin continue
        builtin wait $__cuprum_pid; builtin printf '%s:%s %s\n' $$ $__cuprum_pid $?
        builtin unset -v "__cuprum_own_jobs[$__cuprum_pid]"
      done
      if (( ${#__cuprum_own_jobs[@]} < 2 )); then builtin continue
      elif (( BASH_VERSINFO[0] >= 5 )); then builtin wait -n
      else builtin command -p sleep 0.1; fi
    done
  } >>"$__cuprum_file"
}
__cuprum_release_stage() {
  # As the stage ends, its terminal hangs up on the group in the foreground. That must not be ours.
  if [[ $__cuprum_on_pty ]]; then
    {
      builtin set -m
      (builtin trap '\builtin exit 0' HUP; builtin kill -KILL $PPID
       builtin command -p sleep 2; builtin exit 0) 2>/dev/null
    } 2>/dev/tty
    builtin set +m
  else builtin kill -KILL $PPID; fi
}
""".replace(b"SIGNALS", SIGNALS.encode())

STAND_INS = b"".join(
    b'%b() { { __cuprum_%b ${1+"$@"} && :; } 3>&2 2>/dev/null; }\n' % (name, name)
    for name in (b"wait", b"kill", b"jobs", b"disown")
)
"""Only a script that follows some job needs these."""

# The start of a script, as far as we can be sure of what is quoted without parsing bash. It ends at
# a here-document, a function's definition, and any quoting that nests.
_PLAIN_EXPANSION = r"""\$\{[^'"`\\{}(]+\}|\$\([^'"`\\()<\#]*\)"""
_DOUBLE_QUOTED = rf'"(?:[^"\\`$]|\\.|{_PLAIN_EXPANSION}|\$(?![({{\[]))*"'
_TOKEN = re.compile(
    rf"""\\.|'[^']*'|{_DOUBLE_QUOTED}|(?<![^\s;&|(])\#[^\n]*|{_PLAIN_EXPANSION}|\$[$!]"""
    r"""|(?!<<|\(\s*\)|\$['{]|function\b)[^'"`\\]""",
    re.DOTALL,
)
_LAST_JOB = re.compile(r"\\.|\$\$|(\$!|\$\{!\})", re.DOTALL)


def stage_arguments(driver: str, descriptors: Descriptors, file: str, key: str) -> tuple[str, ...]:
    """The arguments of the stage's bash. With ``-p`` it reads no start-up file."""
    return "-pc", _STAGE % descriptors._asdict(), "bash", driver, file, key


def with_last_job(script: str, pid: int) -> tuple[str, bool]:
    """Have ``$!`` stand for ``pid`` until the script starts a job. bash has no way to set it.

    The second value says that the script may use it in a place where we left it alone.
    """
    if "$!" not in script and "${!" not in script:
        return script, False

    def replace(match: re.Match[str]) -> str:
        return f"${{!:-{pid}}}" if match[1] else match[0]

    parts, position = [], 0
    while token := _TOKEN.match(script, position):
        text, position = token[0], token.end()
        parts.append(text if text[0] in "'#" else _LAST_JOB.sub(replace, text))
    rest = script[position:]
    uses = [position + match.start() for match in _LAST_JOB.finditer(rest) if match[1]]
    uses += [match.start() for match in re.finditer(r"\$\{![-:+]", script)]
    is_missed = bool(uses) and not re.search(_AMPERSAND, script[: min(uses)])
    return "".join(parts) + rest, is_missed
