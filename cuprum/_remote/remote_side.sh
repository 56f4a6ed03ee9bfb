# shellcheck shell=sh disable=SC2154,SC2086
#
# The remote side of a stage that runs through a Via. The *local side*, which is cuprum in the
# user's program, sends this script on the stdin of a client such as ssh. A POSIX sh evaluates it,
# so nothing has to be installed. It starts the program, and stops the program's *tree*, which is
# the program and all its descendants. It runs as one pipeline:
#
#     control | feed | run_program | relay        (and a second relay, for stderr)
#
# The local side sends *frames* on stdin. Each is a line that `control` reads:
#
#     start SECONDS PIDS...  Here are the timeout (or "never") and the pids that we reported.
#     input SIZE COUNT       COUNT blocks of SIZE bytes follow, for the program's stdin.
#     end                    The program's input has ended.
#     signal NAME            Signal the program. `signal-group` signals its process group.
#     unread                 Nobody reads stdout any more, so give the program a broken pipe.
#     flush                  The exit status has arrived. Report `flushed` on both streams.
#     sweep WAIT RELAYS...   The program has ended by itself. Deal with what it left running.
#     stop NAME              Send the tree this signal, and kill it after the grace period.
#     kill                   Kill the tree now.
#     adopt MARK             Count the processes with this mark as part of our tree.
#
# We answer with *reports*. Each is a line that starts with a random token, so that the local side
# can pick it out of the program's output:
#
#     begin                  This script has started. It is sent on both streams.
#     pid NAME NUMBER        This is the pid of one of our processes.
#     taken, unfed           A frame of input was passed on to the program, or could not be.
#     refused WHY            The program cannot be started.
#     saved BASE64           This is a piece of a shell session's state.
#     exited STATUS          The program has exited.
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
# its environment. With that prefix, these are set ahead of the script: token, mark, script_mark,
# stop_signal, grace, leftovers, stages_only, saves, earlier_marks and earlier_wait. Lengths of time
# are in hundredths of a second, but for the timeout. Lists are split at spaces on purpose.
# Whole-line comments and indentation are removed before the script is sent.
#
# A group is signalled as `kill -TERM -123`, the one spelling that all shells take. dash refuses
# `-s TERM -123`. BusyBox sends the signal for `-s TERM -- -123`, but then says that it has failed.

# Our own processes have to outlast the tree, so whatever ends the connection must not end them.
trap '' HUP INT QUIT TERM PIPE
# Reports go to descriptor 3, which is the client's stderr. The shell's own messages, such as
# "Killed", are discarded so that they are not taken for the program's.
exec 3>&2 2>/dev/null
cuprum_forever=2147483647
cuprum_setsid=$(command -v setsid)
# We use /proc only if it shows our own pid. If it belongs to another pid namespace, its numbers
# would have us signal unrelated processes.
cuprum_has_proc=
read -r cuprum_pid _ </proc/self/stat && [ "$cuprum_pid" = $$ ] && cuprum_has_proc=1

report() {
    printf '\377%s %s\n' "$cuprum_token" "$*" >&3
}

# A subshell's $$ is its parent's, so it has to ask for its own pid.
report_own_pid() {
    if [ -n "$cuprum_has_proc" ]; then
        read -r cuprum_pid _ </proc/self/stat
    else
        cuprum_pid=$(exec sh -c 'echo $PPID')
    fi
    report pid "$1" "$cuprum_pid"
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

# Sets `found` to those `members` whose stat line matches (-l) or does not match (-L). The pattern
# starts at the state. It is tied to the last bracket, since a process can put anything in its name.
filter_members() {
    files=
    for pid in $members; do files="$files /proc/$pid/stat"; done
    found=
    [ -z "$files" ] || grep_processes "$1" -E "\\) $2 [^)]*\$" $files
}

# Sets `identity` to a pid with its start time, which no later holder of that pid will share.
identify() {
    identity=
    read -r stat <"/proc/$1/stat" || return
    set -- "$1" ${stat##*) }
    identity=$1:${21}
}

# Sets up the variables that `search` uses. `marks` and `script_marks` are arguments for grep. The
# second finds what the scripts of a shell session have started, if this stage is that session's
# clean-up.
begin_searching() {
    export LC_ALL=C
    marks=-eCUPRUM_RUNS.+$cuprum_mark script_marks=-eCUPRUM_RUNS.+$cuprum_script_mark
    program='' runner='' known='' scope=all clock=0 is_blind='' has_exited=''
}

# Sets `members` to the live processes of the tree. A process is ours if it has one of our marks, if
# an earlier search found it, or if its parent or the leader of its session is ours.
search() {
    if [ -z "$cuprum_has_proc" ]; then
        is_blind=1 members=
        kill -0 "-$program" && members=-$program
        [ -n "$members$has_exited" ] || { kill -0 "$program" && members=$program; }
        return
    fi
    grep_processes -lE $marks $script_marks /proc/[0-9]*/environ
    members=$found
    for each in $known; do
        identify "${each%:*}"
        case "$members " in *" ${each%:*} "*) continue ;; esac
        [ "$identity" != "$each" ] || members="$members ${each%:*}"
    done
    # The program's session, whose id is the program's pid, can outlive the program. But once an
    # unrelated process has been given that pid, a session with that id is no longer ours.
    if identify "$program" && [ "$identity" != "$program_identity" ]; then session=none; fi
    has_grown=1
    while [ -n "$has_grown" ]; do
        has_grown='' ours=none
        for pid in $members; do ours="$ours|$pid"; done
        grep_processes -lE "\\) . (($ours)|[0-9]+ [0-9]+ ($ours|$session)) [^)]*\$" /proc/[0-9]*/stat
        for pid in $found; do
            case "$members " in *" $pid "*) continue ;; esac
            identify "$pid"
            has_grown=1 members="$members $pid" known="$known $identity"
        done
    done
    # A zombie is dead, unless it has other threads.
    filter_members -L 'Z( [^ ]+){16} [01]'
    members=$found
    if [ "$scope" = group ]; then
        filter_members -l ". [0-9]+ [0-9]+ $session"
        members=$found
    fi
}

# Succeeds if the tree has no live process. A process can fork and exit between our listing /proc
# and our reading its entry, so it takes two empty searches in a row to show that.
is_gone() {
    search
    [ -z "$members" ] && search
    [ -z "$members" ]
}

# ---- Stopping the tree ----

# Signals each of `members` once. The program's group is signalled as a whole, which also reaches
# a child that was forked after the search. One that has just left the group needs another search.
signal_members() {
    found=$members
    if [ -n "$cuprum_has_proc" ] && [ "$session" != none ] && kill "-$1" "-$program"; then
        search
        filter_members -L ". [0-9]+ $program"
    fi
    for pid in $found; do kill "-$1" "$pid"; done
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
# the machine, so the pauses between searches grow.
wait_until_gone() {
    read_clock 0
    give_up_at=$((clock + $1)) pause=1
    until is_gone; do
        read_clock "$pause"
        [ "$clock" -lt "$give_up_at" ] || return
        [ "$pause" -ge 16 ] || pause=$((pause * 2))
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
    if [ -n "$cuprum_stages_only" ] && [ -z "$has_exited" ]; then
        signal_program "$1"
    else
        signal_members "$1"
    fi
    [ "$session" = none ] || kill -CONT "-$program"
    for pid in $members; do kill -CONT "$pid"; done
    script_marks=$2
}

# Sends the signal $1 to the program alone, unless its pid has passed to another process.
signal_program() {
    identify "$program"
    [ "$identity" != "$program_identity" ] || kill "-$1" "$program"
}

# Kills the tree, again and again until it is gone. This fails if something is still alive after a
# second, such as a process of another user.
kill_tree() {
    read_clock 0
    give_up_at=$((clock + 100))
    until is_gone; do
        [ "$clock" -lt "$give_up_at" ] || return
        signal_members KILL
        sleep 0.01
        read_clock 3
    done
}

finish_stopping() {
    wait_until_gone "$cuprum_grace" || kill_tree
}

# Stops the tree when the local side has not asked for that. The report comes first, so that the
# program's exit status is not taken for its own doing. The report is sent in the background, since
# it blocks if the network is silent.
abort() {
    report aborted &
    terminate_tree "$cuprum_stop_signal"
    finish_stopping
}

# Reports whether the tree is gone. $1 is the status of the attempt to stop it, and is returned.
report_tree() {
    if [ "$1" = 0 ] && [ -z "$is_blind" ]; then report tree gone; else report tree unconfirmed; fi
    return "$1"
}

# Succeeds if a background job holds the pipe that one of these relays reads. If a relay has ended,
# whatever held its pipe has finished since the local side stopped reading, and we assume that it
# was a job. We assume the same where we cannot look.
job_holds_output() {
    scope=group
    search
    [ -z "$is_blind" ] || [ -z "$members" ] || return 0
    for relay; do
        kill -0 "$relay" || return 0
        for pid in $members; do
            [ -r "/proc/$pid/fd" ] || return 0
            # POSIX has had -ef since 2024, and every shell that we support for far longer.
            # shellcheck disable=SC3013
            for file in "/proc/$pid/fd/"*; do [ "$file" -ef "/proc/$relay/fd/0" ] && return; done
        done
    done
    return 1
}

# Stops what the `leftovers` option does not allow to stay, after the program has ended by itself.
# It is given how long to wait first, and then the relays of the outputs that were cut short.
sweep() {
    patience=$1 to_stop=$cuprum_leftovers
    shift
    if [ "$to_stop" = holders ]; then
        to_stop=keep
        [ $# -gt 0 ] && job_holds_output "$@" && to_stop=group && report job-stopped
    fi
    scope=$to_stop
    if [ "$scope" != keep ] && ! wait_until_gone "$patience"; then
        terminate_tree "$cuprum_stop_signal"
        finish_stopping || { scope=all && report tree unconfirmed && return; }
    fi
    scope=all
    if is_gone && [ -z "$is_blind" ]; then report tree gone; else report tree left; fi
}

# Under `retry`, the program must not start while anything of a failed attempt is running. If that
# attempt's connection was lost, its own script may be stopping it just now. It then gets the grace
# in which to do so, since a second signal could interrupt the clean-up that the first one began.
stop_earlier_attempts() {
    begin_searching
    marks="-eCUPRUM_RUNS.+($cuprum_earlier_marks)" script_marks='' session=none has_exited=1
    [ -n "$cuprum_has_proc" ] || return
    wait_until_gone "$cuprum_earlier_wait" || { terminate_tree "$cuprum_stop_signal"; finish_stopping; }
}

# ---- Frames ----

remember_pids() {
    program=$1 session=$1 runner=$2 stdout_relay=$3 holder=$4
    identify "$program"
    program_identity=$identity known=$identity
}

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

# Lets the runner, which waits at the end of `run_program`, report `flushed` and exit.
release_runner() {
    [ -z "$runner" ] || kill -USR1 "$runner"
    runner=
}

# Reads the frames. It never waits for the program to take input, so a stop always gets through: the
# local side sends one frame of input at a time, and `feed` has room for all of it.
#
# When the frames end, we stop the tree, unless `is_settled` says that it has been dealt with.
control() {
    begin_searching
    timer='' stopper='' is_settled='' is_feed_dead=''
    while [ -z "$is_feed_dead" ] && read -r frame first rest; do
        case $frame in
        start)
            remember_pids $rest
            echo "start $rest" || is_feed_dead=1
            if [ "$first" != never ]; then
                stop_after "$first" >/dev/null &
                timer=$!
            fi
            ;;
        input)
            # After a failure, the rest of the input would be taken for frames, so we read no more.
            echo "input $((first * rest))" || is_feed_dead=1
            dd bs="$first" count="$rest" iflag=fullblock || break
            ;;
        end) echo end || is_feed_dead=1 ;;
        adopt) marks="$marks -eCUPRUM_RUNS.+$first" ;;
        unread) kill -KILL "$stdout_relay" ;;
        signal) signal_program "$first" ;;
        signal-group) [ "$session" = none ] || kill "-$first" "-$program" ;;
        flush)
            has_exited=1
            release_runner
            [ -z "$stopper" ] || continue
            # Usually nothing is left, and saying so now saves a round trip.
            if [ "$cuprum_leftovers" = all ]; then is_gone; else search; fi
            [ -z "$members$is_blind" ] && is_settled=1 && report tree gone && break
            ;;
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
        kill)
            kill_tree
            report_tree $?
            ;;
        *) break ;;
        esac
    done
    cancel_timer
    has_survivors=
    [ -z "$program" ] || [ -n "$is_settled" ] || abort >/dev/null || has_survivors=1
    [ -z "$stopper" ] || wait "$stopper" || has_survivors=1
    release_runner
    [ -z "$has_survivors" ] || return
    # Tell `feed` that it may let the program's input end. If the last frame was cut short, `feed`
    # takes this line for input, so it must not be sent until the tree has been stopped.
    printf '\nleave %s\n' "$cuprum_token" || [ -z "$is_feed_dead" ] || kill -KILL "$holder"
}

# Passes input on to the program. The program's stdin must end only at the `end` frame, or it would
# take half of its input for the whole. So the holder keeps that pipe open too, in case we are
# killed.
feed() {
    begin_searching
    has_failed=
    $cuprum_setsid sleep $cuprum_forever 3>&- &
    own_holder=$!
    report pid holder $own_holder
    while read -r frame rest; do
        case $has_failed$frame in
        start) remember_pids $rest ;;
        input)
            if dd bs="$rest" count=1 iflag=fullblock; then
                report taken
            else
                has_failed=failed-
                report unfed
            fi
            ;;
        end)
            release_holder
            exec >/dev/null
            ;;
        *leave) [ "$rest" = "$cuprum_token" ] && program= && break ;;
        esac
    done
    # If `control` did not send `leave`, it was killed or could not kill the tree, so we try. A
    # process that we may not signal, as under sudo, must still never see its input end.
    if [ -n "$program" ]; then
        abort
        release_runner
        exec 3>&-
        until [ -z "$own_holder" ] || is_gone; do sleep 1; done
    fi
    release_holder
}

release_holder() {
    [ -z "$own_holder" ] || { kill -KILL "$own_holder" && wait "$own_holder"; }
    own_holder=
}

# ---- The program ----

# Opens a new temporary file for writing as descriptor $1 and for reading as descriptor $2, and
# deletes its name before it holds anything. A shell session's state goes both ways in such files.
open_nameless() {
    set -- "$1" "$2" "$(mktemp)"
    [ -f "$3" ] && eval "exec $1>\"\$3\" $2<\"\$3\"" && rm "$3"
}

# The next five functions are for the command's own line, which `command_line` in protocol.py builds
# and `become_program` evaluates.
refuse() {
    report refused "$1"
    exit 127
}

# Makes a session's data readable on descriptor 7. $1 is that data, as a format for printf.
give() {
    { [ -n "$cuprum_can_save" ] && open_nameless 5 7; } || refuse temporary
    # shellcheck disable=SC2059
    printf "$1" >&5 || refuse temporary
    exec 5>&- 9<&-
}

clear_environment() {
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
# shell's own look-up would also find its built-in commands.
require_program() {
    case $1 in
    */*)
        [ -e "$1" ] || refuse not-found
        [ -f "$1" ] && [ -x "$1" ] && require_interpreter "$1" && return
        refuse not-executable
        ;;
    esac
    set -- "$1" "${PATH-/bin:/usr/bin}:" not-found
    while [ -n "$2" ]; do
        cuprum_directory=${2%%:*}
        if [ -f "${cuprum_directory:-.}/$1" ]; then
            [ -x "${cuprum_directory:-.}/$1" ] && require_interpreter "${cuprum_directory:-.}/$1" && return
            set -- "$1" "$2" not-executable
        fi
        set -- "$1" "${2#*:}" "$3"
    done
    refuse "$3"
}

# Reads the command and execs it. The command is the first line of input, which the local side sends
# only after the `start` frame. So the program cannot start before `control` knows how to stop it.
become_program() {
    # A stop may come as soon as our pid is known, and must not be ignored.
    trap - HUP INT QUIT TERM
    cuprum_runner=$cuprum_pid
    report_own_pid program
    # If the connection ends first, nobody else knows the runner's pid, and it would wait for ever.
    IFS= read -r cuprum_command || { kill -USR1 "$cuprum_runner"; exit; }
    trap - PIPE
    eval "$cuprum_command"
}

# The runner: it runs the program and reports its status. The program is in the foreground, since a
# shell makes its background jobs ignore SIGINT.
run_program() {
    report_own_pid runner
    cuprum_can_save=
    [ -n "$cuprum_saves" ] && open_nameless 8 9 && cuprum_can_save=1
    (become_program)
    status=$?
    # The state goes in short lines, since only a short write is sure to arrive in one piece.
    [ -z "$cuprum_can_save" ] || for line in $(base64 -w 3000 <&9); do report saved "$line"; done
    # Whatever the program wrote is in the two pipes by now, ahead of the `flushed` reports. We send
    # those only after the `flush` frame, which `control` passes on as USR1. That way the local side
    # need not watch stdout for reports while the program runs.
    trap 'kill -KILL $!; wait; report flushed 3>&1; report flushed 3>&4; exit' USR1
    sleep $cuprum_forever >/dev/null 3>&- 4>&- &
    report exited $status
    wait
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

# Any output before these two reports is from the client or a login script, and not the program's.
report begin
report begin 3>&1
[ -z "$cuprum_earlier_marks" ] || (stop_earlier_attempts) || refuse earlier-attempt
exec 6>&1
control 6>&- | feed 6>&- | {
    { run_program 6>&- | relay stdout >&6 6>&-; } 4>&1 | relay stderr >&3 6>&-
}
