"""The programs of ``test_watcher_alone``. Those that take a script are killed while it runs."""

import os
import signal
import subprocess
import sys
import time

import cuprum
from cuprum import PIPE, File, cmd, run_sync, shell

from .tools import alive, choose_the_next_pid, eventually, keep_until_exit


def _lose_python():
    """Our Python is a link in the test's folder, which we remove once our watcher has started."""
    os.symlink(sys.executable, "python")
    sys.executable = os.path.abspath("python")
    keep_until_exit(cuprum.detach(["sleep", "30"]))
    os.unlink("python")


def write_a_file_without_python(script):
    _lose_python()
    run_sync(shell(script), grace=1.2, stdout=File("out", atomic=True))


def ask_for_sighup_without_python(script):
    _lose_python()
    run_sync(shell(script), grace=1.2, stop_signal=signal.SIGHUP)


def run_from_a_copy_of_the_package(script):
    assert cuprum.__file__.startswith(os.getcwd())
    sys.path[:] = [each for each in sys.path if not os.path.isdir(each + "/cuprum")]
    run_sync(shell(script), grace=0.3)


def keep_one_job_and_feed_another_without_python(script):
    _lose_python()
    # The next run takes over the slots of the last two stages, so the first one's record stays.
    kept = run_sync(shell("sleep 30 >/dev/null 2>&1 & echo $!") | cmd("cat") | cmd("cat")).stdout
    job = cuprum.detach(shell(script, kept), stdin=PIPE, grace=0.2)
    job.send_sync("by now the watcher knows of it\n")
    time.sleep(30)


def give_a_dead_hosts_group_to_a_stranger():
    from pathlib import Path

    import psutil

    file = Path("stage")
    if not (host := os.fork()):
        _lose_python()
        job = cuprum.detach(["sleep", "30"], grace=0.9)
        file.write_text(str(job.pid))  # By now the watcher knows of it.
        time.sleep(30)
    stage = int(eventually(lambda: file.exists() and file.read_text()))
    (watcher,) = (each for each in psutil.Process(host).children() if each.name() == "sh")
    os.kill(host, signal.SIGKILL)
    os.waitpid(host, 0)
    assert os.waitpid(stage, 0)[1] == signal.SIGTERM
    time.sleep(0.05)
    choose_the_next_pid(stage)
    stranger = subprocess.Popen(["sleep", "30"], start_new_session=True)
    os.waitpid(watcher.pid, 0)
    print(stranger.pid == stage, stranger.poll())


def fork_and_exit_at_once():
    job = cuprum.detach(["sleep", "30"])
    stage = job.pid
    if os.fork():
        os._exit(0)
    try:
        print(eventually(lambda: not alive(stage)), flush=True)
    finally:
        os._exit(0)  # An ordinary exit would wait for the parent's watchdog thread.
