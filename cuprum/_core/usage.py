"""What a run has used, pieced together from its stages' exits and from samples of its tree.

An exit tells the CPU time of a stage and of the descendants that it waited for. Daemons, and
descendants that are killed along with their parent, are known only from samples. Every total here
errs on the low side, so that no run is ended for what it did not use.

Memory has two figures. The peak that a result reports is all that was resident, as other tools
report it. What is *charged* to a limit leaves out the clean pages of files, which the system can
drop whenever it needs the room. A peak that POSIX records does not say how much of it they were,
so there only samples are charged.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from cuprum._core.limits import Use

Figures: TypeAlias = tuple[int | None, int | None]
"""CPU time and peak memory. None is not known."""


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
    """Each page that it shares with other processes is counted in full."""
    share: int = 0
    """Each shared page is split among the processes that hold it."""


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
    """The most that it has had resident."""
    share: int = 0
    """Its part of the tree's memory: a page that several processes hold is split among them."""
    argv: tuple[str, ...] = ()
    waiting_for: str | None = None
    charge: Charge | None = None
    """None if the figures above have no pages of files in them, and so count as they are."""


class Rusage(NamedTuple):
    """What the exit of a stage tells of it, and of the descendants that it waited for."""

    cpu: int
    peak: int
    """The most that any one of those processes had resident."""
    peak_is_hidden: bool = False
    """``peak`` may be the host's own from before ``exec``, and so is only an upper bound."""
    faults: int = 0
    left_others: bool = False
    """It may have had descendants that it did not wait for."""
    peak_has_files: bool = False
    """``peak`` may have clean pages of files in it, and so is not charged."""


class _Account(NamedTuple):
    """One process, as it was last seen."""

    process: ProcessSample
    stage: int | None
    in_family: bool
    """Whether its parents lead up to the stage, whose exit may therefore count it."""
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
    """The most that any sample has counted, with those of children that we never saw."""
    peak: int = 0


_NO_TALLY = _Tally()
_NOT_EXITED = Rusage(0, 0)
_Tallies: TypeAlias = Mapping[int | None, _Tally]
"""By stage. None stands for the processes whose stage cannot be told."""


class Ledger(NamedTuple):
    """The accounts of one run. Each sample and each exit gives a new ledger."""

    exits: Mapping[int, Rusage | None] = MappingProxyType({})
    saw_the_end: bool = False
    """Whether the tree was seen shortly before it ended, so that ``left_others`` is covered."""
    accounts: Mapping[int, _Account] = MappingProxyType({})
    """The processes of the latest sample, by pid, with each parent before its children."""
    ended: _Tallies = MappingProxyType({})
    """What the processes that have gone had used, unless a parent's account has taken it over."""
    tallies: _Tallies = MappingProxyType({})
    """What all the processes that were ever sampled have used."""
    peak: int = 0
    most_charged: int = 0
    most_processes: int = 0

    def with_exit(self, stage: int, rusage: Rusage | None) -> "Ledger":
        return self._replace(exits={**self.exits, stage: rusage})

    def with_sample(self, sampled: Sequence[ProcessSample], processes: int) -> "Ledger":
        """Each parent has to be listed, and to have been read, before its children. Otherwise a
        child that is reaped in between would count twice."""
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
        exits = filter(None, self.exits.values())
        peaks = [each.peak for each in exits if not (each.peak_is_hidden or each.peak_has_files)]
        cpu = sum(map(self._cpu_of, {*self.tallies, *self.exits}))
        return Use(max([self.most_charged, *peaks]), cpu, self.most_processes)

    def of_stage(self, stage: int) -> Figures:
        return self._figures([stage], self._cpu_of(stage), self._peak_of(stage))

    def of_run(self, started_stages: Sequence[int]) -> Figures:
        peak = max([self.peak, *map(self._peak_of, {*self.tallies, *self.exits})])
        return self._figures(started_stages, self.use().cpu_time, peak)

    def _figures(self, stages: Sequence[int], cpu: int, peak: int) -> Figures:
        """``cpu`` and ``peak``, with None for either if it may be far too low."""
        peak_is_known = True
        for stage in stages:
            rusage = self.exits.get(stage)
            if rusage is None or (rusage.left_others and not self.saw_the_end):
                return None, None
            if rusage.peak_is_hidden and rusage.peak > peak:
                peak_is_known = peak_is_known and self._saw_it_grow(stage, rusage)
        return (cpu, peak if peak_is_known else None) if stages else (None, None)

    def _saw_it_grow(self, stage: int, rusage: Rusage) -> bool:
        """Memory is taken by page faults. If nearly all of them happened in processes that we then
        saw, no peak can have been far above what we saw."""
        tally = self.tallies.get(stage, _NO_TALLY)
        return 8 * tally.seen_faults > 7 * max(rusage.faults, tally.faults)

    def _cpu_of(self, stage: int | None) -> int:
        tally, rusage = self.tallies.get(stage, _NO_TALLY), self._exit_of(stage)
        return max(tally.family_cpu, rusage.cpu) + tally.daemon_cpu

    def _peak_of(self, stage: int | None) -> int:
        seen, rusage = self.tallies.get(stage, _NO_TALLY).peak, self._exit_of(stage)
        return seen if rusage.peak_is_hidden else max(seen, rusage.peak)

    def _exit_of(self, stage: int | None) -> Rusage:
        return (None if stage is None else self.exits.get(stage)) or _NOT_EXITED


EMPTY_LEDGER = Ledger()


def _close_accounts(
    accounts: Mapping[int, _Account], ended: _Tallies, sampled: Sequence[ProcessSample]
) -> tuple[Mapping[int, _Account], _Tallies]:
    """The accounts and the ``ended`` tallies, once those that are not in the sample are closed."""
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
    stage = process.stage
    # A stage can be seen before its launch has recorded it, so None is open to correction.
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
    """Shares leave out part of each page that strangers hold too, such as those of the C library.
    So the largest process can be more than their sum."""
    return max([sum(each.share for each in sampled), *(r.counters.resident for r in sampled)])


def charge_of(sampled: Sequence[ProcessSample]) -> int:
    """The part of ``memory_of`` that counts towards a limit."""
    charges = [each.charge or Charge(each.counters.resident, each.share) for each in sampled]
    return max([sum(each.share for each in charges), *(each.whole for each in charges)])
