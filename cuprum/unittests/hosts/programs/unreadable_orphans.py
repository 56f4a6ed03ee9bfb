"""The programs of ``test_unreadable_orphans``."""

import os
import subprocess
from contextlib import contextmanager

from cuprum import shell

from .tools import DAEMON, adopt_orphans, alive, become, entry_point, eventually, timed_out

USER, OTHER_USER = 54321, 54322

# This script starts an agent, and prints its pid.
AGENT = 'eval "$(ssh-agent -s -a ./$$)" >/dev/null; echo $SSH_AGENT_PID'


@contextmanager
def _as_ordinary_user(way):
    """Gives the entry point. The block runs in a temporary folder that every user can write to."""
    import ctypes
    import tempfile

    call = entry_point(way)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chdir(home)
        os.chmod(".", 0o777)
        # What a run needs is imported first, since the new user may not be allowed to read it.
        timed_out(call, "echo up; sleep 30")
        if os.geteuid() == 0:
            os.chown(".", USER, USER)
            os.setgid(USER)
            os.setuid(USER)
            PR_SET_DUMPABLE = 4
            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        yield call


def time_out_with_an_agent(way, kind="usual"):
    become(kind)
    with _as_ordinary_user(way) as call:
        result = timed_out(call, AGENT + "; sleep 30").result
        print(result.search_failed, alive(result.stdout), result.survivors)


def time_out_with_an_adopted_agent(way):
    adopt_orphans()
    time_out_with_an_agent(way)


def leave_an_agent_under_each_policy(way):
    with _as_ordinary_user(way) as call:
        for options in (
            {"leftovers": "all"},
            {"leftovers": "all", "spare": ["ssh-agent"]},
            {"leftovers": "group"},
        ):
            script = shell(AGENT + "; sleep 30 >/dev/null 2>&1 &")
            print(call(script, check=False, drain=0.05, **options).search_failed)


def run_just_after_an_agent_has_started(way):
    with _as_ordinary_user(way) as call:
        for _ in range(10):
            call(shell(AGENT))
            print(call(["true"], leftovers="all").search_failed)


def _run_beside(call, start_a_stranger):
    def on_line(_):
        start_a_stranger()
        open("started", "w").close()

    script = shell("echo up; for _ in $(seq 3000); do [ -e started ] && break; sleep .01; done")
    print(call(script, on_line=on_line, leftovers="all", check=False).search_failed)


def run_beside_a_stranger(way, script):
    def start_a_stranger():
        options = {"shell": True, "start_new_session": True, "stdout": subprocess.PIPE}
        strangers.append(subprocess.Popen(script, **options))
        strangers[0].stdout.readline()

    strangers = []
    with _as_ordinary_user(way) as call:
        _run_beside(call, start_a_stranger)


def run_beside_another_runs_agent(way):
    from cuprum import detach

    def start_a_stranger():
        others.append(detach(["ssh-agent", "-D", "-a", "./agent"], timeout=30))
        eventually(lambda: os.path.exists("agent"))

    others = []
    with _as_ordinary_user(way) as call:
        _run_beside(call, start_a_stranger)
        others[0].stop_sync()


def run_beside_another_users_agent(way):
    other_users = subprocess.Popen(
        ["sh", "-c", 'read home; cd "$home"; ssh-agent -s -a ./other >/dev/null'],
        stdin=subprocess.PIPE,
        text=True,
        user=OTHER_USER,
    )
    with _as_ordinary_user(way) as call:
        _run_beside(call, lambda: other_users.communicate(os.getcwd() + "\n"))
        print(os.path.exists("other"))


def time_out_with_another_users_daemon(way):
    script = DAEMON + "; sleep 30"
    result = timed_out(entry_point(way), script, user=USER, group=USER, cwd="/").result
    print(result.search_failed, alive(result.stdout))
