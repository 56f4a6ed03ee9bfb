"""Searches the host for the processes of some runs: by session, by mark and by ancestry."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from cuprum._core.state import Reach
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._engine.system import Query, SearchResult
from cuprum._system.posix.child import PosixChild
from cuprum._system.posix.tree import PosixTree
from cuprum._system.posix.work import measure

_ROUNDS = 4
_CLOCK_SLACK = 2.0  # A process's start is counted from a boot time in whole seconds.
_GONE = (psutil.Error, ProcessLookupError, PermissionError)


class _Entry(NamedTuple):
    process: psutil.Process
    parent: int
    group: int
    session: int
    age: float
    marks: Sequence[str]


class PosixMember:
    def __init__(self, process: psutil.Process, stage: int | None) -> None:
        self.pid = process.pid
        self.stage = stage
        self._process = process

    def terminate(self, number: int) -> None:
        self._send(number)
        self._send(signal.SIGCONT)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        with suppress(psutil.Error):
            self._process.send_signal(number)  # It checks first that the pid was not reused.


def search_processes(queries: Sequence[Query]) -> list[SearchResult]:
    trees = [query.tree for query in queries if isinstance(query.tree, PosixTree)]
    table = _Table(max(tree.age() for tree in trees) + _CLOCK_SLACK)
    return [table.search(tree, query) for tree, query in zip(trees, queries, strict=True)]


class _Table:
    """The live processes that are young enough to be ours."""

    def __init__(self, oldest: float) -> None:
        self._entries: dict[int, _Entry] = {}
        self._began = time.monotonic()
        seen = {os.getpid()}
        # A process may fork and exit between the listing and our look at it, so list again.
        for _ in range(_ROUNDS):
            fresh = [pid for pid in psutil.pids() if pid not in seen]
            if not fresh:
                break
            seen.update(fresh)
            for pid in fresh:
                with suppress(*_GONE):
                    self._examine(pid, oldest)
        self._by_parent: dict[int, list[int]] = defaultdict(list)
        self._by_session: dict[int, list[int]] = defaultdict(list)
        self._by_mark: dict[str, list[int]] = defaultdict(list)
        for pid, entry in self._entries.items():
            self._by_parent[entry.parent].append(pid)
            self._by_session[entry.session].append(pid)
            for mark in entry.marks:
                self._by_mark[mark].append(pid)

    def _examine(self, pid: int, oldest: float) -> None:
        process = psutil.Process(pid)
        age = time.time() - process.create_time()
        if age > oldest + (time.monotonic() - self._began):
            return
        with process.oneshot():
            # A process whose first thread has exited looks like a zombie, and runs on.
            if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() < 2:
                return
            parent = process.ppid()
        marks = _marks(process)
        try:
            group, session = os.getpgid(pid), os.getsid(pid)
        except PermissionError:  # POSIX allows this across sessions. Mark and ancestry remain.
            group = session = -1
        self._entries[pid] = _Entry(process, parent, group, session, age, marks)

    def search(self, tree: PosixTree, query: Query) -> SearchResult:
        children = tuple(tree.children)
        ours = set(self._by_mark.get(tree.mark, ()))
        for pid, process in tuple(tree.known.items()):
            if pid in self._entries and self._entries[pid].process == process:
                ours.add(pid)
        groups = {}
        for stage, child in enumerate(children):
            if child.reaped_at is None and child.pid in self._entries:
                ours.add(child.pid)
            if child.leads_group and self._session_is_ours(child, ours):
                ours.update(self._by_session.get(child.pid, ()))
                groups[child.pid] = stage
        ours = self._with_descendants(ours)
        if query.reach is Reach.GROUPS:
            wanted = {os.getpgrp()} if tree.on_terminal else groups
            ours = {pid for pid in ours if self._entries[pid].group in wanted}
        entries = [self._entries[pid] for pid in sorted(ours)]
        if not query.measure:
            tree.known.update((entry.process.pid, entry.process) for entry in entries)
        census = SearchResult(
            [PosixMember(entry.process, groups.get(entry.group)) for entry in entries]
        )
        return (
            census._replace(work=measure(e.process for e in entries)) if query.measure else census
        )

    def _session_is_ours(self, child: PosixChild, ours: set[int]) -> bool:
        """Once the leader is reaped, its id can go to a stranger, so a member has to vouch."""
        if child.reaped_at is None:
            return True
        since_reaping = self._began - child.reaped_at
        return any(
            pid in ours or self._entries[pid].age + _CLOCK_SLACK > since_reaping
            for pid in self._by_session.get(child.pid, ())
        )

    def _with_descendants(self, pids: Iterable[int]) -> set[int]:
        found = set(pids)
        waiting = list(found)
        while waiting:
            children = set(self._by_parent.get(waiting.pop(), ())) - found
            found |= children
            waiting += children
        return found


def _marks(process: psutil.Process) -> list[str]:
    """Our own variable, and nothing else of a process's environment."""
    with suppress(psutil.AccessDenied, psutil.ZombieProcess):
        for _ in range(5):
            if environment := process.environ():
                return environment.get(MARK_VARIABLE, "").split()
            # In the middle of exec, a process has no environment for a moment.
            if process.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                break
            time.sleep(0.0005)
    return []
