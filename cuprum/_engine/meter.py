"""Takes the samples and snapshots that ``_core/meter.py`` asks for, and enters them in the ledger.

This is to that reducer what the executor is to the run's own, and nothing here decides.
"""

from collections.abc import Callable
from functools import partial

from cuprum._core import events
from cuprum._core import meter as core
from cuprum._core.limits import Use
from cuprum._core.meter import MeterAction
from cuprum._core.state import CleanupScope, PipePhase, State
from cuprum._core.usage import charge_of
from cuprum._engine.plan import Plan, Route
from cuprum._engine.shared import SharedRun
from cuprum._engine.supervisor import Answer, Loop
from cuprum._engine.system import Probe, Query, Sample, SearchResult, Snapshot


def needs_a_meter(plan: Plan, state: State) -> bool:
    """Whether a timeout or a limit could end the run, so that its error would show the tree."""
    return bool(state.timeout or state.idle or state.policy.limits or plan.has_budget)


class Meter:
    """The meter of one run, on the supervisor's thread.

    Processes are read on another thread, which nothing waits for, because the system may take any
    time to answer for a process that is stuck.
    """

    def __init__(self, loop: Loop, run: SharedRun, emit: Callable[[events.Event], None]) -> None:
        self._loop = loop
        self._now = loop.system.now
        self._run = run
        self._emit: Callable[[events.Event], None] | None = emit
        """Steps the run's reducer. None once the run is over."""
        self._state = core.MeterState()
        self._tick_at: int | None = None
        self._timer: int | None = None
        self._sample: Sample | None = None
        self._snapshot: Snapshot | None = None

    def step(self, event: core.MeterEvent) -> None:
        """An effect may step the run's reducer, which calls this again. So the new state and its
        timer are in place before any effect is applied."""
        if self._emit is None:
            return
        self._state, effects = core.step(self._state, self._run.state, event)
        self._set_timer(core.next_tick(self._state))
        for effect in effects:
            self._apply(effect)

    def close(self) -> None:
        # ``_emit`` leads back to us, and a cycle would keep the run's output until a collection.
        self._emit = None
        self._set_timer(None)

    def _set_timer(self, when: int | None) -> None:
        if when != self._tick_at:
            if self._timer is not None:
                self._loop.cancel(self._timer)
            self._tick_at = when
            self._timer = None if when is None else self._loop.call_at(when, self._timer_fired)

    # Effects

    def _apply(self, effect: core.MeterEffect) -> None:
        if self._emit is None:  # An earlier effect of the same step has finished the run.
            return
        match effect:
            case events.Sampled():
                self._emit(effect._replace(now=self._now()))
            case MeterAction.REPORT_USE:
                self._emit(events.Measured(self._now(), self._run.ledger.use()))
            case MeterAction.TAKE_SAMPLE:
                limits = self._run.state.policy.limits
                assert limits is not None
                self._search(Probe(limits, self._sample), self._sample_taken)
            case MeterAction.AWAIT_CHANGE:
                assert self._sample is not None and self._sample.on_change is not None
                self._sample.on_change(lambda: self.step(core.TreeChanged(self._now())))
            case MeterAction.TAKE_SNAPSHOT:
                self._snapshot = new_snapshot(self._run)
                self._search(self._snapshot, partial(self._snapshot_taken, self._snapshot))
            case MeterAction.KEEP_SNAPSHOT | MeterAction.KEEP_PARTIAL_SNAPSHOT:
                self._keep_snapshot(is_complete=effect is MeterAction.KEEP_SNAPSHOT)

    def _search(self, look: Probe | Snapshot, answer: Answer) -> None:
        if (tree := self._run.launch.tree) is not None:
            self._loop.search(Query(tree, CleanupScope.EVERYTHING, look=look), answer)

    def _keep_snapshot(self, is_complete: bool) -> None:
        run, snapshot = self._run, self._snapshot
        assert snapshot is not None
        # The search's thread may still be adding to the list, so we work on a copy.
        found = {each.pid: each for each in snapshot.found.copy()}
        if is_complete:
            run.ledger = run.ledger._replace(saw_the_end=True)
        elif self._sample is not None:
            found = {each.pid: each for each in self._sample.processes} | found
        run.tree, snapshot.is_wanted = tuple(found.values()), False

    # Events

    def _timer_fired(self) -> None:
        self._tick_at = self._timer = None
        self.step(core.TimerFired(self._now()))

    def _sample_taken(self, finding: SearchResult | Exception) -> None:
        run, use = self._run, None
        if run.done:
            return
        if isinstance(finding, Exception):  # Not being able to look is no reason to end a run.
            run.fault = run.fault or finding
        elif (sample := finding.sample) is not None and sample is not self._sample:
            self._sample = sample
            self._record(sample)
            run.ledger = run.ledger._replace(saw_the_end=True)
            memory = charge_of(sample.totals or sample.processes)
            use = Use(memory, run.ledger.use().cpu_time, len(sample.processes))
        latest = self._sample or Sample((), cores=1)
        announces_changes = latest.on_change is not None
        self.step(
            core.SampleTaken(self._now(), use, run.ledger.use(), latest.cores, announces_changes)
        )

    def _snapshot_taken(self, snapshot: Snapshot, finding: SearchResult | Exception) -> None:
        sample = finding.sample if isinstance(finding, SearchResult) else None
        if sample is not None and not self._run.done:
            self._record(sample)
        if snapshot is self._snapshot:
            self.step(core.SnapshotTaken(self._now(), complete=sample is not None))

    def _record(self, sample: Sample) -> None:
        counted = sample.totals or sample.processes
        self._run.ledger = self._run.ledger.with_sample(counted, len(sample.processes))


def new_snapshot(run: SharedRun) -> Snapshot:
    """An empty snapshot that knows the run's input. Any thread may call this."""
    route, number = run.plan.stages[0].descriptors[0]
    if run.state.write_ends[0] is PipePhase.OPEN:
        return Snapshot(run.launch.write_ends[0])
    return Snapshot(number if route in (Route.INHERIT, Route.DESCRIPTOR) else None)
