# shellcheck shell=sh disable=SC2154,SC2086
#
# The remote side of a stage that runs through a Via. The *local side*, which is cuprum in the
# user's program, sends this script on the stdin of a client such as ssh. A POSIX sh evaluates it,
# so nothing has to be installed. It starts the program, and stops the program's *tree*, which is
# the program and all its descendants. It runs as one pipeline:
#
#     control | feed | run_program | relay        (and a second relay, for stderr)
#
# A connection that is kept serves one run after another. All that follows `control` is then made
# anew for each run, as soon as the last has ended, so runs share no pipe, directory or variable.
#
# The local side sends *frames* on stdin. Each is a line:
#
#     start SIZE SETTINGS    A run begins. SIZE bytes follow, which hold its command.
#     input SIZE COUNT       COUNT blocks of SIZE bytes follow, for the program's stdin.
#     end                    The program's input has ended.
#     ping WORD              Answer with `pong WORD`.
#     signal NAME            Signal the program. `signal-group` signals its process group.
#     unread                 Nobody reads stdout any more, so give the program a broken pipe.
#     sweep WAIT RELAYS...   The program has ended by itself. Deal with what it left running.
#     stop NAME              Send the tree this signal, and kill it after the grace period.
#     kill                   Kill the tree now.
#     adopt MARK             Count the processes with this mark as part of our tree.
#     finish                 The run has ended by itself, and nothing more is to be stopped.
#
# We answer with *reports*. Each is a line that starts with a random token, so that the local side
# can pick it out of the program's output:
#
#     begin                  This script has started. It is sent on both streams.
#     pid NAME NUMBER        This is the pid of one of the processes that wait for the next run.
#     pong WORD              This answers a ping.
#     taken, unfed           A frame of input was passed on to the program, or could not be.
#     refused WHY            The program cannot be started.
#     saved BASE64           This is a piece of a shell session's state.
#     exited STATUS          The program has exited.
#     alone                  It left no process behind, so no `sweep` is needed.
#     flushed, closed        All the program's own output on this stream is sent, or it has ended.
#     broken STREAM          That stream's relay was killed.
#     job-stopped            A background job still held the output, and is being stopped.
#     tree STATE             The tree is `gone`, some of it is `left`, or its end is `unconfirmed`.
#     aborted                We are stopping the tree without having been asked.
#
# The local side takes every decision (see _core/remote.py), except where it may be unable to reach
# us. So we stop the tree by ourselves if the frames end, and if the timeout runs out.
#
# A *mark* is a word in the variable CUPRUM_RUNS, which the program's descendants inherit and by
# which we find them. The *runner* is the subshell that waits for the program. The *holder* is a
# `sleep` that keeps the program's stdin open. `is_blind` is set if we could not search properly.
#
# Variables that are set on the way to the program start with cuprum_, so that they replace none of
# its environment. With that prefix, these are set ahead of the script: token, is_kept, saves and
# earlier. A run's SETTINGS are assignments, which `run_settings` in protocol.py lists. Lengths of
# time are in hundredths of a second, but for the timeout. Lists are split at spaces on purpose.
# Whole-line comments and indentation are removed before the script is sent.
#
# A group is signalled as `kill -TERM -123`, the one spelling that all shells take. dash refuses
# `-s TERM -123`. BusyBox sends the signal for `-s TERM -- -123`, but then says that it has failed.

# Our own processes have to outlast the tree, so whatever ends the connection must not end them.
trap '' HUP INT QUIT TERM PIPE
# Reports go to descriptor 3, which is the client's stderr. The shell's own messages, such as
# "Killed", are discarded so that they are not taken for the program's.
exec 3>&2 2>/dev/null
cuprum_setsid=$(command -v setsid)
# We use /proc only if it shows our own pid. If it belongs to another pid namespace, its numbers
# would have us signal unrelated processes.
cuprum_has_proc=
read -r cuprum_pid _ </proc/self/stat && [ "$cuprum_pid" = $$ ] && cuprum_has_proc=1

report() {
    printf '\377%s %s\n' "$cuprum_token" "$*" >&3
}

refuse() {
    report refused "$@"
    exit 127
}

require_tools() {
    for cuprum_tool; do command -v "$cuprum_tool" >/dev/null || refuse tool "$cuprum_tool"; done
}

# ---- Finding the tree ----

# Sets `found` to the pids whose files in /proc are listed by grep, given these arguments.
grep_processes() {
    found=
    files=$(grep "$@")
    # Status 2 only means that some process has ended, or belongs to another user.
    [ $? -le 2 ] || is_blind=1
    for file in $files; do
        file=${file#/proc/}
        found="$found ${file%/*}"
    done
}

# Keeps those `members` whose stat line matches (-l) or does not match (-L). The pattern starts at
# the state. It is tied to the last bracket, since a process can put anything in its name.
filter_members() {
    files=
    for pid in $members; do files="$files /proc/$pid/stat"; done
    [ -z "$files" ] || { grep_processes "$1" -E "\\) $2 [^)]*\$" $files; members=$found; }
}

# Sets `identity` to a pid with its start time, which no later holder of that pid will share. With
# /proc, it also sets the process's `parent`, and the size of its `memory`.
identify() {
    identity=
    [ -n "$cuprum_has_proc" ] || { identity=$(ps -o lstart= -p "$1"); return; }
    read -r stat <"/proc/$1/stat" || return
    set -- "$1" ${stat##*) }
    identity=$1:${21} parent=$3 memory=${22}
}

# Applies a run's settings, $1, and sets up the variables that `search` uses. `marks` and
# `script_marks` are arguments for grep. The second finds what the scripts of a shell session have
# started, if this stage is that session's clean-up.
begin_run() {
    export LC_ALL=C
    eval "$1"
    marks=-eCUPRUM_RUNS.+$mark script_marks=-eCUPRUM_RUNS.+$script_mark
    identify "$program"
    program_identity=$identity known=$identity session=$program scope=all clock=0 is_blind=''
}

# Sets `members` to the live processes of the tree. A process is ours if it has one of our marks, if
# an earlier search found it, or if its parent or the leader of its group or session is ours.
search() {
    # The program's session, whose id is the program's pid, can outlive the program. But once an
    # unrelated process has been given that pid, a session with that id is no longer ours. We then
    # use a number that is too large to be any pid.
    if identify "$program" && [ "$identity" != "$program_identity" ]; then session=2147483647; fi
    if [ -z "$cuprum_has_proc" ]; then
        is_blind=1 members=
        if kill -0 "-$session"; then members=-$session; elif kill -0 "$session"; then members=$session; fi
        return
    fi
    grep_processes -lE $marks $script_marks /proc/[0-9]*/environ
    members=$found
    for each in $known; do
        identify "${each%:*}"
        case "$members " in *" ${each%:*} "*) continue ;; esac
        [ "$identity" != "$each" ] || members="$members ${each%:*}"
    done
    has_grown=1
    while [ -n "$has_grown" ]; do
        has_grown='' ours=$session
        for pid in $members; do ours="$ours|$pid"; done
        grep_processes -lE "\\) .( [0-9]+){0,2} ($ours) [^)]*\$" /proc/[0-9]*/stat
        for pid in $found; do
            case "$members " in *" $pid "*) continue ;; esac
            identify "$pid"
            has_grown=1 members="$members $pid" known="$known $identity"
        done
    done
    # A zombie is dead, unless it has other threads.
    filter_members -L 'Z( [^ ]+){16} [01]'
    [ "$scope" != group ] || filter_members -l ".( [0-9]+){1,2} $session"
}

# Succeeds if the tree has no live process. A process can fork and exit between our listing /proc
# and our reading its entry, so it takes two empty searches in a row to show that.
is_gone() {
    search
    [ -z "$members" ] && search
    [ -z "$members" ]
}

# Succeeds if there is an orphan that may be ours, but whose marks we may not read. ssh-agent hides
# its environment in this way. It counts if we could signal it, and it is younger than the program.
# A process with no memory has no environment to hide: it is dead, or in the middle of its exit.
# To learn which process adopts our orphans, we make an orphan and have it name its parent.
has_unidentified_orphan() {
    adopter=
    for pid in /proc/[0-9]*; do
        pid=${pid#/proc/}
        if ! kill -0 "$pid" || true <"/proc/$pid/environ" || ! identify "$pid"; then continue; fi
        if [ "$memory" = 0 ] || [ "${identity#*:}" -lt "${program_identity#*:}" ]; then continue; fi
        [ "$parent" != "${adopter:=$(sleep 0.05 && identify self && echo "$parent" &)}" ] || return 0
    done
    return 1
}

# ---- Stopping the tree ----

# Signals each of `members` once. The program's group is signalled as a whole, which also reaches
# a child that was forked after the search. One that has just left the group needs another search.
signal_members() {
    if [ -n "$cuprum_has_proc" ] && kill "-$1" "-$session"; then
        search
        filter_members -L ". [0-9]+ $program"
    fi
    for pid in $members; do kill "-$1" "$pid"; done
}

# Sets `clock` to the time in hundredths of a second. Without /proc we have no clock, and add $1,
# the length of the caller's last pause. The "1" and "- 100" keep "08" from being read as octal.
read_clock() {
    if read -r uptime _ </proc/uptime; then
        clock=$((${uptime%.*} * 100 + 1${uptime#*.} - 100))
    else
        clock=$((clock + $1))
    fi
}

# Waits for the tree to go, and fails if that takes longer than $1. A search reads every process on
# the machine, so the pauses between searches grow. If $2 is KILL they do not, and whatever each
# search finds is killed.
wait_until_gone() {
    read_clock 0
    give_up_at=$((clock + $1)) pause=1
    until is_gone; do
        read_clock "$pause"
        [ "$clock" -lt "$give_up_at" ] || return
        if [ -n "$2" ]; then signal_members "$2"; elif [ "$pause" -lt 16 ]; then pause=$((pause * 2)); fi
        [ $((clock + pause)) -le "$give_up_at" ] || pause=$((give_up_at - clock))
        sleep "0.$((pause / 10))$((pause % 10))"
    done
}

# Sends the signal $1 to the tree, and resumes any suspended process so that it can act on it.
#
# A session's script that is still running is terminated by its own remote side, so the session's
# clean-up leaves it alone until the kill. The jobs of scripts that have ended are not left out,
# since the `adopt` frame has added them to `marks`.
terminate_tree() {
    set -- "$1" "$script_marks"
    script_marks=
    search
    { [ -n "$stages_only" ] && signal_if_same "$1" "$program" "$program_identity"; } || signal_members "$1"
    for pid in "-$session" $members; do kill -CONT "$pid"; done
    script_marks=$2
}

# Sends the signal $1 to the pid $2, if that still has the identity $3. It fails if it sends none.
signal_if_same() {
    identify "$2"
    [ "$identity" = "$3" ] && kill "-$1" "$2"
}

# Kills what is left after the grace. This fails if something is still alive a second later, such as
# a process of another user.
finish_stopping() {
    wait_until_gone "$grace" || wait_until_gone 100 KILL
}

stop_tree() {
    terminate_tree "$stop_signal"
    finish_stopping
}

# Stops the tree when the local side has not asked for that. The report comes first, so that the
# program's exit status is not taken for its own doing. The report is sent in the background, since
# it blocks if the network is silent.
abort() {
    report aborted &
    stop_tree
}

# Reports whether the tree is gone. $1 is the status of the attempt to stop it, and is returned.
report_tree() {
    if [ "$1$is_blind" != 0 ] || has_unidentified_orphan; then report tree unconfirmed; else report tree gone; fi
    return "$1"
}

# Succeeds if a background job holds the pipe that one of these relays reads. If a relay has ended,
# whatever held its pipe has finished since the local side stopped reading, and we assume that it
# was a job. We assume the same where we cannot look.
job_holds_output() {
    scope=group
    search
    [ -z "$is_blind" ] || [ -z "$members" ] || return 0
    for reader; do
        kill -0 "$reader" || return 0
        for pid in $members; do
            [ -r "/proc/$pid/fd" ] || return 0
            # POSIX has had -ef since 2024, and every shell that we support for far longer.
            # shellcheck disable=SC3013
            for file in "/proc/$pid/fd/"*; do [ "$file" -ef "/proc/$reader/fd/0" ] && return; done
        done
    done
    return 1
}

# Stops what the `leftovers` option does not allow to stay, after the program has ended by itself.
# It is given how long to wait first, and then the relays of the outputs that were cut short.
sweep() {
    patience=$1 to_stop=$leftovers
    shift
    if [ "$to_stop" = holders ]; then
        to_stop=keep
        [ $# -gt 0 ] && job_holds_output "$@" && to_stop=group && report job-stopped
    fi
    scope=$to_stop outcome=left
    [ "$scope" = keep ] || wait_until_gone "$patience" || stop_tree || outcome=unconfirmed
    scope=all
    if is_gone && [ -z "$is_blind" ]; then report tree gone; else report tree $outcome; fi
}

# Under `retry`, the program must not start while anything of a failed attempt is running. If that
# attempt's connection was lost, its own script may be stopping it just now. It then gets the grace
# in which to do so, since a second signal could interrupt the clean-up that the first one began.
stop_earlier_attempts() {
    begin_run "$cuprum_earlier"
    [ -n "$cuprum_has_proc" ] && { wait_until_gone "$patience" || stop_tree; }
}

# ---- Frames ----

# The timer, which runs in the background and stops the tree after $1 seconds. USR1 cancels it, but
# is ignored once the stop has begun.
stop_after() {
    trap 'kill -KILL $!; wait; exit' USR1
    sleep "$1" 3>&- &
    wait $! || exit
    trap '' USR1
    abort
}

# If the timer has fired, this waits until it has stopped the tree, so nothing is terminated twice.
cancel_timer() {
    [ -z "$timer" ] || { kill -USR1 "$timer" && wait "$timer"; }
    timer=
}

# Reads the frames between runs, and starts each run. A line that holds only the token asks for the
# processes of another run to be made.
#
# `control_run` is a process of its own, so that if either of the two is killed, the other still
# stops the tree. After any failure we read no more, since input could be taken for frames.
control() {
    echo "$cuprum_token"
    while read -r frame size settings; do
        [ "$frame" != ping ] || { report pong "$size" && continue; }
        [ "$frame" = start ] || return
        begin_run "$settings"
        echo "start $size $settings"
        dd bs="$size" count=1 iflag=fullblock || return
        (control_run) && [ -n "$cuprum_is_kept" ] && continue
        [ $? -le 128 ] || abort
        return
    done
}

# Reads the frames of one run, and succeeds if the last was `finish`. It never waits for the program
# to take input, so a stop always gets through: the local side sends one frame of input at a time,
# and `feed` has room for all of it.
#
# If the frames end, we stop the tree, unless `is_settled` says that it has been dealt with.
control_run() {
    timer='' stopper='' is_settled=''
    identify "$relay"
    relay_identity=$identity
    if [ -n "$timeout" ]; then
        stop_after "$timeout" >/dev/null &
        timer=$!
    fi
    while read -r frame first rest; do
        case $frame in
        input)
            echo "input $((first * rest))"
            dd bs="$first" count="$rest" iflag=fullblock || break
            ;;
        end) printf 'end\n%s\n' "${cuprum_is_kept:+$cuprum_token}" ;;
        ping) report pong "$first" >/dev/null & ;;
        adopt) marks="$marks -eCUPRUM_RUNS.+$first" ;;
        unread) signal_if_same KILL "$relay" "$relay_identity" ;;
        signal) signal_if_same "$first" "$program" "$program_identity" ;;
        signal-group) search; kill "-$first" "-$session" ;;
        sweep)
            cancel_timer
            sweep "$first" $rest
            is_settled=1
            ;;
        stop)
            cancel_timer
            terminate_tree "$first"
            { finish_stopping; report_tree $?; } >/dev/null &
            stopper=$! is_settled=1
            ;;
        kill) wait_until_gone 100 KILL; report_tree $? ;;
        finish) is_settled=1 && break ;;
        *) break ;;
        esac
    done
    cancel_timer
    [ -n "$is_settled" ] || abort >/dev/null || return 1
    [ -z "$stopper" ] || wait "$stopper" || return 1
    # Tell `feed` that it may let the program's input end. If the last frame was cut short, `feed`
    # takes this line for input, so it must not be sent until the tree has been stopped.
    printf '\nleave %s\n' "$cuprum_token"
    [ "$frame" = finish ]
}

# Passes the command and the input on to the program. The program's stdin must end only at the `end`
# frame, or it would take half of its input for the whole. So the holder keeps that pipe open too,
# in case we are killed.
#
# `pass_input` is a process of its own, so that if either of the two is killed, the other still
# reads what `control` sends, and ends the holder.
feed() {
    frame='' has_failed='' holder=''
    until [ "$frame" = start ]; do read -r frame size settings || return; done
    begin_run "$settings"
    if [ -n "$has_input" ]; then
        $cuprum_setsid sleep 2147483647 3>&- &
        holder=$!
    fi
    echo "$command_size $settings"
    (dd bs="$size" count=1 iflag=fullblock || fail_to_feed; pass_input) || { fail_to_feed; pass_input; }
    wait
}

# From here on `pass_input` obeys only `leave`, since what it reads may be the rest of some input.
fail_to_feed() {
    has_failed=failed-
    report unfed
}

pass_input() {
    while read -r frame rest; do
        case $has_failed$frame in
        input) if dd bs="$rest" count=1 iflag=fullblock; then report taken; else fail_to_feed; fi ;;
        end) break ;;
        *leave) [ "$rest" != "$cuprum_token" ] || break ;;
        esac
    done
    [ -n "$holder" ] || return 0
    # If the frames have just ended, `control` may have been unable to kill the tree. A process that
    # we may not signal, as under sudo, must still never see its input end.
    until [ "$has_failed$frame" = end ] || [ "$rest" = "$cuprum_token" ] || is_gone; do sleep 1; done
    kill -KILL "$holder" || :
}

# ---- The program ----

# Opens a new temporary file for writing as descriptor $1 and for reading as descriptor $2, and
# deletes its name before it holds anything. A shell session's state goes both ways in such files.
open_nameless() {
    set -- "$1" "$2" "$(mktemp)"
    [ -f "$3" ] && eval "exec $1>\"\$3\" $2<\"\$3\"" && rm "$3"
}

# The next four functions are for the command, which `command` in protocol.py builds and
# `become_program` evaluates.
#
# Makes a session's data, the next $1 bytes of stdin, readable on descriptor 7.
give() {
    dd bs="$1" count=1 iflag=fullblock >&6 || refuse temporary
    exec 6>&- 9<&-
}

clear_environment() {
    require_tools env sed
    for cuprum_name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p'); do
        # Some names are read-only in bash, and a plain `unset` of one would end the shell.
        command unset "$cuprum_name"
    done
}

require_interpreter() {
    IFS=' 	' read -r cuprum_word cuprum_next _ <"$1" || return 0
    case $cuprum_word in
    '#!') [ -e "$cuprum_next" ] || refuse interpreter ;;
    '#!'*) [ -e "${cuprum_word#??}" ] || refuse interpreter ;;
    esac
}

# Refuses to go on unless $1 is a program that can be run. We search PATH ourselves, since the
# shell's own look-up would also find its built-in commands. $2 holds the directories that are left
# to try, each followed by a colon, and $3 the reason to give if none has the program.
require_program() {
    case $1 in
    */*) set -- "$1" : missing ;;
    *) set -- "$1" "${PATH-/bin:/usr/bin}:" not-found ;;
    esac
    while [ -n "$2" ]; do
        cuprum_file=${2%%:*}
        cuprum_file=${cuprum_file:+$cuprum_file/}$1
        [ -f "$cuprum_file" ] && [ -x "$cuprum_file" ] && require_interpreter "$cuprum_file" && return
        [ ! -e "$cuprum_file" ] || set -- "$1" "$2" not-executable
        set -- "$1" "${2#*:}" "$3"
    done
    refuse "$3"
}

# Waits for a run, and execs its program. The command comes by way of `control`, so the program
# cannot start before `control` knows how to stop it. Our stdout is a pipe to the runner, which needs
# the run's settings too, and the program's stdout is descriptor 5.
become_program() {
    # A stop may come as soon as our pid is known, and must not be ignored.
    trap - HUP INT QUIT TERM PIPE
    # A subshell's $$ is its parent's, so it has to ask for its own pid.
    if [ -n "$cuprum_has_proc" ]; then
        read -r cuprum_pid _ </proc/self/stat
    else
        cuprum_pid=$(exec sh -c 'echo $PPID')
    fi
    [ -n "$cuprum_setsid" ] || kill -0 "-$cuprum_pid" || refuse tool setsid
    report pid program "$cuprum_pid"
    read -r cuprum_size cuprum_settings || exit
    echo "$cuprum_settings"
    exec >&5 5>&-
    eval "$(dd bs="$cuprum_size" count=1 iflag=fullblock)"
    refuse tool dd
}

# The program needs a process group of its own, so that we can signal all of it. With setsid it runs
# in the foreground, since a shell makes its background jobs ignore SIGINT. macOS has no setsid, but
# its shell has job control, under which a background job gets a group and ignores nothing.
run_in_own_group() {
    [ -z "$cuprum_setsid" ] || become_program
    set -m
    become_program <&0 &
    set +m
    wait $!
}

# The runner: it runs the program, and reports its status.
run_program() {
    [ -z "$cuprum_saves" ] || { open_nameless 6 7 && open_nameless 8 9; } || refuse temporary
    exec 5>&1
    settings=$(run_in_own_group)
    status=$?
    # The state goes in short lines, since only a short write is sure to arrive in one piece.
    [ -z "$cuprum_saves" ] || for line in $(base64 <&9 | tr -d '\n' | fold -w 3000); do report saved "$line"; done
    report exited $status
    [ -n "$settings" ] || return
    # Usually nothing is left, and saying so unasked saves a round trip.
    begin_run "$settings"
    if [ "$leftovers" = all ]; then is_gone; else search; fi
    [ -n "$members$is_blind" ] || report alone
    # Whatever the program wrote is in the two pipes by now, ahead of these reports.
    report flushed 3>&1
    report flushed 3>&4
}

# Copies one stream to the client. If the connection is lost we read on and discard, so that a
# program which prints while it cleans up does not die of SIGPIPE. If `cat` is killed, as by the
# `unread` frame, we do not read on, because the program is then meant to get SIGPIPE.
relay() {
    exec 5<&0
    cat <&5 3>&- 4>&- &
    report pid "$1" $!
    wait $!
    case $? in
    0) report closed 3>&1 ;;
    1) exec cat >/dev/null 3>&- 4>&- ;;
    *) report broken "$1" ;;
    esac
}

require_tools cat sleep ${cuprum_has_proc:+grep} ${cuprum_saves:+base64 fold mktemp rm tr}
sleep 0.0 || refuse tool a sleep that takes fractions
# Any output before these two reports is from the client or a login script, and not the program's.
report begin
report begin 3>&1
[ -z "$cuprum_earlier" ] || (stop_earlier_attempts) || refuse earlier-attempt
exec 6>&1
control 6>&- | while read -r cuprum_word; do
    [ "$cuprum_word" = "$cuprum_token" ] || continue
    feed 6>&- | { { run_program 6>&- | relay stdout >&6 6>&-; } 4>&1 | relay stderr >&3 6>&-; }
done
