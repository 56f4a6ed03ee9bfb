"""The programs of ``test_search``."""

import os
import signal
import subprocess
import time

from cuprum import cmd, scope

from .tools import (
    DAEMON,
    GENEROUS,
    adopt_orphans,
    alive,
    choose_the_next_pid,
    entry_point,
    eventually,
    has_children,
    timed_out,
)


def _say_whether_a_daemon_is_dead_or_admitted(call):
    error = timed_out(call, DAEMON + "; sleep 30")
    if survived := alive(error.stdout):
        os.kill(int(error.stdout), signal.SIGKILL)
    print(not survived or ("could not search" in str(error) and error.result.search_failed))


def time_out_with_the_clock_moved_ahead(way):
    import time_machine

    call = entry_point(way)
    time_machine.travel(time.time() + 86400).start()
    _say_whether_a_daemon_is_dead_or_admitted(call)


def time_out_where_proc_shows_only_processes(way):
    assert not os.path.exists("/proc/stat")
    _say_whether_a_daemon_is_dead_or_admitted(entry_point(way))


def time_out_as_the_adopter_of_orphans(way):
    call = entry_point(way)
    if os.getpid() != 1:
        adopt_orphans()
    hosts_own = subprocess.Popen(["sh", "-c", "exit 7"])
    eventually(lambda: not alive(hosts_own.pid))
    timed_out(call, f"sleep 30 & sleep 30 & {DAEMON}; wait")
    print(hosts_own.wait(), has_children())


def give_a_stages_pid_to_a_stranger(way, script):
    from cuprum.events import Exited

    def start_a_stranger(pid):
        choose_the_next_pid(pid)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        stranger = subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes)
        # Keeping the stage as a zombie, so that nobody can have its pid, is right too.
        assert stranger.pid == pid or os.path.exists(f"/proc/{pid}")
        if script.endswith("&"):
            stranger.wait()
        strangers.append(stranger)

    def observe(event):
        if isinstance(event, Exited) and event.stage == 0:
            start_a_stranger(event.pid)

    def with_a_short_first_stage(last, **options):
        call(cmd("true") | last, **options)

    assert os.getppid() == 1
    call, strangers = entry_point(way), []
    with scope(observe=observe):
        timed_out(with_a_short_first_stage, "echo up; sleep 30")
    print(strangers[-1].communicate(b"unharmed", timeout=GENEROUS)[0].decode())


def give_an_old_strangers_pid_to_a_daemon(way):
    call = entry_point(way)
    stranger = subprocess.Popen(["sleep", "30"])
    time.sleep(0.05)
    timed_out(call, "echo up; sleep 30")
    stranger.kill()
    stranger.wait()
    reuse = f"echo {stranger.pid - 1} >/proc/sys/kernel/ns_last_pid"
    script = f"({reuse}; setsid sleep 30 & echo $!); sleep 30"
    daemon = timed_out(call, script).stdout
    print(int(daemon) == stranger.pid, alive(daemon))
