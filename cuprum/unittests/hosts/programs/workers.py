"""The programs of ``test_workers``. Like many a pid 1, those that adopt orphans reap none."""

import multiprocessing
import os
import sys

from cuprum import File, run_sync, shell

from .tools import GENEROUS, adopt_orphans


def end_workers_in_each_way(method, path):
    import psutil

    adopt_orphans()
    context = multiprocessing.get_context(method)
    worker = context.Process(target=run_sync, args=[["true"]])
    worker.start()
    worker.join()
    print(worker.exitcode)
    for options in ({}, {"stdout": File(path, atomic=True)}):
        with context.Pool(1) as pool:  # Leaving it sends SIGTERM.
            print(pool.apply(run_sync, [["true"]], options).ok)
    print(*(each.name() for each in psutil.Process().children() if each.name() == "sh"))


def run_twice_in_a_worker(script):
    def work():
        run_sync(["true"])
        run_sync(shell(script), stdout=File("out", atomic=True), grace=1)

    multiprocessing.get_context("fork").Process(target=work).start()


def await_the_watcher_of_a_child_that_has_exited(python):
    import psutil

    adopt_orphans()
    sys.executable = python
    if not (child := os.fork()):
        run_sync(["true"])
        os._exit(0)
    os.waitpid(child, 0)
    for watcher in psutil.Process().children():
        watcher.wait(GENEROUS)
