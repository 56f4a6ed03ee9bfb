"""The programs of ``test_held_pipes``. Those that take a script are killed while it runs."""

import os
import resource
import sys
import time

from cuprum import DEVNULL, PIPE, as_file, cmd, run_sync, shell, transform

from .tools import GENEROUS, become, entry_point

# Without a reader for its stderr, it would die at once.
DUMP = shell("echo half; for n in $(seq 3000); do echo working >&2; sleep .01; done")


def _half():
    yield "half\n"
    time.sleep(30)


def _copy(lines):
    yield from lines


def _send_half(script, **options):
    from cuprum import detach

    job = detach(shell(script), stdin=PIPE, grace=0.2, **options)
    job.send_sync("half\n")
    time.sleep(30)


FEEDS = {
    "iterator": lambda script: run_sync(shell(script), input=_half(), grace=0.2),
    "send": _send_half,
    "pty": lambda script: _send_half(script, pty=True),
    "transform": lambda script: run_sync(DUMP | transform(_copy) | shell(script), grace=0.2),
    "stage": lambda script: run_sync(DUMP | shell(script), grace=0.2),
    "stage without fail_fast": (
        lambda script: run_sync(DUMP | shell(script), grace=0.2, fail_fast=False)
    ),
    "as_file": lambda script: run_sync(shell(script, as_file(DUMP)), grace=0.2),
}
READERS = {
    "capture": lambda stage: run_sync(stage, grace=30),
    "callback": lambda stage: run_sync(stage, on_line=len, grace=30),
    "pty": lambda stage: run_sync(stage, pty=True, grace=30),
    "transform": lambda stage: run_sync(stage | transform(_copy), grace=30),
    "stage": lambda stage: run_sync(stage | cmd("cat"), grace=30),
    "as_file": lambda stage: run_sync(cmd("cat", as_file(stage)), grace=30),
}


def feed_half(script, feed):
    FEEDS[feed](script)


def feed_more_than_a_pipe_holds(script, way):
    entry_point(way)(shell(script), input=b"half\n" * 10**6, stdout=DEVNULL, grace=0.5)


def read_the_output(script, reader):
    READERS[reader](shell(script))


def feed_half_as(script, kind):
    become(kind)
    run_sync(shell(script), input=_half(), grace=1)


def feed_numbers(script):
    numbers = shell("trap '' TERM; seq 400000; sleep 30")
    run_sync(numbers | shell(script), grace=2)


def feed_half_after_a_forked_childs_run(script):
    from cuprum import detach

    job = detach(shell(script), stdin=PIPE, grace=0.2)
    if not (child := os.fork()):
        run_sync(["cat"], input="whole")
        os._exit(0)
    os.waitpid(child, 0)
    job.send_sync("half\n")
    time.sleep(30)


def start_hundreds_while_others_end(script):
    from concurrent.futures import ThreadPoolExecutor

    from cuprum import detach

    def one(_):
        assert run_sync(["cat"], input="whole", timeout=30).stdout == "whole"
        return detach(shell(script), stdin=PIPE, grace=0.2)

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    sys.setswitchinterval(1e-5)
    jobs = list(ThreadPoolExecutor(4).map(one, range(200)))
    with open("pids", "w") as file:
        print(*(job.pid for job in jobs), file=file)
    time.sleep(30)


def end_inputs_with_too_many_descriptors_in_sockets():
    import socket

    from cuprum import start

    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    with start(["cat"], stdin=PIPE) as earlier:
        ours, _theirs = socket.socketpair()
        socket.send_fds(ours, [b"!"], [0] * 200)
        print(run_sync(["cat"], input="later", timeout=GENEROUS).stdout)
        earlier.close_stdin()
        print(earlier.wait_sync(timeout=GENEROUS).ok)


def end_an_input_while_the_watcher_is_suspended():
    import psutil

    from cuprum import start

    with start(["cat"], stdin=PIPE) as job:
        (watcher,) = (each for each in psutil.Process().children() if each.pid != job.pid)
        watcher.suspend()
        job.close_stdin()
        print(job.wait_sync(timeout=GENEROUS).ok)
        watcher.resume()
