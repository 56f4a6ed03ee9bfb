"""Reads what the processes of one run are using, and what they are doing, on any thread.

Adding up resident sizes would count a page once for each process that shares it. The right figure
is each process's *share* (Linux's PSS), but that is slow to read. So shares are reused from the
previous sample until the *drift*, a bound on how far they can have moved since, grows too large.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cuprum._core.membership import Entry, walk_tree
from cuprum._core.usage import Charge, ProcessSample
from cuprum._engine.system import Probe, Sample, Snapshot
from cuprum._system import processes
from cuprum._system.posix.tree import PosixTree
from cuprum._system.processes.table import Share

_CORES = os.cpu_count() or 1
_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_DRIFT = 16_000_000
_FAULTS_BEFORE_EXEC = 128


def begin_snapshot(tree: PosixTree, snapshot: Snapshot) -> None:
    """Describe the stages and their descendants first. Finding those takes no search of the host,
    so they are in the snapshot even if the supervisor cannot wait for the rest."""
    table, confirmed = processes.host, set[int]()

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


def look_at(tree: PosixTree, entries: list[Entry], look: Probe | Snapshot | None) -> Sample | None:
    if look is None:
        return None
    entries = list(_parents_first(entries))
    sampled = [_process_sample(tree, entry) for entry in entries]
    if isinstance(look, Probe):
        return _sample(sampled, {entry.pid for entry in entries if entry.is_fork}, look)
    found = {each.pid: each for each in look.found}
    for process in sampled:
        if process.pid not in found and look.is_wanted:
            found[process.pid] = _described(process, look)
            look.found.append(found[process.pid])
    return Sample(tuple(r._replace(peak=found.get(r.pid, r).peak) for r in sampled), _CORES)


def _parents_first(entries: list[Entry]) -> Iterator[Entry]:
    """The entries were read in the order of their pids. Once those have wrapped round, that can put
    a child before its parent, so it is read again."""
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
        if (again := processes.host.entry(pid)) and again.started == by_pid[pid].started:
            yield again


def _process_sample(tree: PosixTree, entry: Entry) -> ProcessSample:
    stage, is_stage = 0 if tree.has_one_stage else None, False
    for index, child in enumerate(tree.children):
        if child.pid in (entry.pid, entry.session):
            stage, is_stage = index, child.pid == entry.pid
    counters = entry.counters or processes.host.counters(entry.pid)
    identity = entry.pid, entry.parent, entry.started, entry.name, stage, is_stage
    # Nothing is charged until a sample has told the pages of files from the rest.
    return ProcessSample(*identity, counters, charge=Charge())


def _described(process: ProcessSample, snapshot: Snapshot) -> ProcessSample:
    table, pid = processes.host, process.pid
    waiting_for = table.waiting_for(pid, snapshot.stdin)
    return process._replace(peak=table.peak(pid), argv=table.argv(pid), waiting_for=waiting_for)


def _sample(sampled: list[ProcessSample], forks: set[int], probe: Probe) -> Sample:
    table, previous = processes.host, probe.previous
    before = () if previous is None else previous.processes
    # The first seven fields end with the counters. If none has changed, no memory has either.
    if previous is not None and [r[:7] for r in sampled] == [r[:7] for r in before]:
        return previous
    drift = None if previous is None else _drift(previous, sampled)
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
    unbacked = processes.host.unbacked(process.pid)
    return process.counters.resident if unbacked is None else unbacked


def _may_hide_dirty_pages(whole: Share, limit: int | None) -> bool:
    """A lone process shares nothing with its tree. So the slow reading is needed only to learn
    which of its pages of files are dirty, and only if there are enough of them to matter."""
    if limit is None:
        return False
    return whole.resident > limit or whole.resident - whole.charged > _MOST_DRIFT


def _drift(previous: Sample, sampled: Sequence[ProcessSample]) -> int | None:
    """Shares are slow to read, and hardly move while the same processes touch few new pages."""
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
    table, shares, pids = processes.host, [], {each.pid for each in sampled}
    found = [table.share(r.pid) or whole for r, whole in zip(sampled, wholes, strict=True)]
    for process, (share, charged) in zip(sampled, found, strict=True):
        resident, faults = process.counters.resident, process.counters.faults
        is_new_fork = process.pid in forks and faults < _FAULTS_BEFORE_EXEC
        if is_new_fork and process.parent in pids and 4 * share > 3 * resident:
            # After a fork it would have half of each page at most. After a vfork it runs in its
            # parent's memory, all of which the system reports for both.
            share = 0
        # If it has exited meanwhile, those that were read after it have inherited its share.
        share = min(share, table.counters(process.pid).resident)
        shares.append(Share(share, min(charged, share)))
    return shares
