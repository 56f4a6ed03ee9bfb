"""What a run has used, pieced together from its stages' exits and from samples of its tree.

An exit tells the CPU time of a stage and of the descendants that it waited for. Daemons, and
descendants that are killed along with their parent, are known only from samples. Every total here
errs on the low side, so that no run is ended for what it did not use.

Memory has two figures. The peak that a result reports is all that was resident, as other tools
report it. What is *charged* to a limit leaves out the clean pages of files, which the system can
drop whenever it needs the room. A peak that POSIX records does not say how much of it they were,
so there only samples are charged.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from cuprum._core.limits import Use

Figures: TypeAlias = tuple[int | None, int | None]
"""CPU time and peak memory. None is not known."""


class Counters(NamedTuple):
    """What the system counts for one process, in nanoseconds, page faults and bytes."""

    cpu: int = 0
    reaped_cpu: int = 0
    """That of the descendants that it has waited for."""
    faults: int = 0
    reaped_faults: int = 0
    resident: int = 0


class Charge(NamedTuple):
    """The bytes of one process that count towards a memory limit."""

    whole: int = 0
    """With all the pages that it shares."""
    share: int = 0
    """With each of those split among the processes that hold it."""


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
    """That of the largest process."""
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


class _Tally:
    """What some processes of one stage add up to."""

    def __init__(self) -> None:
        self.family_cpu = self.daemon_cpu = self.seen_faults = self.faults = self.peak = 0

    def add_cpu(self, account: _Account, cpu: int) -> None:
        if account.in_family:
            self.family_cpu += cpu
        else:
            self.daemon_cpu += cpu


class Ledger:
    """The accounts of one run. The supervisor writes it, and callers read it at the end."""

    def __init__(self) -> None:
        self.exits: dict[int, Rusage | None] = {}
        self.saw_the_end = False
        """Whether the tree was seen shortly before it ended, so that ``left_others`` is covered."""
        self._accounts: dict[int, _Account] = {}
        self._ended: dict[int | None, _Tally] = defaultdict(_Tally)
        self._tallies: dict[int | None, _Tally] = {}
        self._peak = self._most_charged = self._most_processes = 0

    def add(self, sampled: Sequence[ProcessSample], processes: int) -> None:
        """Each parent has to be listed, and to have been read, before its children. Otherwise a
        child that is reaped in between would count twice."""
        self._close_accounts({(each.pid, each.started) for each in sampled})
        earlier, self._accounts = self._accounts, {}
        for process in sampled:
            self._accounts[process.pid] = self._updated(earlier.get(process.pid), process)
        self._add_up()
        self._peak = max(self._peak, memory_of(sampled))
        peaks = [each.peak for each in sampled if each.charge is None]
        self._most_charged = max(self._most_charged, charge_of(sampled), *peaks)
        self._most_processes = max(self._most_processes, processes)

    def _close_accounts(self, alive: set[tuple[int, float]]) -> None:
        """Children first, so that each hands its time on to a parent whose account is open."""
        accounts = self._accounts
        for pid in reversed(list(accounts)):
            account = accounts[pid]
            process = account.process
            if (pid, process.started) in alive:
                continue
            del accounts[pid]
            self._ended[account.stage].seen_faults += process.counters.faults
            if parent := accounts.get(process.parent):
                below = parent.ended_below + account.cpu
                accounts[process.parent] = parent._replace(ended_below=below)
            else:
                self._ended[account.stage].add_cpu(account, account.cpu)

    def _updated(self, account: _Account | None, process: ProcessSample) -> _Account:
        parent, stage = self._accounts.get(process.parent), process.stage
        below = 0 if account is None else account.ended_below
        # A stage can be seen before its launch has recorded it, so None is open to correction.
        if account is not None and account.stage is not None:
            stage = account.stage
        elif parent is not None:
            stage = parent.stage
        in_family = process.is_stage or (parent is not None and parent.in_family)
        # The system's figure has the children that we never saw, and ours those never waited for.
        return _Account(process, stage, in_family, max(below, process.counters.reaped_cpu))

    def _add_up(self) -> None:
        by_stage: dict[int | None, list[_Account]] = {s: [] for s in (*self._ended, *self._tallies)}
        for account in self._accounts.values():
            by_stage.setdefault(account.stage, []).append(account)
        for stage, accounts in by_stage.items():
            tally, ended = self._tallies.setdefault(stage, _Tally()), self._ended[stage]
            sampled = [account.process for account in accounts]
            tally.family_cpu, tally.daemon_cpu = ended.family_cpu, ended.daemon_cpu
            for account in accounts:
                tally.add_cpu(account, account.cpu)
            own = sum(each.counters.faults for each in sampled)
            reaped = sum(each.counters.reaped_faults for each in sampled)
            tally.seen_faults = ended.seen_faults + own
            tally.faults = max(tally.faults, own + reaped)
            tally.peak = max(tally.peak, memory_of(sampled), *(each.peak for each in sampled))

    def use(self) -> Use:
        """The most that is known to have been used so far, as limits count it."""
        exits = filter(None, self.exits.values())
        peaks = [each.peak for each in exits if not (each.peak_is_hidden or each.peak_has_files)]
        cpu = sum(map(self._cpu_of, {*self._tallies, *self.exits}))
        return Use(max([self._most_charged, *peaks]), cpu, self._most_processes)

    def of_stage(self, stage: int) -> Figures:
        return self._figures([stage], self._cpu_of(stage), self._peak_of(stage))

    def of_run(self, started_stages: Sequence[int]) -> Figures:
        peak = max([self._peak, *map(self._peak_of, {*self._tallies, *self.exits})])
        return self._figures(started_stages, self.use().cpu_time, peak)

    def _figures(self, stages: Sequence[int], cpu: int, peak: int) -> Figures:
        peak_is_known = True
        for stage in stages:
            rusage = self.exits.get(stage)
            if rusage is None or (rusage.left_others and not self.saw_the_end):
                return None, None
            if (
                rusage.peak_is_hidden
                and rusage.peak > peak
                and not self._saw_it_grow(stage, rusage)
            ):
                peak_is_known = False
        return (cpu, peak if peak_is_known else None) if stages else (None, None)

    def _saw_it_grow(self, stage: int, rusage: Rusage) -> bool:
        """Memory is taken by page faults. If nearly all of them happened in processes that we then
        saw, no peak can have been far above what we saw."""
        tally = self._tallies.get(stage, _NOTHING)
        return 8 * tally.seen_faults > 7 * max(rusage.faults, tally.faults)

    def _cpu_of(self, stage: int | None) -> int:
        tally, rusage = self._tallies.get(stage, _NOTHING), self._exit_of(stage)
        return max(tally.family_cpu, rusage.cpu) + tally.daemon_cpu

    def _peak_of(self, stage: int | None) -> int:
        seen, rusage = self._tallies.get(stage, _NOTHING).peak, self._exit_of(stage)
        return seen if rusage.peak_is_hidden else max(seen, rusage.peak)

    def _exit_of(self, stage: int | None) -> Rusage:
        return (None if stage is None else self.exits.get(stage)) or _NOT_EXITED


_NOTHING = _Tally()
_NOT_EXITED = Rusage(0, 0)


def memory_of(sampled: Sequence[ProcessSample]) -> int:
    """Shares leave out part of each page that strangers hold too, such as those of the C library.
    So the largest process can be more than their sum."""
    return max([sum(each.share for each in sampled), *(r.counters.resident for r in sampled)])


def charge_of(sampled: Sequence[ProcessSample]) -> int:
    """The part of ``memory_of`` that counts towards a limit."""
    charges = [each.charge or Charge(each.counters.resident, each.share) for each in sampled]
    return max([sum(each.share for each in charges), *(each.whole for each in charges)])
