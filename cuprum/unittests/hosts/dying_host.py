"""Runs a program in an interpreter that the test is going to kill."""

import subprocess
from contextlib import contextmanager

import psutil

from cuprum.unittests.hosts.second_interpreter import program_argv
from cuprum.unittests.support import alive, eventually, started, written

# The kinds of host that ``programs.tools.become`` knows.
HOSTS = ["usual", "portable", "frozen", "frozen and portable", "no shell", "embedded"]
# It notes each signal and carries on. One job is a daemon, and the other ignores the signal.
STUBBORN = """
trap '' TERM HUP; sleep 30 & trap 'echo TERM >>signals' TERM; trap 'echo HUP >>signals' HUP
daemon=$(setsid sleep 30 >/dev/null & echo $!)
echo half; echo $$ $daemon $! >pids; for n in $(seq 300); do sleep .1; done 2>/dev/null
"""


@contextmanager
def hosting(folder, program, *args, script=STUBBORN, under=()):
    """The interpreter, and the pids that its script has written.

    The program gets the script as its first argument.
    """
    argv = program_argv(program, script, *args)
    with started([*under, *argv], cwd=folder, stdin=subprocess.PIPE) as host:
        yield host, eventually(lambda: written(folder / "pids"))


def watcher_of(host):
    return next(filter(is_watcher, psutil.Process(host.pid).children()), None)


def is_watcher(process):
    """A forked one has its host's command line, but no stage of these tests runs in the root."""
    try:
        return process.cwd() == "/"
    except psutil.Error:
        return False


def all_die(pids):
    eventually(lambda: not any(map(alive, pids)))


def kill_and_await_the_clean_up(host):
    watcher = eventually(lambda: watcher_of(host))
    host.kill()
    all_die([watcher.pid])
