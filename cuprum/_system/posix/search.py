"""Searches the host for the processes of some runs: by session, by mark and by ancestry.

No one test finds every process of a run, so a process is ours if any of these holds:

- It is in the session of one of the stages. A daemon leaves that with ``setsid``.
- Its environment has the run's mark. A program can clear its environment, or hide it.
- It descends from a process that is ours. That link is lost when its parent exits.
- An earlier search found it, and its start time shows that it is still the same process.

The machine's processes are listed once, and every run that is asking is answered from that listing.

A run with limits is looked at many times a second, and a process that is not ours never becomes so.
Such *strangers* are therefore remembered, and later looks do not read them. A clean-up reads all.
"""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import and_

from cuprum._core.idle import Work
from cuprum._core.state import CleanupScope
from cuprum._engine.system import Query, SearchResult, Snapshot
from cuprum._host import native
from cuprum._system import processes
from cuprum._system.posix import orphans, sampling
from cuprum._system.posix.tree import PosixChild, PosixTree, unreaped
from cuprum._system.processes.table import LONGEST_NAME, UNKNOWN, Entry, Identities, walk_tree

_ROUNDS = 4
_MOST_STRANGERS = 20_000
"""Most have long since ended by then, so we forget them all and begin again."""


class PosixMember:
    """A process that a search found, for the supervisor to signal."""

    def __init__(self, entry: Entry, stage: int | None, holds_output: bool | None) -> None:
        self.pid = entry.pid
        self.stage = stage
        self.holds_output = holds_output
        self._started = entry.started

    def is_alive(self) -> bool:
        entry = self._entry()
        return entry is not None and not entry.zombie

    def terminate(self, number: int) -> None:
        self.send(number, signal.SIGCONT)

    def kill(self) -> None:
        self.send(signal.SIGKILL)

    def _entry(self) -> Entry | None:
        """None also if its pid has been reused."""
        entry = processes.host.entry(self.pid)
        return entry if entry is not None and entry.started == self._started else None

    def send(self, *numbers: int) -> None:
        if self._entry() is not None:
            with suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.kill(self.pid, number)


def search_processes(queries: Sequence[Query]) -> list[SearchResult]:
    trees = [query.tree for query in queries if isinstance(query.tree, PosixTree)]
    known: dict[int, float] = {}
    for tree, query in zip(trees, queries, strict=True):
        if isinstance(query.look, Snapshot):
            sampling.begin_snapshot(tree, query.look)
        if query.look is not None:
            known |= tree.known
    skipped: Identities = frozenset()
    if all(query.measure or query.look is not None for query in queries):
        # Runs that were looked at together share one set, so there are few to intersect.
        skipped = reduce(and_, {tree.strangers for tree in trees})
    listing = _Listing(min(tree.began for tree in trees), known, skipped, _other_stages(trees))
    answers = [listing.answer(tree, query) for tree, query in zip(trees, queries, strict=True)]
    if found := listing.strangers():
        skipped = found if len(skipped) > _MOST_STRANGERS else skipped | found
    for tree in trees:
        tree.strangers = skipped
    return answers


def _other_stages(trees: Sequence[PosixTree]) -> set[int]:
    """When thousands of runs time out together, nearly all young processes are such stages."""
    stages = unreaped.copy()
    for tree in trees:
        for each in (tree, *tree.inner.copy()):
            stages.difference_update(child.pid for child in each.children + each.adopted)
    return stages


def find_descendants(
    mark: str, since: float, leader: int, child: int | None, known: dict[int, float]
) -> list[PosixMember]:
    """The tree of a process that belongs to no run, parents first. It is added to ``known``.

    ``leader`` is the pid that the process had, and ``child`` the same unless it has been reaped.
    """
    entries = _Listing(since, known, frozenset(), set()).tree_of(mark, leader, child, known)
    known.update((entry.pid, entry.started) for entry in entries)
    return [PosixMember(entry, None, False) for entry in entries]


class _Listing:
    """The processes that are young enough to be ours. It lives for one search."""

    def __init__(
        self, since: float, known: Mapping[int, float], skipped: Identities, others: set[int]
    ) -> None:
        """The ``known`` processes have been found before, so their marks need no reading.

        Those in ``skipped`` and ``others`` cannot be ours, and are not read at all.
        """
        self._entries: dict[int, Entry] = {}
        self._by_parent: dict[int, list[int]] = defaultdict(list)
        self._by_session: dict[int, list[int]] = defaultdict(list)
        self._by_mark: dict[str, list[int]] = defaultdict(list)
        self._unmarked: list[Entry] = []
        self._claimed: set[int] = set()
        self._lineage: dict[int, int] | None = None
        table, seen = processes.host, {os.getpid(), *others}
        # A process may fork and exit between the listing and our look at it, so list again.
        for round_number in range(_ROUNDS):
            fresh = [pid for pid in table.pids(since, skipped) if pid not in seen]
            if round_number and not fresh:
                break
            seen.update(fresh)
            for entry in filter(None, map(table.entry, fresh)):
                if not table.predates(entry, since):
                    unread = entry.zombie or known.get(entry.pid) == entry.started
                    self._add(entry, () if unread else table.marks(entry.pid))

    def _add(self, entry: Entry, marks: Sequence[str]) -> None:
        if not marks and not entry.zombie:
            self._unmarked.append(entry)
        self._entries[entry.pid] = entry
        self._by_parent[entry.parent].append(entry.pid)
        self._by_session[entry.session].append(entry.pid)
        for mark in marks:
            self._by_mark[mark].append(entry.pid)

    def answer(self, tree: PosixTree, query: Query) -> SearchResult:
        children = tree.children.copy()
        ours = set(self._by_mark.get(tree.mark, ()))
        for pid, started in tree.known.copy().items():
            if pid in self._entries and self._entries[pid].started == started:
                ours.add(pid)
            elif query.look is not None and processes.host.entry(pid) is None:
                tree.known.pop(pid, None)  # Otherwise a long run would collect dead pids.
        groups = {}
        for stage, child in enumerate(children):
            if child.reaped_at is None and child.pid in self._entries:
                ours.add(child.pid)
            if child.leads_group and self._session_is_ours(child, ours):
                ours.update(self._by_session.get(child.pid, ()))
                groups[child.pid] = stage
        for child in tree.adopted.copy():
            if child.leads_group and self._session_is_ours(child, ours):
                ours.update(self._by_session.get(child.pid, ()))
        ours = self._with_descendants(ours)
        self._claimed |= ours
        is_clean_up = not query.measure and query.look is None
        wants_daemons = is_clean_up and query.scope is CleanupScope.EVERYTHING
        unidentified = wants_daemons and self._has_unidentified(tree, ours)
        for inner in tree.inner.copy():
            # A nested run stops its own processes. If we did too, they would be signalled twice.
            if inner.is_in_charge():
                ours -= self._with_descendants(self._by_mark.get(inner.mark, ()))
        entries = [self._entries[pid] for pid in sorted(ours)]
        stages = {child.pid for child in children}
        for entry in entries:
            if entry.zombie and entry.pid not in stages:
                _reap_orphan(entry.pid)
        if query.scope is CleanupScope.GROUPS:
            # A job may have a group of its own, as under ``timeout`` or ``set -m``. Only leaving
            # the session makes it a daemon.
            sessions = {*groups, *_shared_sessions(tree, entries)}
            if tree.shared_group is None and any(child.lingers for child in children):
                # OpenBSD tells us of no session but our own, so a job looks just like a daemon.
                sessions.add(UNKNOWN)
            entries = [entry for entry in entries if entry.session in sessions]
        entries = [entry for entry in entries if not entry.zombie]
        if tree.spare and is_clean_up:
            spared = self._spared(tree, entries)
            entries = [entry for entry in entries if entry.pid not in spared]
        # Where the main pipeline was told to stop, the outcome already says that it was cut short.
        asks = is_clean_up and not (children and children[0].terminated)
        holds_output = processes.host.can_write_to
        members = [
            PosixMember(e, groups.get(e.group), asks and holds_output(e.pid, tree.outputs.copy()))
            for e in entries
        ]
        if not query.measure:
            tree.known.update((entry.pid, entry.started) for entry in entries)
            sample = sampling.look_at(tree, entries, query.look)
            return SearchResult(members, sample=sample, unidentified=unidentified)
        done = [processes.host.work(entry.pid) for entry in entries]
        work = Work(sum(each.cpu for each in done), sum(each.written for each in done))
        work = work._replace(traffic=processes.host.traffic(entry.pid for entry in entries))
        if not processes.host.counts_reaped:
            starts = [entry.started for entry in entries if entry.pid not in stages]
            work = work._replace(newest=max(starts, default=0))
        return SearchResult(members, work)

    def strangers(self) -> Identities:
        """Those that no answer has claimed. A fork of the host may yet become a stage."""
        host = os.getpid()
        return frozenset(
            (entry.pid, entry.started)
            for entry in self._entries.values()
            if entry.pid not in self._claimed and not (entry.is_fork and entry.parent == host)
        )

    def tree_of(
        self, mark: str, leader: int, child: int | None, known: Mapping[int, float]
    ) -> list[Entry]:
        ours = set(self._by_mark.get(mark, ()))
        ours.update(p for p, e in self._entries.items() if p == child or known.get(p) == e.started)
        # Once the leader is reaped, only a member that we know shows that the session is still its.
        if not ours.isdisjoint(session := self._by_session.get(leader, ())):
            ours.update(session)
        ours = self._with_descendants(ours)
        roots = [pid for pid in ours if self._entries[pid].parent not in ours]
        walk = walk_tree(roots, lambda pid: self._by_parent.get(pid, ()))
        return [self._entries[pid] for pid, _ in walk if not self._entries[pid].zombie]

    def _has_unidentified(self, tree: PosixTree, ours: set[int]) -> bool:
        """Whether an orphan that hides its marks may be a daemon that this run has to stop."""
        spared = set(map(_plain_name, tree.spare))
        for entry in self._unmarked:
            if entry.pid not in ours and _plain_name(entry.name) not in spared:
                self._lineage = self._lineage or orphans.lineage()
                if orphans.may_be_ours(entry, tree, ours, self._lineage):
                    return True
        return False

    def _spared(self, tree: PosixTree, entries: list[Entry]) -> set[int]:
        """The named programs that have left the stages' sessions, with all that they started."""
        stages = [child.pid for child in tree.children]
        sessions = {*stages, *_shared_sessions(tree, entries)}
        names = set(map(_plain_name, tree.spare))
        named = [entry for entry in entries if _plain_name(entry.name) in names]
        spared = self._with_descendants(e.pid for e in named if e.session not in sessions)
        # Their orphans are known by the sessions that they lead.
        led = {self._entries[pid].session for pid in spared} & spared
        return self._with_descendants(spared.union(*(self._by_session[pid] for pid in led)))

    def _session_is_ours(self, child: PosixChild, ours: set[int]) -> bool:
        """Once a stage is reaped and its session is empty, its id can go to a stranger.

        So the session is ours only if it has a member that we know, or that is older than the
        reaping. A start time is too coarse to settle a near tie, but a session that still had
        members at the reaping does.
        """
        if child.reaped_at is None:
            return True
        members = self._by_session.get(child.pid, ())
        if any(pid in ours for pid in members):
            return True
        latest = child.reaped_at - (0 if child.lingers else processes.host.resolution)
        return child.pid not in members and any(self._entries[p].started <= latest for p in members)

    def _with_descendants(self, pids: Iterable[int]) -> set[int]:
        return {pid for pid, _ in walk_tree(pids, lambda pid: self._by_parent.get(pid, ()))}


def _shared_sessions(tree: PosixTree, entries: Iterable[Entry]) -> set[int]:
    """The host's session, if the stages stayed in it."""
    if tree.shared_group == os.getpgrp():
        return {os.getsid(0)}
    # The watcher has a session of its own, and can tell the host's only by a member of its group.
    return {entry.session for entry in entries if entry.group == tree.shared_group}


def _plain_name(name: str) -> str:
    return name.partition(":")[0][:LONGEST_NAME]  # tmux, for one, renames itself "tmux: server".


def _reap_orphan(pid: int) -> None:
    """A host that is pid 1, or a subreaper, inherits a run's orphans, so we have to reap them."""
    with suppress(ChildProcessError):
        native.os.waitpid(pid, os.WNOHANG)
