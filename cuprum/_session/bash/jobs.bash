# shellcheck shell=bash
#
# Keeps track of background jobs from one script to the next. It is loaded for a script that might
# start a job, or that follows one that did.
#
# Only its parent can learn how a process ended. So a script's bash that still has jobs stays
# behind, waits for them, and appends their statuses to $__cuprum_file (stage.bash tells how the run
# ends meanwhile). Later scripts read that file. It has two kinds of line:
#
#   PARENT:PID STATUS   a job has ended
#   KEY STATUS          a script has ended, and this is for its stage.bash to read
#
# The first two of these arrays are saved with the state. A job's pid is that of the last process in
# its pipeline, as in $!.
#
#   __cuprum_running    by pid: "NUMBER PARENT PID,PID,... COMMAND"
#   __cuprum_ended      by pid: the exit status, or "unknown"
#   __cuprum_own_jobs   by pid: 1 for each job that this bash started
#   __cuprum_numbered   by job number: the pid, for the jobs of earlier scripts
#
# Each bash numbers its own jobs from 1. We add __cuprum_offset, the highest number that an earlier
# script's job still has, so that the user sees one series of numbers.
#
# These functions run with stderr discarded. The caller's stderr is on descriptor 3.
#
# shellcheck disable=SC1007 # `name= ` sets a variable to nothing on purpose.
# shellcheck disable=SC2015 # In `A && B || continue`, we mean to continue if either fails.
# shellcheck disable=SC2154 # Some variables are set by Python, or by another file.
# shellcheck disable=SC2164 # It does no harm if `cd /` fails.
# shellcheck disable=SC2048,SC2086,SC2206 # Only numbers are left unquoted.

# Prints an error message as bash would.
__cuprum_say() { builtin printf 'bash: %s\n' "$1" >&3; }

# After a loop whose stdin was redirected, bash no longer gives new jobs /dev/null as theirs. They
# would take the script's input, and keep its terminal open. Another redirection ends that.
__cuprum_forget_stdin() { { builtin :; } 2>/dev/null; }

# Succeeds if the process $1 exists and is not a zombie. In many containers, nothing reaps an orphan.
__cuprum_is_alive() {
  builtin local __cuprum_stat=; builtin read -r __cuprum_stat <"/proc/$1/stat"
  builtin kill -0 $1 && [[ ${__cuprum_stat##*) } != Z* ]]
}

# Moves the jobs that have ended from __cuprum_running to __cuprum_ended.
__cuprum_collect() {
  builtin local IFS=' ' __cuprum_pid __cuprum_key __cuprum_code __cuprum_gone= __cuprum_job
  # If a job and its parent are both gone, nobody can still note its status. We look for those
  # before we read the file, or we could miss a status that was written in between.
  for __cuprum_pid in ${!__cuprum_running[*]}; do
    __cuprum_job=${__cuprum_running[__cuprum_pid]#* }
    __cuprum_is_alive "${__cuprum_job%% *}" || __cuprum_is_alive $__cuprum_pid ||
      __cuprum_gone+=" $__cuprum_pid"
  done
  # The file is in a shared directory, so it is trusted only if we own it.
  if [[ -O $__cuprum_file ]]; then
    while builtin read -r __cuprum_key __cuprum_code; do
      [[ $__cuprum_key == *:* ]] || builtin continue
      __cuprum_pid=${__cuprum_key#*:}
      __cuprum_job=${__cuprum_running[__cuprum_pid]-}
      [[ ${__cuprum_job#* } == "${__cuprum_key%:*} "* ]] || builtin continue
      __cuprum_ended[__cuprum_pid]=$__cuprum_code
      builtin unset -v "__cuprum_running[$__cuprum_pid]"
    done <"$__cuprum_file"
    __cuprum_forget_stdin
  fi
  for __cuprum_pid in $__cuprum_gone; do
    [[ ${__cuprum_running[__cuprum_pid]-} ]] || builtin continue
    __cuprum_ended[__cuprum_pid]=unknown
    builtin unset -v "__cuprum_running[$__cuprum_pid]"
  done
}

# Sets __cuprum_offset and __cuprum_numbered. It is called once, before the script starts.
__cuprum_count_jobs() {
  builtin local __cuprum_pid __cuprum_n
  __cuprum_collect
  __cuprum_offset=0 __cuprum_numbered=()
  for __cuprum_pid in "${!__cuprum_running[@]}"; do
    __cuprum_n=${__cuprum_running[__cuprum_pid]%% *}
    __cuprum_numbered[__cuprum_n]=$__cuprum_pid
    (( __cuprum_n <= __cuprum_offset )) || __cuprum_offset=$__cuprum_n
  done
}

# Looks up $1, which is a pid or a job such as %2. For a job of an earlier script, it sets
# __cuprum_pid. Otherwise it leaves that empty, and __cuprum_word is what to give the builtin.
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

# Waits for a job of an earlier script. It is not our child, so we have to poll.
__cuprum_await() {
  while __cuprum_collect; [[ ${__cuprum_running[$1]-} ]]; do builtin command -p sleep 0.02; done
}

# `wait`. Of its options, only a lone -n sees the jobs of earlier scripts, and only while this
# script has no job of its own. In any other case with an option, we say that they are left out.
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

# `kill`. It turns an earlier script's job, such as %1, into the pids of its live processes.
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

# `disown`. To disown an earlier script's job is to drop it from our table.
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

# `jobs`. It lists the jobs of earlier scripts in bash's format, and then this script's own.
__cuprum_jobs() {
  builtin local IFS=' ' __cuprum_pid __cuprum_n __cuprum_pids __cuprum_text __cuprum_own
  __cuprum_collect
  case $* in '' | -[lpr] | -rp | -pr) ;; *)
    [[ ! ${!__cuprum_running[*]} ]] || __cuprum_say "jobs $*: sees no job of an earlier script"
    builtin jobs "$@" 2>&3; builtin return
  esac
  __cuprum_own=$(\builtin jobs "$@")
  # bash marks the newest job with +, and the one before it with -. This script's own jobs are the
  # newest, so they take those marks first.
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
  # Print this script's own jobs, with the offset added to their numbers.
  [[ ! $__cuprum_own ]] || while IFS= builtin read -r __cuprum_text; do
    __cuprum_n=${__cuprum_text%%]*}; __cuprum_n=${__cuprum_n#[}
    if [[ $__cuprum_text == \[[0-9]*\]* && $__cuprum_n != *[!0-9]* ]]; then
      __cuprum_text="[$(( __cuprum_n + __cuprum_offset ))]${__cuprum_text#*]}"
    fi
    builtin printf '%s\n' "$__cuprum_text"
  done <<<"$__cuprum_own"
  __cuprum_forget_stdin
}

# Adds this script's jobs to the tables, before the state is saved. It parses `jobs -l`, which
# prints "[NUMBER]+ PID STATE COMMAND" for each job, and "PID STATE | COMMAND" for each further
# process of a pipeline. We do without `=~`, which would overwrite the script's BASH_REMATCH.
__cuprum_list_jobs() {
  builtin local IFS=$'\n' __cuprum_line __cuprum_pid= __cuprum_n __cuprum_pids __cuprum_text
  builtin local __cuprum_number; __cuprum_own_jobs=()
  for __cuprum_line in $(LC_ALL=C \builtin jobs -l); do
    IFS=' '; builtin set -- ${__cuprum_line#\[*\][-+ ]}
    __cuprum_n=${__cuprum_line%%]*}; __cuprum_n=${__cuprum_n#[}
    if [[ ! $1 || $1 == *[!0-9]* ]]; then builtin continue  # It is a further line of a command.
    elif [[ $__cuprum_line == \[* && $__cuprum_n != *[!0-9]* ]]; then
      __cuprum_number=$(( __cuprum_n + __cuprum_offset ))
      __cuprum_pids=$1 __cuprum_text=$3${__cuprum_line#*"$1 $2 "*"$3"}
    elif [[ $__cuprum_pid && $__cuprum_line == ' '*' | '* ]]; then
      builtin unset -v "__cuprum_running[$__cuprum_pid]" "__cuprum_own_jobs[$__cuprum_pid]"
      __cuprum_pids+=,$1 __cuprum_text+=" | ${__cuprum_line#* | }"
    else builtin continue; fi
    __cuprum_pid=$1 __cuprum_own_jobs[$1]=1
    __cuprum_running[$1]="$__cuprum_number $$ $__cuprum_pids $__cuprum_text"
  done
  # bash drops a job that has ended from its list, but `wait` still tells its status to whoever
  # knows the pid. So we try the pids from that of the last job down to our own, or down to 0 if
  # pids have wrapped around. Status 127 means that the pid was not a child of ours.
  __cuprum_n=$(( $! > $$ ? $$ : 0 ))
  for (( __cuprum_pid = $!; __cuprum_pid > __cuprum_n && $! - __cuprum_pid < 20000; \
         __cuprum_pid-- )); do
    [[ ! ${__cuprum_own_jobs[__cuprum_pid]-} ]] && ! builtin kill -0 $__cuprum_pid || continue
    builtin wait $__cuprum_pid && __cuprum_text=0 || __cuprum_text=$?
    (( __cuprum_text == 127 )) || __cuprum_ended[__cuprum_pid]=$__cuprum_text
  done
  # Keep at most 1000 statuses, so that a long session does not grow.
  for __cuprum_pid in "${!__cuprum_ended[@]}"; do
    (( ${#__cuprum_ended[@]} > 1000 )) || builtin break
    builtin unset -v "__cuprum_ended[$__cuprum_pid]"
  done
}

# Once the script has ended, lets its run end too, and then waits for its jobs and notes their
# statuses. It returns at once if there is no need, or if the file of statuses is not safe to use.
__cuprum_stay_for_jobs() {
  [[ $__cuprum_key_of_stage && $__cuprum_may_stay ]] || builtin return
  builtin local IFS=' '
  # Even with no jobs, a status above 128 has to be noted, or the stage would take it for a signal.
  [[ ${__cuprum_own_jobs[*]} || $__cuprum_status -gt 128 ]] || builtin return
  # Let go of the run's pipes, or the run would wait for them to close. An old bash keeps copies of
  # them unless `exec` is called by its plain name.
  builtin unset -f exec; exec </dev/null >/dev/null 2>&1 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-
  [[ -e $__cuprum_file ]] || (builtin umask 077; builtin set -C; builtin : >"$__cuprum_file")
  [[ -f $__cuprum_file && -O $__cuprum_file && ! -h $__cuprum_file ]] || builtin return
  # Drop the script's traps, and do not keep its directory busy.
  builtin trap - "${__cuprum_signals[@]}"; builtin set +o posix; builtin cd /
  {
    builtin printf '%s %s\n' $__cuprum_key_of_stage $__cuprum_status || builtin return
    __cuprum_release_stage
    # With several jobs, we wait only for those that have ended, so that a slow job does not delay
    # the status of a quick one. With a single job left, we can block on it.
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

# Kills our parent, the subshell of stage.bash, so that the stage exits and the run ends.
__cuprum_release_stage() {
  # When the stage exits, its terminal sends SIGHUP to the process group in the foreground. That
  # must not be our group, which has the jobs. So under `set -m` a subshell takes the foreground in
  # a group of its own, and waits there for the signal. It sleeps in short steps, since a `sleep` can
  # miss a signal that comes as it starts, and the terminal stays open until that `sleep` ends.
  # If /dev/tty cannot be opened, as under gVisor, there is no such signal to avoid.
  if [[ $__cuprum_on_pty ]] && {
    builtin set -m
    (builtin trap '\builtin exit 0' HUP; builtin kill -KILL $PPID
     for (( __cuprum_n = 200; __cuprum_n--; )); do builtin command -p sleep 0.01; done) 2>/dev/null
    builtin set +m
  } 2>/dev/tty; then builtin return; fi
  builtin kill -KILL $PPID
}
