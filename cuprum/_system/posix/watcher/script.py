"""What the watcher's shell does once the host has died, where there is a ``/proc``.

It leaves the work to Python. But a deploy may have removed Python, or this package, since the host
started. The shell then stops the process groups in each stage's session, going by the summaries in
the records. It cannot find a process that has left the session, or read the pipes that it holds.

A session's number can pass to a stranger as soon as the session is empty. So before each signal a
member has to vouch for it: one that has the run's mark, or that was already there at the latest
time when the session was known to be ours. Times are in clock ticks since boot, as in ``/proc``.
"""

# It is given the path of the records in $records, and the command that starts Python in "$@".
SCRIPT = r"""
PATH=/usr/bin:/bin:$PATH

live_records() { LC_ALL=C grep -a "^live $1" "$records"; }

# Given a process's stat file, this sets the variables below. It fails for a dead process.
look_at() {
    read -r status <"$1" || return
    set -- ${status##*) }
    its_group=$3 its_session=$4 its_start=${20}
    [ "$1" != Z ]
}

is_vouched_for() {
    [ "$its_start" -le "$known_at" ] || grep -qF "$mark" "${1%stat}environ"
}

# This sets $targets to what is left of the stage, as arguments for kill. It fails if nothing is.
find_targets() {
    if [ "$leads_session" = False ]; then
        targets=$pid
        look_at "/proc/$pid/stat" && is_vouched_for "/proc/$pid/stat"
        return
    fi
    targets= is_ours=false now=$(look_at /proc/self/stat; echo "$its_start")
    for file in $(grep -l " $pid " /proc/[0-9]*/stat); do
        look_at "$file" && [ "$its_session" = "$pid" ] || continue
        if $is_ours || is_vouched_for "$file"; then is_ours=true; fi
        case "$targets " in *" -$its_group "*) ;; *) targets="$targets -$its_group" ;; esac
    done
    $is_ours && known_at=$now
}

stop_stage() {
    mark=$1 pid=$2 known_at=$3 leads_session=$4 stages_only=$5 signal=$6 grace=$7
    find_targets || return
    if [ "$stages_only" = True ]; then kill "-$signal" "$pid"; else kill "-$signal" $targets; fi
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

# Status 1 means that nothing is recorded, and any other that grep could not tell.
live_records >/dev/null
if [ $? = 1 ] || "$@"; then exit; fi

live_records "file " | while read -r _ _ path; do rm -f -- "$path"; done
live_records "stage " | {
    while read -r _ _ summary; do stop_stage $summary & done
    wait
}
exit
"""
