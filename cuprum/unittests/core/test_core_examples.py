"""The core's rules, each by its plainest example. Times are in milliseconds."""

import pytest

from cuprum._core import backpressure, events, requests
from cuprum._core.deadlines import Clock, Deadline, TimeoutPayload, earliest
from cuprum._core.events import FoundProcess
from cuprum._core.idle import Work, watch_from
from cuprum._core.limits import Use
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import (
    CleanupScope,
    Outcome,
    PipePhase,
    Policy,
    RunPhase,
    StopReason,
    TreePhase,
    initial,
)
from cuprum._core.verdict import Commit, Verdict, commits_files, raises, verdict

MS = 1_000_000
TIMEOUT = Deadline(Clock.TIMEOUT, 10_000 * MS, 10_000 * MS)
ALL, GROUPS = CleanupScope.EVERYTHING, CleanupScope.GROUPS


class Run:
    """Deadline at 10,000; grace 2,000; drain 500. Stage n has pid 100 + n."""

    def __init__(self, stages=1, outputs=0, spawn=None, idle=None, timeout=TIMEOUT, **policy):
        usual = Policy(((0,),) * stages, outputs, False, True, 2000 * MS, 500 * MS, 15, GROUPS)
        self.state = initial(usual._replace(**policy), timeout, idle)
        self.first = self(events.Begun, 0)
        for stage in range(stages if spawn is None else spawn):
            self(events.Spawned, 0, stage, 100 + stage)

    def __call__(self, kind, at, *details):
        self.state, effects = step(self.state, kind(round(at * MS), *details))
        return " ".join(f"{action.name}:{target}" for action, target in effects)

    def exit(self, at, stage=0, code=0, lingers=False, reader_left=False):
        return self(events.Exited, at, stage, code, lingers, Use(), reader_left)

    def found(self, at, *strays, scope=ALL):
        return self(events.Searched, at, scope, tuple(FoundProcess(*stray) for stray in strays))

    def tick(self):
        at = self.next
        return at, self(events.Tick, at)

    @property
    def next(self):
        when = next_tick(self.state)
        return None if when is None else when / MS

    def verdict(self, *told, dropped=0):
        assert self.state.phase is RunPhase.FINISHED
        return verdict(self.state, told, dropped)


def test_a_clean_run():
    run = Run(outputs=1)
    assert (run.first, run.next) == ("LAUNCH:0", 10_000)
    assert (run.exit(7), run.next) == ("", 507)
    assert run(events.OutputEnded, 8, 0, True) == "CLOSE_OUTPUT:0 RELEASE:0 FINISH:0"
    assert run.verdict() == Verdict(Outcome.SUCCEEDED, 0, False, False, ())
    assert (run.state.exited_at, run.next) == (7 * MS, None)
    assert run.verdict().late is False


def test_a_timeout_from_the_signal_to_giving_up():
    run = Run(outputs=1)
    assert run(events.Tick, 9_999) == ""
    assert run.tick() == (10_000, "TERMINATE:0")
    assert run.tick() == (10_005, "SEARCH:0")
    assert run.tick() == (12_000, "KILL:0")
    assert run.tick() == (12_500, "FLUSH_OUTPUT:0")
    assert run(events.OutputEnded, 12_500, 0, False) == "CLOSE_OUTPUT:0 RELEASE:0 FINISH:0"
    assert run.verdict() == Verdict(Outcome.TIMED_OUT, None, False, True, (100,), True)
    assert run.state.payload == TimeoutPayload(TIMEOUT, 12_500 * MS)


def test_the_payload_dates_from_the_exit_and_names_the_earliest_limit():
    run, budget = Run(), Deadline(Clock.BUDGET, 1, 50 * MS)
    run(events.BudgetMoved, 1, budget)
    assert run.tick() == (50, "TERMINATE:0")
    assert run.exit(60) == "SEARCH:0"
    run(events.BudgetMoved, 61, None)
    assert run.found(70) == "RELEASE:0 FINISH:0"
    assert run.state.payload == TimeoutPayload(budget, 60 * MS)
    assert run.verdict() == Verdict(Outcome.TIMED_OUT, 0, False, False, ())


def test_a_tie_between_limits_goes_to_the_first():
    other = TIMEOUT._replace(clock=Clock.BUDGET)
    assert [earliest(TIMEOUT, other), earliest(TIMEOUT, None)] == [TIMEOUT, TIMEOUT]


@pytest.mark.parametrize(
    ("options", "fired"),
    [
        ({"timeout": Deadline(Clock.TIMEOUT, 0, 0)}, Deadline(Clock.TIMEOUT, 0, 0)),
        ({"idle": watch_from(0, True, 0)}, Deadline(Clock.IDLE, 0, 0)),
    ],
)
def test_an_expired_limit_launches_nothing(options, fired):
    run = Run(spawn=0, **options)
    assert (run.first, run.state.payload.limit) == ("FINISH:0", fired)
    assert Run(spawn=0, idle=watch_from(1, True, 0)).first == "LAUNCH:0"


@pytest.mark.parametrize(
    ("at", "code", "outcome", "late"),
    [
        (10_000, 0, Outcome.SUCCEEDED, False),
        (10_001, 0, Outcome.TIMED_OUT, True),
        (10_001, 3, Outcome.FAILED, True),
        (1, None, Outcome.FAILED, False),
    ],
)
def test_the_deadline_is_checked_again_at_the_last_exit(at, code, outcome, late):
    run = Run()
    run.exit(at, code=code)
    run.found(at)
    assert run.verdict() == Verdict(outcome, code, late, False, ())


@pytest.mark.parametrize(("at", "late"), [(5, False), (10_001, True)])
def test_a_failure_ends_the_others_and_keeps_their_input_open(at, late):
    run = Run(3)
    assert run.exit(at, 1, 7) == "TERMINATE:0 TERMINATE:2"
    assert run.next == at + 5
    assert (run.exit(at, 0, 0), run.exit(at, 2, -15)) == ("", "SEARCH:0")
    assert (
        run.found(at)
        == "RELEASE:0 RELEASE:1 RELEASE:2 CLOSE_WRITE_END:1 CLOSE_WRITE_END:2 FINISH:0"
    )
    assert run.verdict() == Verdict(Outcome.FAILED, 7, late, False, ())


def test_the_code_is_the_last_stages_when_none_is_to_blame():
    run = Run(3, ok_codes=((0,), (0,), (5,)))
    assert run.exit(1, 0, -13, reader_left=True) == "CLOSE_WRITE_END:1"
    assert run.exit(1, 1, 141, reader_left=True) == "CLOSE_WRITE_END:2"
    run.exit(1, 2, 5)
    assert run.verdict()[:2] == (Outcome.SUCCEEDED, 5)


@pytest.mark.parametrize("code", [-13, 141])
def test_a_broken_pipe_is_a_failure_while_the_stages_reader_is_there(code):
    run = Run(2)
    assert (run.exit(1, 0, code), run.state.failed_stage) == ("TERMINATE:1", 0)


def test_a_run_that_winds_down_is_stopped_after_one_grace():
    run = Run()
    assert (run(events.WindDown, 1), run(events.WindDown, 5), run(events.Tick, 2000)) == ("",) * 3
    assert (run.tick(), run.state.cause) == ((2001, "TERMINATE:0"), Outcome.STOPPED)


def test_winding_down_leaves_a_drain_its_time_and_starts_nothing():
    run = Run(outputs=1)
    run.exit(1)
    assert (run(events.WindDown, 2), run.next) == ("", 501)
    state, _ = step(initial(run.state.policy, None), events.WindDown(3))
    assert (state.phase, state.cause, state.exited_at) == (RunPhase.FINISHED, Outcome.STOPPED, 3)


def test_an_orphan_that_could_not_be_identified_is_reported_and_gets_no_signal():
    run = Run()
    run(events.Stopped, 1)
    assert run.exit(2, code=-15) == "SEARCH:0"
    assert run(events.Searched, 3, ALL, (), True) == "RELEASE:0 FINISH:0"
    assert run.verdict().search_failed is True


def test_a_timeout_after_a_failure_names_no_limit():
    run = Run(2, fail_fast=False)
    assert run.exit(1, 0, 3) == "CLOSE_WRITE_END:1"
    assert run.tick() == (10_000, "TERMINATE:1")
    assert (run.state.cause, run.state.fired) == (Outcome.FAILED, None)


def test_a_second_cancel_skips_the_rest_of_grace():
    run = Run()
    assert (run(events.Cancelled, 1, 2), run.state.signal, run.next) == ("TERMINATE:0", 2, 6)
    assert run(events.Stopped, 2) == ""
    assert run(events.Cancelled, 3) == "KILL:0"
    assert (run.tick(), run.next) == ((8, "SEARCH:0"), 503)


def test_a_first_cancel_during_a_timeouts_grace_changes_nothing():
    run = Run()
    run.tick()
    assert (run(events.Cancelled, 10_001, 2), run.state.signal) == ("", 15)
    run = Run()
    assert (run(events.Cancelled, 1), run.state.signal) == ("TERMINATE:0", 15)


@pytest.mark.parametrize(("request_", "late"), [(events.Cancelled, True), (events.Stopped, False)])
@pytest.mark.parametrize(("code", "outcome"), [(0, Outcome.SUCCEEDED), (1, Outcome.FAILED)])
def test_a_request_during_the_drain_keeps_the_finished_result(request_, late, code, outcome):
    run = Run(outputs=1)
    run.exit(1, code=code)
    assert (run(request_, 2), run.next) == ("FLUSH_OUTPUT:0", 502)
    run(events.OutputEnded, 2, 0, True)
    assert run.verdict() == Verdict(outcome, code, late, False, ())


def test_late_means_that_it_ended_by_itself_after_its_waiter_left():
    run = Run()
    run(events.WaiterLeft, 1)
    run.exit(2)
    assert run.verdict().late
    run = Run(2)
    run(events.WaiterLeft, 1)
    run.exit(2, 0, 1), run.exit(2, 1), run.found(2)
    assert not run.verdict().late
    run = Run()
    run.exit(2)
    run(events.WaiterLeft, 3)
    assert not run.verdict().late and run.verdict(events.Cancelled(4)).late
    told = events.Cancelled(4), requests.for_too_much_output(4), requests.for_error(5)
    assert run.verdict(*told)[:3] == (Outcome.OUTPUT_LIMIT, 0, False)


def test_leftovers_get_the_drain_then_grace_then_the_kill():
    run, job = Run(outputs=1), (900, 0)
    assert run.exit(100, lingers=True) == ""
    searches = []
    while run.next < 600:
        searches.append(run.tick()[0])
        assert run.found(searches[-1], job, scope=GROUPS) == ""
    assert searches == [105, 115, 135, 175, 255, 415, 575]
    assert run.tick() == (600, "FLUSH_OUTPUT:0")
    run(events.OutputEnded, 600, 0, False)
    assert run.tick() == (605, "SEARCH:0")
    assert run.found(605, job, scope=GROUPS) == "TERMINATE_STRAY:900"
    assert run.tick() == (615, "SEARCH:0")
    assert run.found(615, job, (901, 0), scope=GROUPS) == ""
    assert run(events.Tick, 2600) == "KILL_STRAY:900 KILL_STRAY:901"
    assert run.tick() == (2605, "SEARCH:0")
    assert run.found(2605, job, (902, 0), scope=GROUPS) == "KILL_STRAY:902"
    assert run(events.Tick, 3100) == "SEARCH:0 RELEASE:0 FINISH:0"
    survivors, stopped = (900, 902), (900, 901, 902)
    assert run.verdict() == Verdict(Outcome.SUCCEEDED, 0, False, True, survivors, False, stopped)
    assert run.found(3101, job, (903, 0), scope=GROUPS) == "KILL_STRAY:903 SEARCH:0"
    assert run.found(3102, job, (903, 0), scope=GROUPS) == ""
    assert run(events.Tick, 9000) == ""


@pytest.mark.parametrize(
    ("leftovers", "lingers", "effects", "scope"),
    [
        (CleanupScope.NOTHING, True, "DISOWN:0 RELEASE:0 FINISH:0", CleanupScope.NOTHING),
        (GROUPS, False, "RELEASE:0 FINISH:0", CleanupScope.NOTHING),
        (GROUPS, True, "", GROUPS),
        (ALL, False, "", ALL),
    ],
)
def test_what_is_searched_for_after_a_run_that_ended_by_itself(leftovers, lingers, effects, scope):
    run = Run(leftovers=leftovers)
    assert (run.exit(1, lingers=lingers), run.state.tree.scope) == (effects, scope)


def test_keep_disowns_every_stage():
    run = Run(2, leftovers=CleanupScope.NOTHING)
    run.exit(1, 0)
    assert run.exit(1, 1) == "DISOWN:0 RELEASE:0 DISOWN:1 RELEASE:1 FINISH:0"


def test_only_strays_that_no_stages_signal_reached_are_told():
    run = Run(2)
    run.exit(1, 0)
    run(events.Stopped, 2)
    run.tick()
    told = run.found(7, (101, 1), (900, 0), (901, 1), (902, None))
    assert told == "TERMINATE_STRAY:900 TERMINATE_STRAY:902"


def test_a_search_that_proves_nothing_is_repeated():
    run = Run(leftovers=ALL)
    run.exit(0)
    run.tick()
    assert (run(events.Searched, 5, ALL, None), run.tick()) == ("", (15, "SEARCH:0"))
    assert (run.found(15, scope=GROUPS), run.tick()) == ("", (35, "SEARCH:0"))
    assert (run.found(35, (100, 0)), run.tick()) == ("", (75, "SEARCH:0"))
    run.found(75, (900, 0))
    run.tick()
    assert run.found(155) == "RELEASE:0 FINISH:0"
    assert run.verdict().survivors == () and run(events.Tick, 9000) == ""


def test_an_empty_search_while_a_stage_lives_settles_nothing():
    run = Run()
    run(events.Stopped, 0)
    run.tick()
    assert (run.found(5), run.state.tree.phase) == ("", TreePhase.TERMINATING)


def test_the_hunt_after_giving_up_stops_at_a_failed_search():
    run = Run(grace=0, drain=0)
    run(events.Stopped, 0)
    assert [run.tick(), run.tick()] == [(0, "KILL:0"), (0, "SEARCH:0 RELEASE:0 FINISH:0")]
    assert [run(events.Searched, 1, ALL, None), run(events.Tick, 9000)] == ["", ""]


def test_grace_is_not_spent_on_a_pipe():
    run = Run(outputs=1)
    run(events.Stopped, 0)
    run.exit(1)
    run.found(2)
    assert run.tick() == (502, "FLUSH_OUTPUT:0")


def test_the_drain_ends_at_the_deadline_and_may_have_no_limit():
    run = Run(outputs=1)
    run.exit(9_900)
    assert run.tick() == (10_000, "FLUSH_OUTPUT:0") and run.state.cause is None
    run = Run(outputs=1, drain=None, timeout=None)
    assert (run.next, run.exit(1), run.next) == (None, "", None)


def test_a_spawn_that_returns_late():
    run = Run(3, spawn=0)
    assert (run(events.Stopped, 0), run.next) == ("WITHDRAW:0", 2000)
    assert run(events.Spawned, 1, 0, 100) == "TERMINATE:0"
    run.tick()
    assert run(events.Spawned, 2001, 1, 101) == "TERMINATE:1 KILL:1"
    run = Run(outputs=1, spawn=0, fed=True)
    run(events.Stopped, 0), run.tick()
    assert run.tick() == (2500, "FINISH:0") and run.verdict().survivors == ()
    effects = run(events.Spawned, 3000, 0, 100)
    assert effects == "KILL:0 RELEASE:0 CLOSE_WRITE_END:0 FLUSH_OUTPUT:0 SEARCH:0"
    assert run.state.outputs == (PipePhase.CLOSING,) and run.verdict().search_failed
    assert run.found(3001, (200, None)) == "KILL_STRAY:200 SEARCH:0"


def test_a_search_that_began_before_a_late_spawn_is_made_again():
    run = Run(2, spawn=1)
    run(events.Stopped, 0), run.exit(1), run.tick()
    assert run.tick() == (2500, "SEARCH:0 RELEASE:0 CLOSE_WRITE_END:1 FINISH:0")
    assert run(events.Spawned, 3000, 1, 101) == "KILL:1 RELEASE:1"
    assert (run.found(3001), run.found(3002)) == ("SEARCH:0", "")


def test_a_spawn_failure():
    run = Run(3, spawn=1)
    assert (run(events.SpawnFailed, 1, 1), run.next) == ("TERMINATE:0", 6)
    assert (run.state.cause, run.state.failed_stage) == (Outcome.SPAWN_FAILED, 1)


def test_the_input_is_closed_when_it_ends():
    assert Run(fed=True)(events.InputEnded, 1) == "CLOSE_WRITE_END:0"


def test_the_idle_watch():
    run = Run(idle=watch_from(100 * MS, False, 0))
    assert (run(events.Tick, 99), run.tick(), run.next) == ("", (100, "SAMPLE:0"), 10_000)
    assert (run(events.Sampled, 101, 30 * MS, Work()), run.tick()) == ("", (130, "SAMPLE:0"))
    assert run(events.Sampled, 130, 30 * MS, Work()) == "TERMINATE:0"
    assert (run.state.fired, run.next) == (Deadline(Clock.IDLE, 100 * MS, 130 * MS), 135)


@pytest.mark.parametrize(
    ("waiting", "has_reader", "held_before", "ending", "expected"),
    [
        (backpressure.READ_AHEAD, True, False, False, "READ"),
        (backpressure.READ_AHEAD + 1, True, True, False, "HOLD"),
        (backpressure.READ_AHEAD + backpressure.EXTRA_WHEN_ENDING, True, False, True, "READ"),
        (16 << 20, False, True, False, "READ"),
        ((16 << 20) + 1, False, False, False, "HOLD_BRIEFLY"),
        ((16 << 20) + 1, False, True, False, "DROP"),
        ((16 << 20) + 1, False, True, True, "READ"),
    ],
)
def test_flow(waiting, has_reader, held_before, ending, expected):
    assert backpressure.decide_flow(waiting, has_reader, held_before, ending).name == expected


def test_a_larger_backlog_is_filled_before_anything_is_held():
    flows = [backpressure.decide_flow(n, False, False, False, 1 << 30) for n in (1 << 30, 1 << 31)]
    assert [flow.name for flow in flows] == ["READ", "HOLD_BRIEFLY"]


def test_room_for_capture():
    room = backpressure.capturable_bytes
    assert [room(3, 5, False), room(5, 5, False), room(6, 5, False)] == [2, 0, 0]
    assert room(9, None, False) is room(9, 5, True) is None


def test_bytes_that_were_not_kept_are_truncation_and_no_failure():
    run = Run()
    run.exit(1)
    assert run.verdict(dropped=1) == Verdict(Outcome.SUCCEEDED, 0, truncated=True)


@pytest.mark.parametrize(("found", "failed"), [(None, True), ((FoundProcess(900, 0),), False)])
def test_giving_up_says_whether_the_last_search_had_failed(found, failed):
    run = Run()
    run(events.Stopped, 0), run.exit(1), run.found(2, (900, 0)), run.tick()
    run(events.Searched, 20, ALL, found)
    run(events.Tick, 2000), run(events.Tick, 2500)
    assert (run.verdict().search_failed, run.verdict().survivors) == (failed, (900,))
    run(events.Searched, 2501, ALL, () if failed else None)
    assert run.verdict().search_failed is failed


def test_what_raises_and_what_commits():
    def raising(stage, check):
        state = Run().state._replace(failed_stage=stage)
        return " ".join(outcome.name for outcome in Outcome if raises(outcome, state, check))

    always = "TIMED_OUT OUTPUT_LIMIT SPAWN_FAILED RESOURCE_LIMIT"
    assert raising(0, True) == raising(None, False) == f"FAILED {always}"
    assert raising(0, False) == always
    assert [each for each in Outcome if commits_files(Verdict(each))] == [Outcome.SUCCEEDED]


@pytest.mark.parametrize(
    ("why", "signal"), [("CANCELLATION", None), ("CTRL_C", 2), ("TYPED_CTRL_C", 0)]
)
def test_the_signal_that_an_interruption_sends(why, signal):
    why = requests.Interruption[why]
    for made in (requests.for_interruption(7, why), requests.for_exception_in_block(7, why)):
        assert (type(made), *made) == (events.Cancelled, 7, signal)


def test_an_ordinary_exception_stops_a_block_and_cancels_a_run():
    why = requests.Interruption.ORDINARY
    assert requests.for_exception_in_block(7, why) == events.Stopped(7, StopReason.EXCEPTION)
    assert repr(requests.for_interruption(7, why)) == repr(events.Cancelled(7))
    assert requests.for_error(7) == (7, Outcome.FAILED)
    assert requests.for_too_much_output(7) == (7, Outcome.OUTPUT_LIMIT)


@pytest.mark.parametrize(
    ("cancellations", "stalled", "given_up"),
    [(0, True, False), (1, False, False), (1, True, True), (2, False, True)],
)
def test_when_undelivered_output_is_given_up(cancellations, stalled, given_up):
    told = [events.Stopped(0)] + [events.Cancelled(0)] * cancellations
    request = requests.for_undelivered_output(7, told, stalled)
    assert request == ((7, Outcome.CANCELLED) if given_up else None)


def test_a_request_that_comes_during_the_commit_cannot_undo_it():
    run = Run()
    run.exit(1)
    told = [requests.for_error(2)]
    assert verdict(run.state, told).outcome is Outcome.FAILED
    assert verdict(run.state, told, commit=Commit.DONE).outcome is Outcome.SUCCEEDED


def test_a_caller_that_is_interrupted_while_passing_output_on_gets_no_success():
    run = Run()
    run.exit(1)
    assert requests.for_interrupted_delivery(2) == events.Aborted(2, Outcome.CANCELLED)
    assert run.verdict(requests.for_interrupted_delivery(2)).outcome is Outcome.CANCELLED


def test_a_run_that_winds_down_is_stopped_for_the_reason_that_was_given():
    run = Run()
    run(events.WindDown, 1, StopReason.END_OF_BLOCK)
    run.tick()
    assert run.state.stop_reason is StopReason.END_OF_BLOCK


def test_a_third_cancellation_does_not_prolong_the_wait_after_the_kill():
    run = Run()
    assert [run(events.Cancelled, at) for at in (1, 2, 3)] == ["TERMINATE:0", "KILL:0", ""]
    assert run.state.phase_ends == 502 * MS


def test_a_call_that_waits_for_its_pipes_is_judged_once_its_input_has_ended():
    run = Run(fed=True, waits_for_pipes=True)
    run.exit(1)
    assert run.state.phase is RunPhase.RUNNING
    assert run(events.InputEnded, 2).endswith("FINISH:0")


def test_a_call_that_waits_for_its_pipes_is_judged_only_once():
    run = Run(outputs=1, waits_for_pipes=True)
    run.exit(1)
    run(events.Stopped, 2)
    run(events.OutputEnded, 3, 0, True)
    assert (run.state.phase, run.state.cause) == (RunPhase.STOPPING, Outcome.STOPPED)


def test_a_run_whose_budget_is_already_spent_starts_nothing():
    budget = Deadline(Clock.BUDGET, MS, MS)
    state, _ = step(initial(Run().state.policy, None, budget=budget), events.Begun(2 * MS))
    assert (state.phase, state.cause, state.fired) == (RunPhase.FINISHED, Outcome.TIMED_OUT, budget)
