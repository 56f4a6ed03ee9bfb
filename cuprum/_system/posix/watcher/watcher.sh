# shellcheck shell=sh
#
# What the watcher's shell does once the program that uses cuprum has died, on a system with /proc.
# process.py sets $records to the path of the records of the live runs (see ../records.py), and "$@"
# to the command that cleans up in Python.
#
# The shell leaves the work to Python if it can. But a deploy may have removed Python, or cuprum,
# since the program started. The shell then stops the process groups in each stage's session by
# itself, going by the one-line summaries in the records. Unlike Python, it cannot find a process
# that has left the session, or read the pipes that such a process holds.
#
# A session's number can pass to an unrelated process as soon as the session is empty. So before
# each signal, some member of the session has to prove that the session is still ours (see
# is_vouched_for). Times are in clock ticks since boot, as in /proc.
#
# shellcheck disable=SC1007 # `name= ` sets a variable to nothing on purpose.
# shellcheck disable=SC2013 # The paths in /proc have no spaces.
# shellcheck disable=SC2015 # In `A && B || continue`, we mean to continue if either fails.
# shellcheck disable=SC2086 # Lists and records are split into words on purpose.
# shellcheck disable=SC2154 # process.py sets $records.

# The program's own PATH may lack the standard tools.
PATH=/usr/bin:/bin:$PATH

# Prints the summaries whose start matches the pattern $1.
live_records() { LC_ALL=C grep -a "^live $1" "$records"; }

# Reads the stat file $1 of a process, and sets $its_group, $its_session and $its_start. It fails if
# the process is gone, or is a zombie.
look_at() {
    read -r status <"$1" || return
    # The fields that we need follow the process's name, which is in brackets and may hold anything.
    set -- ${status##*) }
    its_group=$3 its_session=$4 its_start=${20}
    [ "$1" != Z ]
}

# True if the process that look_at has just read is certainly ours. Either it was already there at
# $known_at, the latest time when the session was known to be ours, or it has the run's mark in its
# environment.
is_vouched_for() {
    [ "$its_start" -le "$known_at" ] || grep -qF "$mark" "${1%stat}environ"
}

# Sets $targets to what is left of the stage, as arguments for kill. It fails if nothing is left.
find_targets() {
    if [ "$leads_session" = False ]; then
        targets=$pid
        look_at "/proc/$pid/stat" && is_vouched_for "/proc/$pid/stat"
        return
    fi
    targets= is_ours=false now=$(look_at /proc/self/stat; echo "$its_start")
    # grep narrows the search quickly, and look_at then checks that the number is the session's.
    for file in $(grep -l " $pid " /proc/[0-9]*/stat); do
        look_at "$file" && [ "$its_session" = "$pid" ] || continue
        if $is_ours || is_vouched_for "$file"; then is_ours=true; fi
        case "$targets " in *" -$its_group "*) ;; *) targets="$targets -$its_group" ;; esac
    done
    $is_ours && known_at=$now
}

# Sends the stop signal, waits out the grace period, and kills what is left. Its arguments come from
# `stage_summary` in ../records.py.
stop_stage() {
    mark=$1 pid=$2 known_at=$3 leads_session=$4 stages_only=$5 signal=$6 grace=$7
    # The record of a stage stays behind after its run has ended.
    live_records "run $mark\$" >/dev/null && find_targets || return
    if [ "$stages_only" = True ]; then kill "-$signal" "$pid"; else kill "-$signal" $targets; fi
    # A stopped process cannot act on the signal until it is continued.
    kill -CONT $targets
    seconds=${grace%.*}
    sleep "0.${grace#*.}"
    # A grace that has no end is negative, and so never counts down to zero.
    while find_targets; do
        if [ "$seconds" = 0 ]; then kill -KILL $targets; return; fi
        sleep 1
        seconds=$((seconds - 1))
    done
}

# We are done if no run or file is recorded, or if Python cleans up. Status 1 from grep means that
# none is. A higher status means that it could not tell, so then we go on.
live_records "[rf]" >/dev/null
if [ $? = 1 ] || "$@"; then exit; fi

# Python has failed. Remove the temporary files, and stop all the stages at the same time.
live_records "file " | while read -r _ _ path; do rm -f -- "$path"; done
live_records "stage " | {
    while read -r _ _ summary; do stop_stage $summary & done
    wait
}
exit
