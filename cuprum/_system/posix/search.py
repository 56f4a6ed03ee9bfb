"""Lists the machine's processes, so that ``_core/membership.py`` can pick out those of a run.

The processes are listed once, and every run that is asking is answered from that one listing. A
query has one of three purposes:

- A *clean-up* finds the processes that have to be signalled.
- A query with ``measure`` adds up their work, to tell whether the run is idle.
- A query with a ``measurement`` samples or describes them (see ``sampling.py``).

A run with limits is searched many times a second, and a process that is not ours never becomes so.
Such *strangers* are therefore remembered, and later measurements do not read them. A
clean-up cannot afford to miss a process, so it reads them all.

A search usually has a thread of its own. ``PosixTree`` says how it shares a tree with the others.
"""

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import and_

from cuprum._core import membership
from cuprum._core.idle import Work
from cuprum._core.membership import (
    Entry,
    Leader,
    Listing,
    RunIdentity,
)
from cuprum._core.state import CleanupScope
from cuprum._engine.system import Query, SearchResult, Snapshot
from cuprum._host import native
from cuprum._system import processes
from cuprum._system.posix import orphans, sampling
from cuprum._system.posix.tree import PosixChild, PosixTree, unreaped
from cuprum._system.processes.table import Identities

_ROUNDS = 4
_MOST_STRANGERS = 20_000
"""By the time that we remember this many, most have ended, so we forget them and begin again."""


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
        """Read the process again. Return None if it is gone, or its pid has passed to another."""
        entry = processes.machine.entry(self.pid)
        return entry if entry is not None and entry.started == self._started else None

    def send(self, *numbers: int) -> None:
        """Send these signals in turn, unless the process is gone.

        A member need not be our child, so nothing keeps its pid from being reused. We check its
        start time just before, which leaves only the moment between that check and the ``kill``.
        """
        if self._entry() is not None:
            with suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.kill(self.pid, number)


def search_processes(queries: Sequence[Query]) -> list[SearchResult]:
    """Answer all the queries from one listing. The results are in the order of the queries."""
    trees = [query.tree for query in queries if isinstance(query.tree, PosixTree)]
    known: dict[int, float] = {}
    for tree, query in zip(trees, queries, strict=True):
        if isinstance(query.measurement, Snapshot):
            sampling.begin_snapshot(tree, query.measurement)
        if query.measurement is not None:
            known |= tree.known
    skipped: Identities = frozenset()
    if all(query.measure or query.measurement is not None for query in queries):
        # We can skip only a process that is a stranger to every run. Runs that were searched
        # together share one set, so there are few sets to intersect.
        skipped = reduce(and_, {tree.strangers for tree in trees})
    since = min(tree.began for tree in trees)
    search = _Search(_listing(since, known, skipped, _other_stages(trees)))
    answers = [search.answer(tree, query) for tree, query in zip(trees, queries, strict=True)]
    if found := search.strangers():
        skipped = found if len(skipped) > _MOST_STRANGERS else skipped | found
    for tree in trees:
        tree.strangers = skipped
    return answers


def _other_stages(trees: Sequence[PosixTree]) -> set[int]:
    """Return the pids of other runs' stages, which this search need not read.

    When thousands of runs time out together, nearly all young processes are such stages.
    """
    stages = unreaped.copy()
    for tree in trees:
        for each in (tree, *tree.inner.copy()):
            stages.difference_update(child.pid for child in each.children + each.adopted)
    return stages


def find_descendants(
    mark: str, since: float, leader: int, child: int | None, known: dict[int, float]
) -> list[PosixMember]:
    """Find the tree of a process that belongs to no run, parents first, and add it to ``known``.

    ``leader`` is the pid that the process had, and ``child`` the same unless it has been reaped.
    """
    listing = _listing(since, known, frozenset(), set())
    entries = membership.descendants_of_unsupervised(listing, mark, leader, child, known)
    known.update((entry.pid, entry.started) for entry in entries)
    return [PosixMember(entry, None, False) for entry in entries]


def _listing(
    since: float, known: Mapping[int, float], skipped: Identities, others: set[int]
) -> Listing:
    """The processes that started after ``since``, and so are young enough to be ours.

    The ``known`` processes have been found before, so their marks need no reading. Those in
    ``skipped`` and ``others`` cannot be ours, and are not read at all.
    """
    table = processes.machine

    def read() -> Iterator[tuple[Entry, Sequence[str]]]:
        seen = {os.getpid(), *others}
        # A process may fork and exit between our listing the pids and reading it. Its child would
        # be missed, so we list again until no pid is new.
        for round_number in range(_ROUNDS):
            fresh = [pid for pid in table.pids(since, skipped) if pid not in seen]
            if round_number and not fresh:
                break
            seen.update(fresh)
            for entry in filter(None, map(table.entry, fresh)):
                if not table.predates(entry, since):
                    unread = entry.zombie or known.get(entry.pid) == entry.started
                    yield entry, () if unread else table.marks(entry.pid)

    return Listing(read(), table.resolution)


def _identity_of(tree: PosixTree) -> RunIdentity:
    """Copy the facts that identify a run, since the supervisor changes the tree as we search."""

    def leaders(children: list[PosixChild]) -> list[Leader]:
        return [Leader(c.pid, c.leads_group, c.reaped_at, c.lingers) for c in children.copy()]

    return RunIdentity(
        tree.mark,
        leaders(tree.children),
        tree.known.copy(),
        leaders(tree.adopted),
        [inner.mark for inner in tree.inner.copy() if inner.stops_its_own_processes()],
        tree.shared_group,
        os.getsid(0) if tree.shared_group == os.getpgrp() else None,
        tree.spare,
    )


class _Search:
    """Answers the queries of several runs from one listing."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._claimed: set[int] = set()
        """The pids that belong to any of the runs that have been answered so far."""
        self._lineage: dict[int, int] | None = None

    def answer(self, tree: PosixTree, query: Query) -> SearchResult:
        run, listing, children = _identity_of(tree), self._listing, tree.children.copy()
        found = membership.members_of(run, listing)
        self._claimed |= found.pids
        for pid in run.known.keys() - found.pids if query.measurement is not None else ():
            if processes.machine.entry(pid) is None:
                tree.known.pop(pid, None)  # Otherwise a long run would collect dead pids.
        is_clean_up = not query.measure and query.measurement is None
        wants_daemons = is_clean_up and query.scope is CleanupScope.EVERYTHING
        unidentified = wants_daemons and self._has_unidentified(tree, run, found.pids)
        entries = membership.without_nested_runs(run, listing, found)
        stages = {child.pid for child in children}
        for entry in entries:
            if entry.zombie and entry.pid not in stages:
                _reap_orphan(entry.pid)
        entries = membership.within_scope(run, found, entries, query.scope)
        if run.spare and is_clean_up:
            entries = membership.without_spared(run, listing, entries)
        # Finding out who holds the run's output is needed only to tell whether we cut that output
        # short. If the main pipeline was told to stop, the outcome says so already.
        asks = is_clean_up and not (children and children[0].terminated)
        stage_of, can_write_to = found.stage_by_group.get, processes.machine.can_write_to
        members = [
            PosixMember(e, stage_of(e.group), asks and can_write_to(e.pid, tree.outputs.copy()))
            for e in entries
        ]
        if not query.measure:
            tree.known.update((entry.pid, entry.started) for entry in entries)
            sample = sampling.measure_tree(tree, entries, query.measurement)
            return SearchResult(members, sample=sample, unidentified=unidentified)
        done = [processes.machine.work(entry.pid) for entry in entries]
        work = Work(sum(each.cpu for each in done), sum(each.written for each in done))
        work = work._replace(traffic=processes.machine.traffic(entry.pid for entry in entries))
        if not processes.machine.counts_reaped:
            starts = [entry.started for entry in entries if entry.pid not in stages]
            work = work._replace(newest=max(starts, default=0))
        return SearchResult(members, work)

    def strangers(self) -> Identities:
        """Return the listed processes that belong to none of the runs that were answered.

        A fork of this program that has not yet called ``exec`` is left out. It has no mark so far,
        but may be about to become a stage.
        """
        our_pid = os.getpid()
        return frozenset(
            (entry.pid, entry.started)
            for entry in self._listing.entries.values()
            if entry.pid not in self._claimed and not (entry.is_fork and entry.parent == our_pid)
        )

    def _has_unidentified(self, tree: PosixTree, run: RunIdentity, ours: set[int]) -> bool:
        """Whether an orphan that hides its marks may be a daemon that this run has to stop."""
        for entry in self._listing.unmarked:
            if entry.pid not in ours and not membership.is_spared_name(run, entry):
                self._lineage = self._lineage or orphans.lineage()
                if orphans.may_be_ours(entry, tree, ours, self._lineage):
                    return True
        return False


def _reap_orphan(pid: int) -> None:
    """Reap a run's dead orphan, if it has become our child.

    That happens when this program is pid 1 or a subreaper. Otherwise the call does nothing.
    """
    with suppress(ChildProcessError):
        native.os.waitpid(pid, os.WNOHANG)
