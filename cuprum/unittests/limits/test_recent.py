"""The shortcuts of a search on a crowded host, against a model of Linux's /proc."""

import os
import threading
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cuprum._system.processes import recent
from cuprum._system.processes.proc_files import IS_REAL_LINUX, TICKS
from cuprum.unittests.support import linux_only, started

pytestmark = linux_only

PIDS = range(1, 9)


class Kernel:
    """It has so few pids that they wrap round all the time."""

    def __init__(self, patch):
        self.tasks, self.last_pid, self.created, self.tick = {}, 0, 1, 100
        self.listings, self.examined, self._inodes = 0, [], count(2)
        clock = SimpleNamespace(clock_gettime=lambda _: (self.tick + 0.5) / TICKS, CLOCK_BOOTTIME=0)
        patch.setattr(recent, "native", SimpleNamespace(time=clock))
        patch.setattr(recent, "os", SimpleNamespace(**vars(os) | {"scandir": self._list}))
        patch.setattr(recent, "read", self._read)
        patch.setattr(recent, "read_stat", self._status)

    def do(self, what, pid=1):
        free = [each for each in PIDS if each not in self.tasks]
        following = min(free, key=lambda each: (each <= self.last_pid, each), default=None)
        if what in ("fork", "thread", "failed fork") and free:
            self.last_pid = pid = following
        if what in ("fork", "thread", "fork with a chosen pid") and pid in free and free:
            self.tasks[pid] = self.tick, next(self._inodes), what == "thread"
            self.created += 1
        elif what == "exit":
            self.tasks.pop(pid, None)
        elif what == "move the last pid":
            self.last_pid = pid
        elif what == "fork in another namespace":
            self.created += 1
        self.tick += 1

    def _list(self, *_):
        self.listings += 1
        shown = [(pid, inode) for pid, (_, inode, thread) in self.tasks.items() if not thread]
        return nullcontext([SimpleNamespace(name=str(p), inode=i.__int__) for p, i in shown])

    def _read(self, path):
        return b"cpu\nprocesses %d\n" % self.created if "stat" in path else b"%d" % self.last_pid

    def _status(self, directory):
        self.examined.append(pid := int(os.path.basename(directory)))
        if pid not in self.tasks:
            return "", []
        tick, _, thread = self.tasks[pid]
        return "", [b"%d" % tick] * 35 + [b"-1" if thread else b"17"]


STEPS = ["fork", "thread", "exit", "failed fork", "fork with a chosen pid", "move the last pid"]
steps = st.tuples(st.sampled_from([*STEPS, "fork in another namespace"]), st.sampled_from(PIDS))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.lists(steps, max_size=10), max_size=6))
@example([[("fork", 1)], [("exit", 1), *[("failed fork", 1)] * 7, ("fork", 1)]])
@example([[("fork with a chosen pid", 1)], [("failed fork", 1), ("fork with a chosen pid", 5)]])
def test_no_young_process_is_missed_however_pids_are_handed_out(rounds):
    with pytest.MonkeyPatch.context() as patch:
        kernel, finder = Kernel(patch), recent.RecentProcesses()
        for between_searches in rounds:
            since = kernel.tick
            for step in between_searches:
                kernel.do(*step)
            young = {p for p, (at, _, thread) in kernel.tasks.items() if at >= since and not thread}
            assert set(finder.pids_since((since - 0.5) / TICKS)) == young


def test_a_process_from_the_tick_of_the_last_look_does_not_stand_in_for_a_new_one(monkeypatch):
    kernel, finder = Kernel(monkeypatch), recent.RecentProcesses()
    kernel.do("fork with a chosen pid", 1)
    kernel.tick -= 1
    finder.pids_since(0)
    kernel.do("failed fork")
    kernel.do("fork with a chosen pid", 5)
    assert finder.pids_since(0) == [1, 5]


def test_a_quiet_host_is_listed_once_and_an_old_process_is_examined_once(monkeypatch):
    kernel, finder = Kernel(monkeypatch), recent.RecentProcesses()
    for what in ("fork", "thread", "fork"):
        kernel.do(what)
        finder.pids_since(0)
    assert kernel.listings == 1
    kernel.do("fork in another namespace")
    assert finder.pids_since(0) == [1, 3]
    assert (kernel.listings, kernel.examined.count(1)) == (2, 1)


@pytest.mark.skipif(not IS_REAL_LINUX, reason="needs Linux itself")
def test_the_real_proc_has_a_new_process_and_no_thread():
    finder, over = recent.RecentProcesses(), threading.Event()
    finder.pids_since(0)
    (thread := threading.Thread(target=over.wait, args=[30])).start()
    with started(["sleep", "30"]) as child:
        pids = finder.pids_since(0)
    over.set()
    thread.join()
    assert child.pid in pids and thread.native_id not in pids
