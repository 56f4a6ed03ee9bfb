"""Works out the CPU time and the memory that a run has used.

There are two sources. When a stage exits, the system tells us the CPU time of the stage and of the
descendants that it waited for. Daemons, and descendants that are killed along with their parent,
are known only from samples of the tree. The ``Ledger`` combines the two without counting anything
twice. Every total errs on the low side, so that no run is ended for something that it did not use.

The ledger has an *account* for each live process, and a *tally* for each stage, which adds up that
stage's processes. A stage's *family* is the stage and those processes whose chain of parents still
leads to it. The stage's exit may count their CPU time again, so we take the larger of the two
figures. The CPU time of the other processes, here called daemons, is added on top.

Memory has two figures. The peak that a result reports is all that was resident, as other tools
report it. What is *charged* to a limit leaves out the clean pages of files, which the system can
drop whenever it needs the room. The peak that POSIX records for a process does not say how much of
it was such pages, so on POSIX only samples are charged.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from cuprum._core.limits import Use

Figures: TypeAlias = tuple[int | None, int | None]
"""CPU time and peak memory. Either is None if it is not known."""


class Counters(NamedTuple):
    """What the system counts for one process, in nanoseconds, page faults and bytes."""

    cpu: int = 0
    reaped_cpu: int = 0
    """The CPU time of the descendants that it has waited for."""
    faults: int = 0
    reaped_faults: int = 0
    resident: int = 0


class Charge(NamedTuple):
    """The bytes of one process that count towards a memory limit."""

    whole: int = 0
    """The process's memory, with each page that it shares with other processes counted in full."""
    share: int = 0
    """The process's memory, with each shared page split among the processes that hold it."""


class ProcessSample(NamedTuple):
    """One live process, in a sample or a snapshot."""

    pid: int
    parent: int
    started: float
    name: str
    stage: int | None
    """The stage that it stems from, if that can be told."""
    is_stage: bool
    counters: Counters
    peak: int = 0
    """The most memory that the process has ever had resident."""
    share: int = 0
    """Its part of the tree's memory: a page that several processes hold is split among them."""
    argv: tuple[str, ...] = ()
    waiting_for: str | None = None
    charge: Charge | None = None
    """What counts towards a memory limit. It is None if the figures above include no pages of
    files, and so can be charged as they are."""


class Rusage(NamedTuple):
    """What the exit of a stage tells of it, and of the descendants that it waited for."""

    cpu: int
    peak: int
    """The most that any one of those processes had resident."""
    peak_may_be_inherited: bool = False
    """True if ``peak`` may be that of the user's program, which the child inherited before its
    ``exec``. It is then only an upper bound on the stage's real peak."""
    faults: int = 0
    left_others: bool = False
    """True if the stage may have had descendants that it did not wait for, which these figures
    omit."""
    peak_has_files: bool = False
    """True if ``peak`` may include clean pages of files, and so cannot be charged to a limit."""


class _Account(NamedTuple):
    """One process, as it was last seen."""

    process: ProcessSample
    stage: int | None
    in_family: bool
    """True if the process's chain of parents leads to the stage, whose exit may therefore count
    it."""
    ended_below: int
    """The CPU time of its descendants that have ended."""

    @property
    def cpu(self) -> int:
        return self.process.counters.cpu + self.ended_below


class _Tally(NamedTuple):
    """What some processes of one stage add up to."""

    family_cpu: int = 0
    daemon_cpu: int = 0
    seen_faults: int = 0
    """The page faults that samples have shown in the processes that made them."""
    faults: int = 0
    """The most page faults that any sample has counted, including those of reaped children that we
    never saw. ``Ledger._saw_it_grow`` compares this with ``seen_faults``."""
    peak: int = 0


_NO_TALLY = _Tally()
_NOT_EXITED = Rusage(0, 0)
_Tallies: TypeAlias = Mapping[int | None, _Tally]
"""Tallies by the index of their stage. The key None is for processes whose stage is not known."""


class Ledger(NamedTuple):
    """All that is known of what one run has used. Each sample and each exit gives a new ledger."""

    exits: Mapping[int, Rusage | None] = MappingProxyType({})
    saw_the_end: bool = False
    """True if the tree was sampled shortly before it ended. We then know of the descendants that a
    stage's exit leaves out (see ``Rusage.left_others``)."""
    accounts: Mapping[int, _Account] = MappingProxyType({})
    """The processes of the latest sample, by pid, with each parent before its children."""
    ended: _Tallies = MappingProxyType({})
    """What the processes that have exited had used. If such a process had a parent with an account,
    its CPU time is in that account instead."""
    tallies: _Tallies = MappingProxyType({})
    """What all the processes that were ever sampled have used."""
    peak: int = 0
    most_charged: int = 0
    most_processes: int = 0

    def with_exit(self, stage: int, rusage: Rusage | None) -> "Ledger":
        return self._replace(exits={**self.exits, stage: rusage})

    def with_sample(self, sampled: Sequence[ProcessSample], processes: int) -> "Ledger":
        """Return the ledger with one more sample entered. ``processes`` is how many were alive.

        Each parent has to be listed, and to have been read, before its children. Otherwise a child
        that is reaped in between would count twice: once as itself, and once in its parent's
        ``reaped_cpu``.
        """
        surviving, ended = _close_accounts(self.accounts, self.ended, sampled)
        accounts: dict[int, _Account] = {}
        for process in sampled:
            earlier, parent = surviving.get(process.pid), accounts.get(process.parent)
            accounts[process.pid] = _updated_account(earlier, parent, process)
        peaks = [each.peak for each in sampled if each.charge is None]
        return self._replace(
            accounts=accounts,
            ended=ended,
            tallies=_updated_tallies(self.tallies, ended, accounts),
            peak=max(self.peak, memory_of(sampled)),
            most_charged=max(self.most_charged, charge_of(sampled), *peaks),
            most_processes=max(self.most_processes, processes),
        )

    def use(self) -> Use:
        """The most that is known to have been used so far, as limits count it."""
        exits = [each for each in self.exits.values() if each and not each.peak_may_be_inherited]
        peaks = [each.peak for each in exits if not each.peak_has_files]
        cpu = sum(map(self._cpu_of, {*self.tallies, *self.exits}))
        return Use(max([self.most_charged, *peaks]), cpu, self.most_processes)

    def of_stage(self, stage: int) -> Figures:
        """Return the figures that a result reports for one stage."""
        return self._figures([stage], self._cpu_of(stage), self._peak_of(stage))

    def of_run(self, started_stages: Sequence[int]) -> Figures:
        """Return the figures that a result reports for the whole run."""
        peak = max([self.peak, *map(self._peak_of, {*self.tallies, *self.exits})])
        return self._figures(started_stages, self.use().cpu_time, peak)

    def _figures(self, stages: Sequence[int], cpu: int, peak: int) -> Figures:
        """Return ``cpu`` and ``peak``, with None in place of either if it may be far too low."""
        peak_is_known = True
        for stage in stages:
            rusage = self.exits.get(stage)
            if rusage is None or (rusage.left_others and not self.saw_the_end):
                return None, None
            if rusage.peak_may_be_inherited and rusage.peak > peak:
                peak_is_known = peak_is_known and self._saw_it_grow(stage, rusage)
        return (cpu, peak if peak_is_known else None) if stages else (None, None)

    def _saw_it_grow(self, stage: int, rusage: Rusage) -> bool:
        """Whether our samples can stand in for a peak that the stage's exit does not reveal.

        A process gains memory through page faults. If more than seven eighths of the stage's faults
        showed up in processes that we sampled, no peak can have been far above what we saw.
        """
        tally = self.tallies.get(stage, _NO_TALLY)
        return 8 * tally.seen_faults > 7 * max(rusage.faults, tally.faults)

    def _cpu_of(self, stage: int | None) -> int:
        """Return a stage's CPU time, counting its family from either the samples or the exit."""
        tally, rusage = self.tallies.get(stage, _NO_TALLY), self._exit_of(stage)
        return max(tally.family_cpu, rusage.cpu) + tally.daemon_cpu

    def _peak_of(self, stage: int | None) -> int:
        seen, rusage = self.tallies.get(stage, _NO_TALLY).peak, self._exit_of(stage)
        return seen if rusage.peak_may_be_inherited else max(seen, rusage.peak)

    def _exit_of(self, stage: int | None) -> Rusage:
        return (None if stage is None else self.exits.get(stage)) or _NOT_EXITED


EMPTY_LEDGER = Ledger()


def _close_accounts(
    accounts: Mapping[int, _Account], ended: _Tallies, sampled: Sequence[ProcessSample]
) -> tuple[Mapping[int, _Account], _Tallies]:
    """Close the accounts of the processes that are missing from a new sample, and so have exited.

    Return the accounts that remain, and the ``ended`` tallies with the closed accounts added.
    """
    alive = {(each.pid, each.started) for each in sampled}
    surviving, ended = dict(accounts), dict(ended)
    # Children go first, so that each hands its time on to a parent whose account is still open.
    for pid in reversed(list(accounts)):
        account = surviving[pid]
        process = account.process
        if (pid, process.started) in alive:
            continue
        del surviving[pid]
        tally = ended.get(account.stage, _NO_TALLY)
        if parent := surviving.get(process.parent):
            below = parent.ended_below + account.cpu
            surviving[process.parent] = parent._replace(ended_below=below)
        elif account.in_family:
            tally = tally._replace(family_cpu=tally.family_cpu + account.cpu)
        else:
            tally = tally._replace(daemon_cpu=tally.daemon_cpu + account.cpu)
        seen_faults = tally.seen_faults + process.counters.faults
        ended[account.stage] = tally._replace(seen_faults=seen_faults)
    return surviving, ended


def _updated_account(
    earlier: _Account | None, parent: _Account | None, process: ProcessSample
) -> _Account:
    """Return a process's account after a sample, from its earlier account and its parent's."""
    stage = process.stage
    # A process keeps the stage that it was first given. But a sample can see a stage before the
    # launch has recorded it, so a stage of None may be corrected later.
    if earlier is not None and earlier.stage is not None:
        stage = earlier.stage
    elif parent is not None:
        stage = parent.stage
    in_family = process.is_stage or (parent is not None and parent.in_family)
    # The system counts the children that were waited for, even those that we never saw. We count
    # those that we saw, even if nobody waited for them. Both are lower bounds, so take the larger.
    below = max(0 if earlier is None else earlier.ended_below, process.counters.reaped_cpu)
    return _Account(process, stage, in_family, below)


def _updated_tallies(
    earlier: _Tallies, ended: _Tallies, accounts: Mapping[int, _Account]
) -> _Tallies:
    """Add up the live accounts and the ``ended`` tallies for each stage."""
    by_stage: dict[int | None, list[_Account]] = {stage: [] for stage in (*ended, *earlier)}
    for account in accounts.values():
        by_stage.setdefault(account.stage, []).append(account)
    tallies = {}
    for stage, live in by_stage.items():
        before, gone = earlier.get(stage, _NO_TALLY), ended.get(stage, _NO_TALLY)
        sampled = [account.process for account in live]
        own_faults = sum(each.counters.faults for each in sampled)
        reaped_faults = sum(each.counters.reaped_faults for each in sampled)
        tallies[stage] = _Tally(
            family_cpu=gone.family_cpu + sum(each.cpu for each in live if each.in_family),
            daemon_cpu=gone.daemon_cpu + sum(each.cpu for each in live if not each.in_family),
            seen_faults=gone.seen_faults + own_faults,
            faults=max(before.faults, own_faults + reaped_faults),
            peak=max(before.peak, memory_of(sampled), *(each.peak for each in sampled)),
        )
    return tallies


def memory_of(sampled: Sequence[ProcessSample]) -> int:
    """Return how much memory the sampled processes have resident between them.

    This is normally the sum of their shares. But a share leaves out part of each page that
    unrelated processes hold too, such as those of the C library. So the largest single process can
    have more than that sum, and we then use its figure.
    """
    return max([sum(each.share for each in sampled), *(r.counters.resident for r in sampled)])


def charge_of(sampled: Sequence[ProcessSample]) -> int:
    """The part of ``memory_of`` that counts towards a limit."""
    charges = [each.charge or Charge(each.counters.resident, each.share) for each in sampled]
    return max([sum(each.share for each in charges), *(each.whole for each in charges)])
