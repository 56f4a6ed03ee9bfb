"""The life of a remote stage's connection, each rule by its plainest example.

The search in ``test_core_remote.py`` shows that nothing bad can happen. These examples show that
the right things do. Times are in milliseconds.
"""

import pytest

from cuprum._core import remote
from cuprum._core.remote import (
    STDERR,
    STDOUT,
    Disconnected,
    Link,
    LinkPhase,
    SimpleEvent,
    Status,
    StreamMoved,
    StreamPhase,
)
from cuprum._core.state import RemoteEnd, RemoteTree
from cuprum.unittests.core.test_core_examples import MS

READY, ALONE, TIMER = SimpleEvent.READY, SimpleEvent.ALONE, SimpleEvent.TIMER
STOP, KILL, RELEASE = SimpleEvent.STOP, SimpleEvent.KILL, SimpleEvent.RELEASE
CLIENT_EXITED, INPUT_DELIVERED = SimpleEvent.CLIENT_EXITED, SimpleEvent.INPUT_DELIVERED
GONE, LEFT, UNCONFIRMED = RemoteTree.GONE, RemoteTree.LEFT, RemoteTree.UNCONFIRMED
OUT_CLOSED, ERR_CLOSED = (StreamMoved(each, StreamPhase.CLOSED) for each in (STDOUT, STDERR))
OUT_FLUSHED, ERR_FLUSHED = (StreamMoved(each, StreamPhase.FLUSHED) for each in (STDOUT, STDERR))

CLEAN_EXIT = (READY, Status(3), OUT_CLOSED, ERR_CLOSED)
JOB_HOLDS_STDOUT = (READY, Status(3), OUT_FLUSHED, ERR_CLOSED)
CLIENT_LEAVES = (CLIENT_EXITED, Disconnected(STDOUT), Disconnected(STDERR))


class Connection:
    """A connection that has had these events at time 0. Its ``drain`` is 500."""

    def __init__(self, *history, **fields):
        self.link = Link(500 * MS, False, (STDOUT, STDERR))._replace(**fields)
        self(*history)

    def __call__(self, *events, at=0):
        taken = []
        for event in events:
            self.link, actions = remote.step(self.link, event, at * MS)
            taken += actions
        return " ".join(action.name for action in taken)

    @property
    def timer(self):
        return None if self.link.timer is None else self.link.timer / MS

    @property
    def ending(self):
        assert (self.link.phase, self.link.timer) == (LinkPhase.ENDED, None)
        return remote.ending_of(self.link)


# Connecting


@pytest.mark.parametrize("timer", [None, 2000 * MS], ids=["new", "kept"])
def test_the_program_starts_once_the_remote_script_is_ready(timer):
    stage = Connection(timer=timer)
    assert not stage.link.takes_input
    assert (stage(READY), stage.timer, stage.link.takes_input) == ("START", None, True)


@pytest.mark.parametrize("order", [STOP, KILL, RELEASE])
def test_a_stage_that_is_stopped_before_it_starts_leaves_nothing_running(order):
    stage = Connection()
    assert stage(order) == "HANG_UP KILL_CLIENT"
    assert stage(READY, *CLIENT_LEAVES) == ""
    assert stage.ending == (None, RemoteEnd(GONE))


FAILURES_TO_CONNECT = [SimpleEvent.BROKE, Disconnected(STDOUT), Disconnected(STDERR), Status(1)]
DOUBTS = [CLIENT_EXITED, SimpleEvent.INPUT_FAILED]


@pytest.mark.parametrize("failure", FAILURES_TO_CONNECT)
def test_a_new_connection_that_fails_is_lost_with_nothing_running(failure):
    stage = Connection()
    assert (stage(failure), stage(TIMER)) == ("HANG_UP", "KILL_CLIENT")
    assert stage.ending == (None, RemoteEnd(GONE, lost=True))


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_new_connection_in_doubt_is_read_to_its_end(doubt):
    stage = Connection()
    assert (stage(doubt), stage.link.phase) == ("", LinkPhase.CONNECTING)


@pytest.mark.parametrize("sign", [*FAILURES_TO_CONNECT, *DOUBTS, TIMER])
def test_a_kept_connection_that_may_be_dead_is_replaced_once(sign):
    options = {"feeds_a_stage": True, "outputs": (None, 0), "wants_to_keep": True}
    stage = Connection(timer=2000 * MS, **options)
    assert stage(sign) == "RECONNECT"
    assert stage.link._replace(sent=frozenset()) == Connection(**options).link
    assert stage(SimpleEvent.BROKE) == "HANG_UP"


# Ending by itself


@pytest.mark.parametrize("tree", [GONE, LEFT, UNCONFIRMED])
def test_a_stage_ends_on_its_status_the_end_of_both_streams_and_a_report_on_its_tree(tree):
    stage = Connection(READY)
    assert stage(OUT_CLOSED, Status(3)) == ""
    assert (stage(ERR_CLOSED), stage(tree)) == ("SWEEP", "FINISH HANG_UP")
    assert stage(*CLIENT_LEAVES) == ""
    assert stage.ending == (3, RemoteEnd(tree))


def test_a_program_that_left_no_process_needs_no_sweep():
    stage = Connection(READY, Status(0))
    assert (stage(ALONE), stage(OUT_CLOSED, ERR_CLOSED)) == ("FINISH", "HANG_UP")
    stage(*CLIENT_LEAVES)
    assert stage.ending == (0, RemoteEnd(GONE))


def test_a_later_report_changes_neither_a_status_nor_a_closed_stream_nor_a_tree_that_is_gone():
    stage = Connection(READY, Status(3), OUT_CLOSED, GONE)
    assert stage(Status(0), OUT_FLUSHED, LEFT, ERR_CLOSED, TIMER) == "FINISH HANG_UP"
    assert stage.ending == (3, RemoteEnd(GONE))


def test_a_program_that_could_not_be_started_has_no_exit_code():
    stage = Connection(READY, SimpleEvent.REFUSED, Status(127), OUT_CLOSED, ERR_CLOSED, GONE, TIMER)
    assert stage.ending == (None, RemoteEnd(GONE, refused=True))


def test_a_job_that_was_stopped_for_holding_the_output_is_reported():
    stage = Connection(*CLEAN_EXIT, SimpleEvent.JOB_STOPPED, GONE, TIMER)
    assert stage.ending == (3, RemoteEnd(GONE, stopped_a_job=True))


def test_a_program_whose_reader_has_left_gets_one_broken_pipe_unless_its_stdout_has_ended():
    assert Connection(READY)(SimpleEvent.READER_LEFT, SimpleEvent.READER_LEFT) == "UNREAD"
    assert Connection(READY, OUT_CLOSED)(SimpleEvent.READER_LEFT) == ""


# Background jobs that hold a stream


def test_drain_starts_once_all_of_the_programs_own_output_has_come_and_is_not_put_off():
    stage = Connection(READY, Status(0), OUT_FLUSHED)
    assert stage.timer is None
    assert (stage(ERR_FLUSHED, at=100), stage.timer) == ("", 600)
    assert (stage(ERR_CLOSED, at=200), stage.timer) == ("", 600)
    assert (stage(OUT_CLOSED, at=300), stage.timer) == ("SWEEP", None)


def test_after_drain_only_the_held_stream_is_cut_and_the_client_is_killed():
    stage = Connection(*JOB_HOLDS_STDOUT, outputs=(1, 0))
    assert (stage(TIMER), stage(GONE), stage(TIMER)) == ("SWEEP", "FINISH HANG_UP KILL_CLIENT", "")
    assert stage.ending == (3, RemoteEnd(GONE, cut=frozenset({1})))


def test_without_drain_neither_a_job_nor_a_kill_is_given_up_on():
    stage = Connection(*JOB_HOLDS_STDOUT, drain=None)
    assert stage.timer is None
    assert (stage(STOP, KILL), stage.timer) == ("STOP KILL", None)


def test_the_input_of_another_stage_is_waited_for_until_it_ends_or_we_are_stopping():
    history = (READY, Status(0), OUT_FLUSHED, ERR_FLUSHED)
    assert Connection(*history, feeds_a_stage=True).timer is None
    assert Connection(*history, OUT_CLOSED, feeds_a_stage=True).timer == 500
    assert Connection(*history, STOP, GONE, feeds_a_stage=True).timer == 500


def test_drain_starts_again_once_a_stop_has_been_reported_on():
    stage = Connection(*JOB_HOLDS_STDOUT)
    assert (stage(STOP, at=100), stage.timer) == ("STOP", None)
    assert (stage(GONE, at=200), stage.timer) == ("", 700)


# Stopping


def test_a_stop_takes_the_place_of_the_sweep():
    stage = Connection(READY)
    assert (stage(STOP, STOP), stage.link.takes_input) == ("STOP", False)
    assert stage(Status(143), OUT_CLOSED, ERR_CLOSED) == ""
    assert (stage(GONE), stage(TIMER)) == ("HANG_UP", "")
    assert stage.ending == (143, RemoteEnd(GONE))


@pytest.mark.parametrize("stale", [LEFT, ALONE])
def test_after_a_stop_only_the_report_on_the_stop_counts(stale):
    stage = Connection(*CLEAN_EXIT, STOP)
    assert (stage(stale), stage(GONE)) == ("", "HANG_UP")


@pytest.mark.parametrize(("earlier", "actions"), [(GONE, "STOP HANG_UP"), (LEFT, "STOP")])
def test_a_stop_needs_a_new_report_unless_the_tree_was_already_gone(earlier, actions):
    assert Connection(READY, Status(0), earlier)(STOP, OUT_CLOSED, ERR_CLOSED) == actions


def test_a_kill_that_is_not_confirmed_is_given_up_on_a_little_before_drain_ends():
    stage = Connection(READY, STOP)
    assert (stage(KILL, at=100), stage.timer) == ("KILL", 550)
    assert (stage(Status(137), OUT_FLUSHED, ERR_CLOSED, at=200), stage.timer) == ("", 550)
    assert (stage(TIMER), stage(CLIENT_EXITED)) == ("HANG_UP KILL_CLIENT", "")
    assert stage.ending == (137, RemoteEnd(UNCONFIRMED, cut=frozenset({STDOUT})))


def test_a_stage_that_the_run_gives_up_on_ends_at_once():
    stage = Connection(READY)
    assert stage(RELEASE) == "HANG_UP KILL_CLIENT"
    assert stage.ending == (None, RemoteEnd(UNCONFIRMED, cut=frozenset({STDOUT, STDERR})))


# Losing the connection


@pytest.mark.parametrize(
    "failure",
    [
        SimpleEvent.BROKE,
        SimpleEvent.INPUT_FAILED,
        SimpleEvent.SESSION_LOST,
        Disconnected(STDOUT),
        Disconnected(STDERR),
        ERR_CLOSED,
    ],
)
def test_a_stage_that_is_lost_has_no_status_and_no_confirmed_tree(failure):
    stage = Connection(READY)
    assert (stage(failure, at=100), stage.timer) == ("HANG_UP", 1100)
    assert stage(Status(0), GONE, TIMER) == "KILL_CLIENT"
    assert stage.ending == (None, RemoteEnd(UNCONFIRMED, True, cut=frozenset({STDOUT, STDERR})))


@pytest.mark.parametrize(
    ("history", "event", "is_lost"),
    [
        ((READY,), CLIENT_EXITED, False),
        ((READY, Status(0)), SimpleEvent.INPUT_FAILED, False),
        ((READY, STOP), SimpleEvent.SESSION_LOST, False),
        ((READY, OUT_CLOSED), Disconnected(STDOUT), False),
        ((READY, Status(0), ERR_CLOSED, GONE), Disconnected(STDERR), False),
        ((READY, Status(0), ERR_CLOSED), Disconnected(STDERR), True),
        ((READY, Status(0), GONE), Disconnected(STDERR), True),
    ],
)
def test_a_failure_loses_the_stage_only_if_it_costs_us_something(history, event, is_lost):
    assert Connection(*history, event).link.lost is is_lost


# Closing


@pytest.mark.parametrize("last", range(3))
def test_closing_waits_for_the_client_to_exit_and_for_both_of_its_pipes_to_end(last):
    stage = Connection(*CLEAN_EXIT, GONE, *CLIENT_LEAVES[:last], *CLIENT_LEAVES[last + 1 :])
    assert stage.link.phase is LinkPhase.CLOSING
    stage(CLIENT_LEAVES[last])
    assert stage.ending == (3, RemoteEnd(GONE))


@pytest.mark.parametrize("event", [TIMER, KILL, RELEASE])
@pytest.mark.parametrize(("tree", "actions"), [(GONE, ""), (UNCONFIRMED, "KILL_CLIENT")])
def test_a_client_that_stays_is_killed_unless_all_went_well(event, tree, actions):
    stage = Connection(*CLEAN_EXIT, tree)
    assert (stage(event), stage.ending) == (actions, (3, RemoteEnd(tree)))


def test_a_client_that_has_exited_is_not_killed():
    assert Connection(READY, CLIENT_EXITED)(RELEASE) == "HANG_UP"


# Keeping the connection


@pytest.mark.parametrize("tree", [GONE, LEFT])
def test_a_connection_with_nothing_under_way_is_kept(tree):
    stage = Connection(READY, INPUT_DELIVERED, Status(3), tree, OUT_FLUSHED, wants_to_keep=True)
    assert stage(ERR_CLOSED, OUT_CLOSED) == "FINISH KEEP"
    assert stage.ending == (3, RemoteEnd(tree))


@pytest.mark.parametrize("flaw", [CLIENT_EXITED, Disconnected(STDOUT), SimpleEvent.JOB_STOPPED])
def test_a_connection_with_a_flaw_is_not_kept(flaw):
    stage = Connection(*CLEAN_EXIT, INPUT_DELIVERED, flaw, wants_to_keep=True)
    assert stage(GONE) == "FINISH HANG_UP"
