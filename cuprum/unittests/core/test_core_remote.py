"""Every state of a remote stage's connection, with any event at any time."""

from typing import NamedTuple

import pytest

from cuprum._core import remote
from cuprum._core.remote import (
    STDERR,
    STDOUT,
    Disconnected,
    Link,
    LinkAction,
    LinkPhase,
    SimpleEvent,
    Status,
    StreamMoved,
    StreamPhase,
)
from cuprum._core.state import RemoteTree

OUTPUTS = (STDOUT, STDERR)
EVENTS = [
    *SimpleEvent,
    *RemoteTree,
    Status(0),
    *(Disconnected(stream) for stream in (STDOUT, STDERR)),
    *(
        StreamMoved(s, p)
        for s in (STDOUT, STDERR)
        for p in (StreamPhase.FLUSHED, StreamPhase.CLOSED)
    ),
]


class Books(NamedTuple):
    """What has really happened, kept apart from the reducer's own record."""

    done: frozenset = frozenset()
    has_status: bool = False
    said_gone: bool = False
    closed: frozenset = frozenset()
    was_ended: bool = False
    """Whether the run has told it to stop."""
    is_input_delivered: bool = False


def checked_step(books, link, event):
    after, actions = remote.step(link, event, 0)
    is_report = not isinstance(event, SimpleEvent | Disconnected)
    if is_report and link.phase is not LinkPhase.OPEN:
        pass  # It is too early or too late to count as the reducer's reason for anything.
    elif isinstance(event, Status):
        books = books._replace(has_status=True)
    elif isinstance(event, StreamMoved) and event.phase is StreamPhase.CLOSED:
        books = books._replace(closed=books.closed | {event.stream})
    elif event is RemoteTree.GONE or (event is SimpleEvent.ALONE and not books.was_ended):
        books = books._replace(said_gone=True)
    elif event in (SimpleEvent.STOP, SimpleEvent.RELEASE) or (
        event is SimpleEvent.KILL and link.phase is LinkPhase.CONNECTING
    ):
        books = books._replace(was_ended=True)
    if event is SimpleEvent.INPUT_DELIVERED and link.phase is LinkPhase.OPEN:
        books = books._replace(is_input_delivered=True)
    for action in actions:
        assert action is not LinkAction.RECONNECT or LinkAction.START not in books.done, "run twice"
        assert action not in books.done, "an action twice"
        assert action is not LinkAction.START or not books.was_ended, "a start after a stop"
        assert action is not LinkAction.KILL or LinkAction.STOP in books.done, "a kill with no stop"
        assert action is not LinkAction.STOP or books.was_ended, "a stop that nobody asked for"
        books = books._replace(done=books.done | {action})
    assert after.phase.value >= link.phase.value
    assert not (after.takes_input and books.was_ended), "input could end after a stop"
    if after.phase is LinkPhase.ENDED:
        check_ending(books, after)
    return books, after


def check_ending(books, link):
    returncode, end = remote.ending_of(link)
    assert (LinkAction.HANG_UP in books.done) != (LinkAction.KEEP in books.done)
    if LinkAction.KEEP in books.done:
        is_quiet = books.is_input_delivered and books.closed == {STDOUT, STDERR}
        assert is_quiet and LinkAction.UNREAD not in books.done, "kept with bytes under way"
        assert returncode is not None and not books.was_ended, "kept after a failure or a stop"
        assert end.tree is not RemoteTree.UNCONFIRMED and LinkAction.FINISH in books.done
    if end.tree is RemoteTree.GONE:
        assert books.said_gone or LinkAction.START not in books.done, "gone on nobody's word"
    assert returncode is None or books.has_status, "a status that was never reported"
    if books.was_ended:
        return
    assert (returncode is None) == (end.lost or end.refused), "no status, and no reason"
    if returncode is not None:
        assert end.cut >= {STDOUT, STDERR} - books.closed, "missing output is not admitted"
        assert STDOUT in books.closed or not link.feeds_a_stage, "half an input for the next stage"
        if end.tree is RemoteTree.GONE and not end.cut:
            assert LinkAction.KILL_CLIENT not in books.done, "a master connection is killed"


def require_an_end(link, events):
    """After these events, it has to end on its timers alone, whatever the remote side does."""
    for event in events:
        link, _ = remote.step(link, event, 0)
    for _ in range(2):
        if link.phase is not LinkPhase.ENDED:
            assert link.timer is not None, "a wait without end"
            link, _ = remote.step(link, SimpleEvent.TIMER, 0)
    assert link.phase is LinkPhase.ENDED, "a wait without end"


def search(feeds_a_stage, events=EVENTS):
    """The link starts with a kept connection, and may go on to a new one."""
    nodes = [(Books(), Link(10, feeds_a_stage, OUTPUTS, wants_to_keep=True, timer=0))]
    seen, links = set(nodes), set()
    for books, link in nodes:
        if link not in links:
            links.add(link)
            require_an_end(link, [SimpleEvent.STOP, SimpleEvent.KILL])
        if link.phase is LinkPhase.ENDED:
            continue
        for event in events:
            if event is not SimpleEvent.TIMER or link.timer is not None:
                node = checked_step(books, link, event)
                if node not in seen:
                    seen.add(node)
                    nodes.append(node)
    return len(nodes)


def test_every_state_that_the_main_events_lead_to_keeps_the_promises_and_can_end():
    rare = {"REFUSED", "JOB_STOPPED", "SESSION_LOST", "INPUT_FAILED", "CLIENT_EXITED"}
    events = [each for each in EVENTS if getattr(each, "name", None) not in rare]
    assert search(True, events) > 1000  # A search that shrank to nothing would pass everything.


@pytest.mark.slow
@pytest.mark.parametrize("feeds_a_stage", [True, False])
def test_so_does_every_state_of_a_connection(feeds_a_stage):
    assert search(feeds_a_stage) > 10_000


def trusting(link, honest=remote.ending_of):
    return honest(link._replace(tree=RemoteTree.GONE))


def forgetting_cuts(link, honest=remote.ending_of):
    return honest(link._replace(outputs=(None, None)))


FAULTS = {
    "gone on nobody's word": ("ending_of", trusting),
    "missing output is not admitted": ("ending_of", forgetting_cuts),
    "half an input for the next stage": ("_drained_streams", lambda link: (STDOUT, STDERR)),
    "kept with bytes under way": ("_can_keep", lambda link: link.streams[0] is StreamPhase.CLOSED),
    "a wait without end": ("_end", lambda link, out: link),
}


@pytest.mark.slow
@pytest.mark.parametrize("complaint", FAULTS)
def test_the_search_notices_a_faulty_connection(monkeypatch, complaint):
    monkeypatch.setattr(remote, *FAULTS[complaint])
    with pytest.raises(AssertionError, match=complaint):
        search(True)


if __name__ == "__main__":
    print(search(False) + search(True), "states")
