"""Reads what the processes of one run are using, and what they are doing. Any thread may call this.

A *measurement* is a request that comes with a search. It is either a ``SampleRequest``, which
measures CPU time and memory for the run's limits, or a ``Snapshot``, which describes each process
for an error message.

Adding up resident sizes would count a page once for each process that shares it. The right figure
is each process's *share* (Linux's PSS), but that is slow to read. So shares are reused from the
previous sample until the *drift*, a bound on how far they can have moved since, grows too large.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cuprum._core.membership import Entry, walk_tree
from cuprum._core.usage import Charge, ProcessSample
from cuprum._engine.system import Sample, SampleRequest, Snapshot
from cuprum._system import processes
from cuprum._system.posix.tree import PosixTree
from cuprum._system.processes.table import Share

_CORES = os.cpu_count() or 1
_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_DRIFT = 16_000_000
"""The drift, in bytes, beyond which shares are read again. For a small tree the limit is 2%."""
_FAULTS_BEFORE_EXEC = 128
"""A forked child with fewer page faults than this is taken to be on its way to ``exec``."""


def begin_snapshot(tree: PosixTree, snapshot: Snapshot) -> None:
    """Put the stages and their descendants into the snapshot, ahead of the full search.

    They are quick to find from the lists of children, so they are in the snapshot even if the
    supervisor cannot wait for the rest. The supervisor may take ``snapshot.found`` at any moment,
    so we append only finished entries. It then clears ``is_wanted``, which merely saves us work.
    """
    table, confirmed = processes.machine, set[int]()

    def children_of(pid: int) -> Sequence[int]:
        return (table.children(pid) or ()) if pid in confirmed else ()

    stages = [child.pid for child in tree.children if child.reaped_at is None]
    for pid, parent in walk_tree(stages, children_of):
        if not snapshot.is_wanted:
            return
        # If its parent is not the one that listed it, the pid may have passed to a stranger.
        entry = table.entry(pid)
        if entry and entry.parent == (parent or os.getpid()) and not entry.zombie:
            confirmed.add(pid)
            snapshot.found.append(_described(_process_sample(tree, entry), snapshot))


def measure_tree(
    tree: PosixTree, entries: list[Entry], measurement: SampleRequest | Snapshot | None
) -> Sample | None:
    """Answer a probe or a snapshot for the processes that a search has found."""
    if measurement is None:
        return None
    entries = list(_parents_first(entries))
    sampled = [_process_sample(tree, entry) for entry in entries]
    if isinstance(measurement, SampleRequest):
        return _sample(sampled, {entry.pid for entry in entries if entry.is_fork}, measurement)
    found = {each.pid: each for each in measurement.found}
    for process in sampled:
        if process.pid not in found and measurement.is_wanted:
            found[process.pid] = _described(process, measurement)
            measurement.found.append(found[process.pid])
    return Sample(tuple(r._replace(peak=found.get(r.pid, r).peak) for r in sampled), _CORES)


def _parents_first(entries: list[Entry]) -> Iterator[Entry]:
    """Yield the entries so that each process comes after its parent, and was read after it.

    A parent's counters take in those of a child that it reaps, so a child that was read first could
    be counted twice. The entries were read in the order of their pids. Once pids have wrapped
    round, that can put a child before its parent, and such a child is read again.
    """
    by_pid, children = {entry.pid: entry for entry in entries}, defaultdict(list)
    for entry in entries:
        children[entry.parent].append(entry.pid)
    roots = [entry.pid for entry in entries if entry.parent not in by_pid]
    reread = set()
    for pid, parent in walk_tree(roots, children.__getitem__):
        if parent is None or (pid > parent and parent not in reread):
            yield by_pid[pid]
            continue
        reread.add(pid)
        if (again := processes.machine.entry(pid)) and again.started == by_pid[pid].started:
            yield again


def _process_sample(tree: PosixTree, entry: Entry) -> ProcessSample:
    """Return the figures that are cheap to get, and the stage that the process stems from."""
    stage, is_stage = 0 if tree.has_one_stage else None, False
    for index, child in enumerate(tree.children):
        if child.pid in (entry.pid, entry.session):
            stage, is_stage = index, child.pid == entry.pid
    counters = entry.counters or processes.machine.counters(entry.pid)
    identity = entry.pid, entry.parent, entry.started, entry.name, stage, is_stage
    # Nothing is charged until a sample has told the pages of files from the rest.
    return ProcessSample(*identity, counters, charge=Charge())


def _described(process: ProcessSample, snapshot: Snapshot) -> ProcessSample:
    """Add what a snapshot shows: the peak memory, the arguments, and what the process waits for."""
    table, pid = processes.machine, process.pid
    waiting_for = table.waiting_for(pid, snapshot.stdin)
    return process._replace(peak=table.peak(pid), argv=table.argv(pid), waiting_for=waiting_for)


def _sample(sampled: list[ProcessSample], forks: set[int], probe: SampleRequest) -> Sample:
    """Add the memory figures for a probe, reading shares only if no cheaper figure will do.

    ``forks`` has the pids of the processes that have not called ``exec``.
    """
    table, previous = processes.machine, probe.previous
    before = () if previous is None else previous.processes
    # The first seven fields end with the counters. If none has changed, no memory has either.
    if previous is not None and [r[:7] for r in sampled] == [r[:7] for r in before]:
        return previous
    drift = None if previous is None else _drift(previous, sampled)
    # These are the cheap figures, in which each shared page is counted in full.
    wholes = [Share(each.counters.resident, _unbacked(each)) for each in sampled]
    if len(wholes) == 1 and not _may_hide_dirty_pages(wholes[0], probe.limits.memory):
        shares, drift = wholes, 0
    elif drift is not None and drift <= min(sum(each.share for each in before) // 50, _MOST_DRIFT):
        shares = [Share(each.share, (each.charge or Charge()).share) for each in before]
    else:
        shares, drift = _shares(sampled, wholes, forks), 0
    complete = [
        process._replace(
            peak=table.peak(process.pid),
            share=share.resident,
            charge=Charge(whole.charged, share.charged),
        )
        for process, whole, share in zip(sampled, wholes, shares, strict=True)
    ]
    return Sample(tuple(complete), _CORES, drift=drift)


def _unbacked(process: ProcessSample) -> int:
    """The resident bytes that no file backs, or all of them if the system cannot tell."""
    unbacked = processes.machine.unbacked(process.pid)
    return process.counters.resident if unbacked is None else unbacked


def _may_hide_dirty_pages(whole: Share, limit: int | None) -> bool:
    """True if a run's only process needs the slow reading of its share.

    A lone process shares nothing with its tree. So the slow reading serves only to learn which of
    its file-backed pages are dirty, and is needed only if there are enough of them to matter.
    """
    if limit is None:
        return False
    return whole.resident > limit or whole.resident - whole.charged > _MOST_DRIFT


def _drift(previous: Sample, sampled: Sequence[ProcessSample]) -> int | None:
    """Return how many bytes the shares can have moved since they were last read.

    They hardly move while the same processes touch few new pages. A page fault may have copied a
    shared page, so each counts as one page. Return None if a process has come or gone.
    """
    if [each.pid for each in sampled] != [each.pid for each in previous.processes]:
        return None
    drift = previous.drift
    for old, new in zip(previous.processes, sampled, strict=True):
        copied = (new.counters.faults - old.counters.faults) * _PAGE
        drift += max(copied, abs(new.counters.resident - old.counters.resident))
    return drift


def _shares(
    sampled: Sequence[ProcessSample], wholes: Sequence[Share], forks: set[int]
) -> list[Share]:
    """Read each process's share, and correct two cases in which memory would be counted twice."""
    table, shares, pids = processes.machine, [], {each.pid for each in sampled}
    found = [table.share(r.pid) or whole for r, whole in zip(sampled, wholes, strict=True)]
    for process, (share, charged) in zip(sampled, found, strict=True):
        resident, faults = process.counters.resident, process.counters.faults
        is_new_fork = process.pid in forks and faults < _FAULTS_BEFORE_EXEC
        if is_new_fork and process.parent in pids and 4 * share > 3 * resident:
            # This must be the child of a vfork, which runs in its parent's memory, all of which the
            # system reports for both. After a real fork it would have half of each page at most.
            share = 0
        # If the process has exited meanwhile, its share is also in those that were read after it.
        share = min(share, table.counters(process.pid).resident)
        shares.append(Share(share, min(charged, share)))
    return shares
