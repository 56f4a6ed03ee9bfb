"""The programs of ``test_watcher``. Those that take a script die while it runs."""

import os
import signal
import sys
import threading
import time

from cuprum import DEVNULL, File, cmd, run_sync, shell

from .tools import become, entry_point, has_children


def write_a_file_as(script, kind):
    become(kind)
    run_sync(shell(script), grace=1, stdout=File("out", atomic=True), stderr=DEVNULL)


def run_in_a_daemon_thread_until_stdin_ends(script, way):
    def work():
        file = File("out", atomic=True)
        call(shell(script), stdout=file, stderr=DEVNULL, grace=1, stop_signal=signal.SIGHUP)

    call = entry_point(way)
    threading.Thread(target=work, daemon=True).start()
    sys.stdin.read()


def stop_when_stdin_ends(script):
    from cuprum import detach

    job = detach(shell(script), grace=2, stderr=DEVNULL)
    sys.stdin.read()
    job.stop_sync()


def run_with_an_inheritable_copy_of_stdout(script):
    os.dup2(1, 77)
    run_sync(shell(script), grace=30, stderr=DEVNULL)


def keep_one_job_and_spare_another(script):
    kept = run_sync(shell("sleep 30 >/dev/null 2>&1 & echo $!"), leftovers="keep").stdout
    run_sync(shell(script, kept), spare=["shared-daemon"])


def run_as(script, kind):
    become(kind)
    run_sync(shell(script), grace=0.2, stderr=DEVNULL)


def fork_a_child_that_stays(script):
    from cuprum import detach

    _job = detach(shell(script), grace=0.2, stderr=DEVNULL)
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        sys.stdin.read()
        os._exit(0)
    time.sleep(30)


def die_before_a_commit(script):
    def stall(descriptor):
        time.sleep(0.5)  # Longer than an idle supervisor stays.
        os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = stall
    run_sync(shell(script), stdout=File("out", atomic=True))


def stall_in_a_spawn(script):
    from cuprum._system.posix.tree import PosixTree

    PosixTree.recover = lambda tree: time.sleep(30)
    run_sync(shell(script), grace=0.2, stderr=DEVNULL)


def stall_in_a_pipelines_last_spawn(script):
    from cuprum._system.posix.tree import PosixTree

    def stall_the_second(tree, recover=PosixTree.recover):
        if not tree.children:
            return recover(tree)
        while not tree.children[0].reaped_at:
            time.sleep(0.01)
        print("the first has been reaped", flush=True)
        time.sleep(30)

    PosixTree.recover = stall_the_second
    run_sync(cmd("true") | shell(script), grace=0.2, stderr=DEVNULL)


def refuse_to_start_a_watcher():
    def refuse(event, arguments):
        if event == "subprocess.Popen" and "cuprum-watcher" in arguments[1]:
            raise RuntimeError

    sys.addaudithook(refuse)
    print(run_sync(["echo", "ran"]).stdout, has_children())


def give_up_root_between_two_runs():
    import psutil

    from cuprum import start

    with start(["sleep", 30]):
        os.seteuid(65534)
        with start(["sleep", 30], cwd="/"):
            os.seteuid(0)
            print(*sorted(each.name() != "sleep" for each in psutil.Process().children()))
