"""Payloads are consistent, clean-up is idempotent, and no stage is terminated twice."""

import inspect
import subprocess
import sys
from functools import reduce
from itertools import count, product
from operator import or_

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import cuprum
from cuprum import Outcome, TimeoutExpired, cmd
from cuprum._core import events
from cuprum._core.deadlines import Clock, Deadline, TimeoutPayload, resolve_timeout_payload
from cuprum._core.events import Action
from cuprum._core.idle import Work, watch_from
from cuprum._core.limits import ResourceLimits, Use
from cuprum._core.reducer import next_tick, termination_targets
from cuprum._core.state import CleanupScope, Policy, RunPhase, StagePhase, initial
from cuprum._engine.system import System
from cuprum.events import Finished, Signalled
from cuprum.testing import Script, simulate
from cuprum.testing._simulated import SimulatedProcess
from cuprum.testing._system import SimulatedSystem, SimulatedTree
from cuprum.testing.strategies import scripts
from cuprum.unittests.core import contracts
from cuprum.unittests.core.referee import Books, deadline_of, pid_of, refereed_step
from cuprum.unittests.support import ROOT

seeded = settings(derandomize=True, deadline=None, max_examples=300)
limits = st.builds(Deadline, st.sampled_from(Clock), st.integers(), st.integers())
payloads = st.builds(TimeoutPayload, limits, st.integers())

# Payloads


@seeded
@given(payloads, st.none() | limits, st.integers())
def test_a_captured_payload_comes_back_field_for_field(captured, limit, now):
    assert tuple(resolve_timeout_payload(captured, limit, now)) == tuple(captured)


@seeded
@given(limits, st.integers())
@example(Deadline(Clock.TIMEOUT, 0, 0), 0)
def test_otherwise_it_is_built_from_the_limit_and_the_fallback_time(limit, now):
    payload = resolve_timeout_payload(None, limit, now)
    assert payload._asdict() == {"limit": limit, "exited_at": now}


@seeded
@given(st.none() | payloads, st.none() | limits, st.integers())
def test_a_payload_is_whole_or_an_invariant_error(captured, limit, now):
    if captured is None and limit is None:
        with pytest.raises(RuntimeError, match=r"^a run timed out although no limit"):
            resolve_timeout_payload(captured, limit, now)
    else:
        assert None not in resolve_timeout_payload(captured, limit, now)


# Targets


@seeded
@given(st.lists(st.sampled_from(StagePhase), min_size=1, max_size=8), st.none() | st.integers(0, 7))
def test_targets(phases, failed):
    targets = termination_targets(phases, failed)
    assert isinstance(targets, frozenset) and targets <= set(range(len(phases)))
    assert failed not in targets
    spared = {n for n, phase in enumerate(phases) if phase is not StagePhase.RUNNING}
    assert targets.isdisjoint(spared) and targets | spared | {failed} >= set(range(len(phases)))
    applied = [StagePhase.TERMINATING if n in targets else p for n, p in enumerate(phases)]
    assert termination_targets(applied, failed) == frozenset()


def test_targets_for_every_mix_of_five_stages():
    for phases, failed in product(product(StagePhase, repeat=5), [None, *range(5)]):
        targets = termination_targets(phases, failed)
        assert failed not in targets and all(phases[n] is StagePhase.RUNNING for n in targets)
        spared = failed is not None and phases[failed] is StagePhase.RUNNING
        assert len(targets) == phases.count(StagePhase.RUNNING) - spared


# The reducer

MS = 1_000_000
spans = st.integers(0, 12).map(lambda n: n * MS)
indices = st.integers(0, 11)


class Lifecycle(RuleBasedStateMachine):
    """Events in any order, repeated and stale. The referee checks each step."""

    @initialize(
        stages=st.integers(1, 4),
        outputs=st.integers(0, 3),
        flags=st.tuples(st.booleans(), st.booleans()),
        patience=st.tuples(spans, spans),
        leftovers=st.sampled_from(CleanupScope),
        timeout=spans.map(lambda span: 4 * span),
        idle=st.none() | spans.map(lambda span: span + MS),
        head_start=st.integers(-1, 4),
        tree=st.tuples(indices, st.sets(indices), st.booleans()),
    )
    def begin(self, stages, outputs, flags, patience, leftovers, timeout, idle, head_start, tree):
        policy = Policy(
            ((0,),) * stages, outputs, *flags, *patience, 15, leftovers, ResourceLimits(9, 9, 9)
        )
        substituted, functions, stages_only = tree
        policy = policy._replace(
            substituted=substituted % stages, functions=tuple(functions), stages_only=stages_only
        )
        watch = idle and watch_from(idle, False, 0)
        self.state = initial(policy, Deadline(Clock.TIMEOUT, timeout, timeout), watch)
        self.books, self.now, self.last, self.unanswered = Books(), 0, events.Tick(0), []
        if head_start >= 0:
            self.begun()
        for _ in range(head_start):
            self.spawned()

    def apply(self, event):
        self.last = event
        self.books, self.state, effects = refereed_step(self.books, self.state, event)
        self.unanswered += [target for action, target in effects if action is Action.FLUSH_OUTPUT]
        return effects

    @rule()
    def begun(self):
        self.apply(events.Begun(self.now))

    @rule()
    def spawned(self):
        if self.books.launching(self.state):
            self.apply(events.Spawned(self.now, self.books.spawned, pid_of(self.books.spawned)))
        elif self.books.spawned:
            assert self.apply(events.Spawned(self.now, 0, 7)) == () or self.state.tree.searching

    @rule()
    def spawn_failed(self):
        self.apply(
            events.SpawnFailed(self.now, min(self.books.spawned, len(self.state.stages) - 1))
        )

    @rule(
        stage=indices,
        code=st.sampled_from([0, 0, 1, -13, 141, -15, None]),
        lingers=st.booleans(),
        reader_left=st.booleans(),
    )
    def exited(self, stage, code, lingers, reader_left):
        stage %= len(self.state.stages)
        self.apply(events.Exited(self.now, stage, code, lingers, Use(), reader_left))

    @rule(span=spans)
    def time_passes_unnoticed(self, span):
        self.now += span

    @rule(punctual=st.booleans())
    def tick(self, punctual):
        if punctual:
            self.now = max(self.now, next_tick(self.state) or 0)
        self.apply(events.Tick(self.now))

    @rule(
        kind=st.sampled_from(
            [
                events.Cancelled,
                events.Stopped,
                events.WindDown,
                events.WaiterLeft,
                events.InputEnded,
            ]
        )
    )
    def request(self, kind):
        self.apply(kind(self.now))

    @rule(cause=st.sampled_from([Outcome.OUTPUT_LIMIT, Outcome.FAILED]))
    def aborted(self, cause):
        self.apply(events.Aborted(self.now, cause))

    @precondition(lambda self: self.state.outputs)
    @rule(output=indices, complete=st.booleans())
    def output_ended(self, output, complete):
        self.apply(events.OutputEnded(self.now, output % len(self.state.outputs), complete))

    @rule(left=st.none() | spans)
    def budget_moved(self, left):
        limit = None if left is None else Deadline(Clock.BUDGET, 1, self.now + left)
        self.apply(events.BudgetMoved(self.now, limit))

    @rule(ago=spans)
    def sampled(self, ago):
        self.apply(events.Sampled(self.now, self.now - ago, Work()))

    @rule(use=st.builds(Use, *[st.integers(0, 10)] * 3))
    def measured(self, use):
        self.apply(events.Measured(self.now, use))

    @rule(pids=st.none() | st.sets(st.integers(900, 903)), stage=st.none() | st.just(0))
    def searched(self, pids, stage):
        found = (
            None if pids is None else tuple(events.FoundProcess(pid, stage) for pid in sorted(pids))
        )
        self.apply(events.Searched(self.now, self.state.tree.scope, found))

    @precondition(lambda self: not isinstance(self.last, events.Cancelled | events.Tick))
    @rule()
    def repeated(self):
        """Clean-up is idempotent. (A second cancel or tick means something, and is tried above.)"""
        if not isinstance(self.last, events.Searched):
            assert self.apply(self.last) == ()

    @invariant()
    def a_run_that_is_not_over_has_a_timer(self):
        if self.state.phase not in (RunPhase.NEW, RunPhase.FINISHED):
            assert next_tick(self.state) is not None

    def teardown(self):
        """From wherever it is, and with no help from any child, it ends by its bound."""
        if not hasattr(self, "state"):
            return
        policy = self.state.policy
        bound = max(self.now, deadline_of(self.state)) + policy.grace + policy.drain
        self.begun()
        for _ in range(100):
            while self.unanswered:
                self.apply(events.OutputEnded(self.now, self.unanswered.pop(), False))
            if self.state.phase is not RunPhase.FINISHED:
                self.tick(punctual=True)
        assert self.state.phase is RunPhase.FINISHED and self.now <= bound


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(seeded, max_examples=150, stateful_step_count=25)

# The whole executor, on the simulated system


def cast(world, stages):
    for index, script in enumerate(stages):
        world.on(f"stage{index}", script=script)
    return reduce(or_, [cmd(f"stage{index}") for index in range(len(stages))])


def assert_nothing_left(world):
    system = world._system
    assert not system.ends and not system.watched
    assert all("unkillable" in each.traits for each in system.processes if each.alive)
    if not any(each.alive for each in system.processes):
        assert not world._engine.loop.runs and world._engine.loop.next_timer() is None
        assert all(each.reaped for each in system.processes if each.call.argv)


@settings(seeded, max_examples=100)
@given(
    stages=st.lists(scripts(max_sleep=20, unkillable=True), min_size=1, max_size=4),
    timeout=st.integers(1, 15),
    grace=st.integers(0, 3),
    drain=st.integers(0, 2),
    fail_fast=st.booleans(),
    leftovers=st.sampled_from(["group", "all"]),
)
@example([Script().hold_pipes().ignore_stop().hang()], 1, 0, 0, True, "group")
@example([Script().exit(1), Script().unkillable().copy_stdin()], 1, 1, 1, True, "group")
def test_any_pipeline_ends_in_time_and_honestly(
    stages, timeout, grace, drain, fail_fast, leftovers
):
    seen, error = [], None
    with simulate() as world, cuprum.scope(observe=seen.append):
        options = {"grace": grace, "drain": drain, "fail_fast": fail_fast, "leftovers": leftovers}
        try:
            cuprum.run_sync(cast(world, stages), timeout=timeout, check=False, **options)
        except TimeoutExpired as raised:
            error = raised
        assert world.now <= timeout + grace + drain
        world.advance(0)
        assert_nothing_left(world)
        (result,) = [event.result for event in seen if isinstance(event, Finished)]
        assert (error is not None) == (result.outcome is Outcome.TIMED_OUT)
        if error is not None:
            assert (error.timeout, error.clock, error.result) == (timeout, "timeout", result)
            assert (error.stdout, error.stderr) == (result.stdout, result.stderr)
            assert timeout <= result.exited_at <= world.now
        if result.ok:
            assert not any(call.signals for call in world.calls) and result.returncode == 0
        if result.failed_stage is not None:
            assert world.calls[result.failed_stage].signals == []
        for index, (call, stage) in enumerate(zip(world.calls, result.stages, strict=True)):
            assert call.signals == [15] * stage.terminated + [9] * stage.killed
            told = [e.signal for e in seen if isinstance(e, Signalled) and e.stage == index]
            assert told == call.signals
            assert (stage.pid in result.survivors) == (stage.returncode is None)


class Injected(OSError):
    pass


def system_calls():
    untouched = {"now", "close", "forget", "wake"}
    names = [name for name in vars(System) if name[0] != "_" and name not in untouched]
    yield from ((SimulatedSystem, name) for name in names)
    yield from ((SimulatedTree, name) for name in ("spawn", "close"))
    child = ("watch", "reap", "terminate", "kill", "disown", "release")
    yield from ((SimulatedProcess, name) for name in child)


def with_a_tree(command, unread):
    if unread is None:
        return command
    return command(cuprum.as_file(unread.command()), cuprum.as_file("data")) | cuprum.transform(
        iter
    )


SCENARIOS = {
    "clean": ([Script().copy_stdin(), Script().copy_stdin().err("e")], {"input": b"x" * 100_000}),
    "stubborn": ([Script().ignore_stop().hold_pipes().out("a").hang(), Script().hang()], {}),
    "failure": ([Script().sleep(1).exit(1), Script().copy_stdin(), Script().hang()], {}),
    "leftover": ([Script().ignore_stop().hold_pipes().out("a")], {}),
    "tree": ([Script().copy_stdin()], {"input": b"x", "substituted": Script().out("a").hang()}),
    "kept": ([Script().out("a")], {"leftovers": "keep", "pty": True}),
    "limit": ([Script().sleep(1).use_memory(9).hang()], {"limits": cuprum.Limits(memory=8)}),
    "idle": ([Script().work(2).hang()], {"idle_timeout": 2, "stdout": cuprum.INHERIT}),
}


@pytest.mark.parametrize(("stages", "options"), SCENARIOS.values(), ids=SCENARIOS)
def test_an_error_at_each_system_call_in_turn_leaves_nothing_behind(stages, options):
    options = dict(options)
    unread = options.pop("substituted", None)
    for victim in count():
        calls, seen, struck = count(), [], []

        def failing(name, real, victim=victim, calls=calls, struck=struck):
            def call(*args):
                if next(calls) != victim:
                    return real(*args)
                struck.append(name)
                if name in ("close_end", "unwatch", "release"):
                    real(*args)  # As with close(2), the thing is gone even so.
                raise Injected(5, name)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in system_calls():
                patch.setattr(owner, name, failing(name, getattr(owner, name)))
            with simulate() as world, cuprum.scope(observe=seen.append):
                try:
                    cuprum.run_sync(with_a_tree(cast(world, stages), unread), timeout=10, **options)
                except (cuprum.CuprumError, Injected):
                    assert not seen[-1].result.ok
                assert world.now <= 12.5, struck
                world.advance(1)
                assert_nothing_left(world)
        assert [isinstance(event, Finished) for event in seen].count(True) == 1, struck
        assert all(each.signals.count(15) <= 1 for each in world.calls), struck
        if not struck:
            break
    assert victim > 15


# CrossHair


def crosshair(function):
    command = [sys.executable, "-m", "crosshair", "check", "--report_all", "--analysis_kind=PEP316"]
    command += ["--per_condition_timeout=200", f"{contracts.__name__}.{function.__name__}"]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    # It exits 0 on "Not confirmed", so only these words count, once for each condition.
    confirmed = report.count("Confirmed over all paths") == function.__doc__.count("post:")
    return confirmed, report


SLOW_CONTRACTS = (
    contracts.so_they_are_with_each_phase_in_each_place,
    contracts.one_stage_moves_forward_and_is_signalled_once,
)
CONTRACTS = [
    pytest.param(each, marks=pytest.mark.slow if each in SLOW_CONTRACTS else ())
    for _, each in inspect.getmembers(contracts)
    if inspect.isfunction(each) and "post:" in (each.__doc__ or "")
]


@pytest.mark.parametrize("function", CONTRACTS, ids=lambda function: function.__name__)
def test_crosshair(function):
    confirmed, report = crosshair(function)
    if function is contracts.deliberately_false:
        assert not confirmed and "error: false when calling" in report
    else:
        assert confirmed, report
