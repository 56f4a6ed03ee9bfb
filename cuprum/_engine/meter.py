"""Samples a run's tree for its limits, and takes a snapshot before a timeout or a limit ends it."""

from collections.abc import Callable
from functools import partial

from cuprum._core import events, limits
from cuprum._core.idle import judge
from cuprum._core.limits import Use
from cuprum._core.state import CleanupScope, Outcome, PipePhase, RunPhase, State
from cuprum._core.timeouts import earliest
from cuprum._core.usage import charge_of
from cuprum._engine.loop import Loop
from cuprum._engine.plan import Plan, Route
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Callback, Probe, Query, Sample, SearchResult, Snapshot
from cuprum._host.callbacks import do_nothing

_LIMITED = (RunPhase.RUNNING, RunPhase.DRAINING, RunPhase.STOPPING)
_EXPLAINED = (Outcome.TIMED_OUT, Outcome.RESOURCE_LIMIT)
_NO_USE = Use()


def needs_a_meter(plan: Plan, state: State) -> bool:
    """Whether the run has anything that could end it and would then have to be explained."""
    return bool(state.timeout or state.idle or state.policy.limits or plan.has_budget)


class Meter:
    """That of one run, on the supervisor's thread. The looking is done on another thread, which
    nothing waits for: the system may take any time to answer for a process that is stuck."""

    def __init__(self, loop: Loop, run: SharedRun, emit: Callable[[events.Event], None]) -> None:
        self._loop = loop
        self._run = run
        self._emit: Callable[[events.Event], None] | None = emit
        self._timers: dict[str, int] = {}
        self._situation: object = None
        self._pace: limits.Pace | None = None
        self._sample: Sample | None = None
        self._use = _NO_USE
        """At the latest sample."""
        self._snapshot: Snapshot | None = None
        self._explained = False

    def review(self) -> None:
        """After each step of the reducer, and before its effects."""
        state = self._run.state
        situation = state.phase, state.budget, state.stages[0].pid
        if situation == self._situation or state.stages[0].pid is None:
            return
        self._situation = situation
        if state.cause in _EXPLAINED and not self._explained:
            self._keep_snapshot()
        self._cancel("snapshot")
        if state.phase is RunPhase.RUNNING and (limit := earliest(state.timeout, state.budget)):
            self._snapshot = None
            self._snapshot_before(limit.length, limit.expires_at)
        elif state.phase is RunPhase.STOPPING and self._explained and state.policy.grace:
            # Whatever ignores the stop signal goes on using CPU time until it is killed.
            self._snapshot_before(state.policy.grace, self._loop.system.now() + state.policy.grace)
        if state.policy.limits is not None and self._pace is None:
            self._pace = limits.pace_from(self._loop.system.now())
            self._call_at("sample", self._pace.sample_at, self._ask_for_sample)

    def pass_on(self, sampled: events.Sampled) -> None:
        """A sample that is going to end the run as idle waits for a snapshot of the tree."""
        idle, emit = self._run.state.idle, self._emit
        if emit is None:
            return
        if idle and judge(idle, *sampled) is None:
            self.after_snapshot(lambda: emit(sampled._replace(now=self._loop.system.now())))
        else:
            emit(sampled)

    def close(self) -> None:
        self._emit = None  # It refers back to us.
        for name in tuple(self._timers):
            self._cancel(name)

    # Samples

    def _ask_for_sample(self) -> None:
        state = self._run.state
        if state.phase in _LIMITED and state.policy.limits is not None:
            self._ask(Probe(state.policy.limits, self._sample), self._sampled)

    def _sampled(self, finding: SearchResult | Exception) -> None:
        run, resource_limits = self._run, self._run.state.policy.limits
        assert resource_limits is not None and self._pace is not None
        if run.done:
            return
        if isinstance(finding, Exception):  # Not being able to look is no reason to end a run.
            run.fault = run.fault or finding
        elif finding.sample is not None and finding.sample is not self._sample:
            self._sample = sample = finding.sample
            self._record(sample)
            run.ledger.saw_the_end, most = True, run.ledger.use()
            memory = charge_of(sample.totals or sample.processes)
            self._use = Use(memory, most.cpu_time, len(sample.processes))
            if limits.excess(resource_limits, most):
                self.after_snapshot(self._report)
                return
            self._report()
        cores = 1 if self._sample is None else self._sample.cores
        self._pace = limits.paced(
            self._pace, resource_limits, self._loop.system.now(), self._use, cores
        )
        if self._sample is not None and self._sample.on_change is not None:
            self._sample.on_change(self._ask_for_sample)
        else:
            self._call_at("sample", self._pace.sample_at, self._ask_for_sample)

    def _record(self, sample: Sample) -> None:
        self._run.ledger.add(sample.totals or sample.processes, len(sample.processes))

    def _report(self) -> None:
        if self._emit is not None:
            self._emit(events.Measured(self._loop.system.now(), self._run.ledger.use()))

    # Snapshots

    def after_snapshot(self, then: Callback) -> None:
        """For an ending that could not be foreseen. ``then`` is called once, and soon."""
        name = f"hold {id(then)}"

        def go_on() -> None:
            if name in self._timers:
                self._cancel(name)
                then()
                self._snapshot = None

        if self._emit is not None:
            self._call_at(name, self._loop.system.now() + limits.LONGEST_HOLD, go_on)
            self._take_snapshot(go_on)

    def _snapshot_before(self, length: int, ends_at: int) -> None:
        self._call_at("snapshot", limits.snapshot_time(length, ends_at), self._take_snapshot)

    def _take_snapshot(self, then: Callback = do_nothing) -> None:
        self._snapshot = snapshot = new_snapshot(self._run)
        self._ask(snapshot, partial(self._snapshot_taken, snapshot, then))

    def _snapshot_taken(
        self, snapshot: Snapshot, then: Callback, finding: SearchResult | Exception
    ) -> None:
        if isinstance(finding, SearchResult) and finding.sample and not self._run.done:
            self._record(finding.sample)
            snapshot.is_recorded = True
        then()

    def _keep_snapshot(self) -> None:
        """As much as has been found by now. If it is not all, the latest sample has the rest."""
        run, snapshot, self._explained = self._run, self._snapshot, True
        if snapshot is None:
            return
        found = {each.pid: each for each in snapshot.found.copy()}
        if snapshot.is_recorded:
            run.ledger.saw_the_end = True
        elif self._sample is not None:
            found = {each.pid: each for each in self._sample.processes} | found
        run.tree, snapshot.is_wanted = tuple(found.values()), False

    # The loop

    def _ask(
        self, what: Probe | Snapshot, answer: Callable[[SearchResult | Exception], None]
    ) -> None:
        if (tree := self._run.launch.tree) is not None:
            self._loop.search(Query(tree, CleanupScope.EVERYTHING, look=what), answer)

    def _call_at(self, name: str, when: int, callback: Callback) -> None:
        if self._emit is not None:
            self._timers[name] = self._loop.call_at(when, callback)

    def _cancel(self, name: str) -> None:
        if name in self._timers:
            self._loop.cancel(self._timers.pop(name))


def new_snapshot(run: SharedRun) -> Snapshot:
    """From any thread."""
    route, number = run.plan.stages[0].descriptors[0]
    if run.state.write_ends[0] is PipePhase.OPEN:
        return Snapshot(run.launch.write_ends[0])
    return Snapshot(number if route in (Route.INHERIT, Route.DESCRIPTOR) else None)
