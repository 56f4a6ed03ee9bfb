"""Measures a run's processes, whenever the reducer in ``_core/meter.py`` asks.

A *sample* says how much memory and CPU time the processes are using, and is how resource limits are
enforced. A *snapshot* also says what each process is doing, so that the error for a timeout or a
limit can show what was stuck. Both are entered in the run's *ledger*, its accounts of what it has
used.

``Meter`` is to that reducer what ``Executor`` is to the run's own. Nothing here decides.
"""

from collections.abc import Callable
from functools import partial

from cuprum._core import events
from cuprum._core import meter as core
from cuprum._core.limits import Use
from cuprum._core.meter import MeterAction
from cuprum._core.state import CleanupScope, PipePhase, State
from cuprum._core.usage import charge_of
from cuprum._engine.loop import Answer, Loop
from cuprum._engine.plan import Plan, Route
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Query, Sample, SampleRequest, SearchResult, Snapshot


def needs_a_meter(plan: Plan, state: State) -> bool:
    """Whether a timeout or a limit could end the run, whose error would then list its processes."""
    return bool(state.timeout or state.idle or state.policy.limits or plan.has_budget)


class Meter:
    """The meter of one run, on the supervisor's thread.

    The processes are read on a search thread, and the supervisor never waits for that thread. The
    system can take any length of time to answer a question about a process that is stuck.
    """

    def __init__(self, loop: Loop, run: SharedRun, emit: Callable[[events.Event], None]) -> None:
        self._loop = loop
        self._now = loop.system.now
        self._run = run
        self._emit: Callable[[events.Event], None] | None = emit
        """Gives an event to the run's reducer. It is None once the run is over."""
        self._state = core.MeterState()
        self._sample: Sample | None = None
        self._snapshot: Snapshot | None = None

    def step(self, event: core.MeterEvent) -> None:
        """Give the meter's reducer an event, and carry out the effects that it returns.

        An effect may step the run's reducer, which calls this method again. So the new state and
        its timer have to be in place before any effect is applied.
        """
        if self._emit is None:
            return
        self._state, effects = core.step(self._state, self._run.state, event)
        self._loop.call_at(core.next_tick(self._state), self._timer_fired)
        for effect in effects:
            self._apply(effect)

    def close(self) -> None:
        # ``_emit`` leads back to us, and a cycle would keep the run's output until a collection.
        self._emit = None
        self._loop.call_at(None, self._timer_fired)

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
                self._search(SampleRequest(limits, self._sample), self._sample_taken)
            case MeterAction.AWAIT_CHANGE:
                assert self._sample is not None and self._sample.on_change is not None
                self._sample.on_change(lambda: self.step(core.TreeChanged(self._now())))
            case MeterAction.TAKE_SNAPSHOT:
                self._snapshot = new_snapshot(self._run)
                self._search(self._snapshot, partial(self._snapshot_taken, self._snapshot))
            case MeterAction.KEEP_SNAPSHOT | MeterAction.KEEP_PARTIAL_SNAPSHOT:
                self._keep_snapshot(is_complete=effect is MeterAction.KEEP_SNAPSHOT)

    def _search(self, measurement: SampleRequest | Snapshot, answer: Answer) -> None:
        if (tree := self._run.launch.tree) is not None:
            self._loop.search(Query(tree, CleanupScope.EVERYTHING, measurement=measurement), answer)

    def _keep_snapshot(self, is_complete: bool) -> None:
        """Publish the snapshot as the run's ``tree``. The latest sample fills in a partial one."""
        run, snapshot = self._run, self._snapshot
        assert snapshot is not None
        # The search's thread may still be appending to this list, so we work on a copy. Entries are
        # immutable and never removed, so the copy is valid as far as it goes.
        found = {each.pid: each for each in snapshot.found.copy()}
        if is_complete:
            run.ledger = run.ledger._replace(saw_the_end=True)
        elif self._sample is not None:
            found = {each.pid: each for each in self._sample.processes} | found
        run.tree, snapshot.is_wanted = tuple(found.values()), False

    # Events

    def _timer_fired(self) -> None:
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
        most, announces_changes = run.ledger.use(), latest.on_change is not None
        self.step(core.SampleTaken(self._now(), use, most, latest.cores, announces_changes))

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
    """Return an empty snapshot for a search to fill in. Any thread may call this.

    It is given our descriptor for the run's input, so that the search can tell which processes are
    waiting for that input.
    """
    route, number = run.plan.stages[0].descriptors[0]
    if run.state.write_ends[0] is PipePhase.OPEN:
        return Snapshot(run.launch.write_ends[0])
    return Snapshot(number if route in (Route.INHERIT, Route.DESCRIPTOR) else None)
