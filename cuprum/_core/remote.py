"""The life of one remote stage's connection: ``step(link, event) -> (link, actions)``.

To the run's own reducer a remote stage is one more stage, which it terminates, kills and sees exit.
This reducer turns those orders into frames for the remote side, and decides when the stage has
ended.

    CONNECTING  the remote side has not got the command, so nothing can be running there
    OPEN        the program may be running
    CLOSING     all is known that will be, and the client gets a moment to exit
    ENDED

A stage ends by itself only once the remote side has reported three things: the program's status,
the end of each output stream, and what is left of the tree. The client's own status counts for
nothing. ssh exits 255 for a program that does, and can exit 0 with output still to come.

If the connection breaks before then, the stage is *lost*. It has no status, and its tree is not
confirmed gone. The remote side stops the tree when its frames end, but we can no longer see that.
"""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.state import RemoteEnd, RemoteTree

CLIENT_EXIT_TIME = 1_000_000_000
STDOUT, STDERR = 0, 1


class LinkPhase(Enum):
    """Where a connection is. The top of this file says what each means."""

    CONNECTING = auto()
    OPEN = auto()
    CLOSING = auto()
    ENDED = auto()


class StreamPhase(Enum):
    """Where stdout or stderr is."""

    OPEN = auto()
    FLUSHED = auto()
    """All that the program itself wrote has come, but a background job may write more."""
    CLOSED = auto()
    CUT = auto()


class SimpleEvent(Enum):
    """The events that carry no data."""

    READY = auto()
    """The remote side is waiting for the command."""
    REFUSED = auto()
    """It could not start the program. A status follows."""
    INPUT_FAILED = auto()
    """It could not pass input on, which is to be expected once the program has exited."""
    BROKE = auto()
    """It has acted without our word, or we could not read the input or write the output."""
    SESSION_LOST = auto()
    """It is a script, and the connection of its session's clean-up is lost."""
    JOB_STOPPED = auto()
    """A background job still held the output after ``drain``, and is being stopped."""
    CLIENT_EXITED = auto()
    STOP = auto()
    KILL = auto()
    RELEASE = auto()
    """The run has given up waiting."""
    TIMER = auto()


class Status(NamedTuple):
    """The program has exited."""

    returncode: int


class StreamMoved(NamedTuple):
    """The remote side has reported a stream FLUSHED or CLOSED."""

    stream: int
    phase: StreamPhase


class Disconnected(NamedTuple):
    """One of the client's pipes has ended. All reports but those about stdout come on stderr."""

    stream: int


LinkEvent: TypeAlias = SimpleEvent | Status | StreamMoved | Disconnected | RemoteTree


class LinkAction(Enum):
    """What the connection's thread is to do. The first five send a frame."""

    START = auto()
    FLUSH = auto()
    SWEEP = auto()
    STOP = auto()
    KILL = auto()
    HANG_UP = auto()
    """End the frames. Unless the tree has been dealt with, the remote side then stops it."""
    KILL_CLIENT = auto()


class Link(NamedTuple):
    """All that is known of one connection."""

    drain: int | None
    feeds_a_stage: bool
    """Whether its stdout is another stage's input, which must never be cut short."""
    outputs: tuple[int | None, int | None]
    """Which of the run's outputs each stream is. None if it is discarded, or feeds a stage."""
    phase: LinkPhase = LinkPhase.CONNECTING
    streams: tuple[StreamPhase, ...] = (StreamPhase.OPEN, StreamPhase.OPEN)
    connected: frozenset[int] = frozenset({STDOUT, STDERR})
    returncode: int | None = None
    tree: RemoteTree | None = None
    sent: frozenset[LinkAction] = frozenset()
    refused: bool = False
    lost: bool = False
    stopped_a_job: bool = False
    client_exited: bool = False
    timer: int | None = None

    @property
    def takes_input(self) -> bool:
        """Once it has been told to stop, the program must not see the end of its input."""
        return self.phase is LinkPhase.OPEN and LinkAction.STOP not in self.sent

    @property
    def cut_outputs(self) -> dict[int, int]:
        """By stream, the outputs of the run that we have stopped reading before their end."""
        cut = [stream for stream, phase in enumerate(self.streams) if phase is StreamPhase.CUT]
        return {stream: each for stream in cut if (each := self.outputs[stream]) is not None}


_Out: TypeAlias = list[LinkAction]
_ENDED_STREAM = (StreamPhase.CLOSED, StreamPhase.CUT)


def step(link: Link, event: LinkEvent, now: int) -> tuple[Link, tuple[LinkAction, ...]]:
    out: _Out = []
    if (
        event is SimpleEvent.CLIENT_EXITED
    ):  # Its pipes may still hold reports, so this proves nothing.
        link = link._replace(client_exited=True)
    elif isinstance(event, Disconnected):
        link = link._replace(connected=link.connected - {event.stream})
    if link.phase is LinkPhase.CONNECTING:
        link = _while_connecting(link, event, now, out)
    elif link.phase is LinkPhase.OPEN:
        link = _while_open(link, event, now, out)
    elif link.phase is LinkPhase.CLOSING and event in (SimpleEvent.TIMER, SimpleEvent.KILL):
        link = _end(link, out)
    if link.phase is LinkPhase.OPEN:
        link = _advance(link, now, out)
    # After a kill there is no time to wait for a reader that holds the last of the output up.
    is_all_over = link.client_exited and (not link.connected or LinkAction.KILL in link.sent)
    if link.phase is LinkPhase.CLOSING and (is_all_over or event is SimpleEvent.RELEASE):
        link = _end(link, out)
    return link, tuple(out)


def ending_of(link: Link) -> tuple[int | None, RemoteEnd]:
    """The stage's status, and what else the run has to know of an ENDED link."""
    tree, cut = link.tree or RemoteTree.UNCONFIRMED, frozenset(link.cut_outputs.values())
    end = RemoteEnd(tree, link.lost, link.refused, cut, link.stopped_a_job)
    return None if link.lost or link.refused else link.returncode, end


def _while_connecting(link: Link, event: LinkEvent, now: int, out: _Out) -> Link:
    if event is SimpleEvent.READY:
        return _send(link._replace(phase=LinkPhase.OPEN), LinkAction.START, out)
    if event in (SimpleEvent.STOP, SimpleEvent.KILL, SimpleEvent.RELEASE):
        link = _close(link._replace(tree=RemoteTree.GONE), now, out)
        return _send(link, LinkAction.KILL_CLIENT, out)
    if event is SimpleEvent.BROKE or isinstance(event, Disconnected | Status):
        return _close(link._replace(tree=RemoteTree.GONE, lost=True), now, out)
    return link


def _while_open(link: Link, event: LinkEvent, now: int, out: _Out) -> Link:
    is_stopping = LinkAction.STOP in link.sent
    match event:
        case Status(returncode):
            return _send(link._replace(returncode=returncode), LinkAction.FLUSH, out)
        case StreamMoved(stream) if stream == STDERR and link.returncode is None:
            return _lose(link, now, out)  # Whatever was to report the status has been killed.
        case StreamMoved(stream, phase) if link.streams[stream] not in _ENDED_STREAM:
            streams = (*link.streams[:stream], phase, *link.streams[stream + 1 :])
            return link._replace(streams=streams)
        case RemoteTree() if link.tree is not RemoteTree.GONE:
            # A sweep that was under way may answer after our stop, which goes further.
            return link if is_stopping and event is RemoteTree.LEFT else link._replace(tree=event)
        case SimpleEvent.REFUSED:
            return link._replace(refused=True)
        case SimpleEvent.JOB_STOPPED:
            return link._replace(stopped_a_job=True)
        case SimpleEvent.INPUT_FAILED if link.returncode is None:
            return _lose(link, now, out)
        case SimpleEvent.BROKE:
            return _lose(link, now, out)
        case SimpleEvent.SESSION_LOST if not is_stopping:
            # That remote side will kill the script after the grace. Ours has to terminate it first.
            return _lose(link, now, out)
        case Disconnected(stream) if _awaits_reports(link, stream):
            return _lose(link, now, out)
        case SimpleEvent.STOP if not is_stopping:
            tree = link.tree if link.tree is RemoteTree.GONE else None
            return _send(link._replace(tree=tree), LinkAction.STOP, out)
        case SimpleEvent.KILL if is_stopping and LinkAction.KILL not in link.sent:
            # The run waits for ``drain`` more. We give up a little sooner, to end the client first.
            timer = None if link.drain is None else now + link.drain * 9 // 10
            return _send(link._replace(timer=timer), LinkAction.KILL, out)
        case SimpleEvent.TIMER if LinkAction.KILL not in link.sent:
            return _cut(link._replace(timer=None), _drained_streams(link))
        case SimpleEvent.TIMER | SimpleEvent.RELEASE:
            link = _close(_cut(link, (STDOUT, STDERR)), now, out)
            return _send(link, LinkAction.KILL_CLIENT, out)
    return link


def _awaits_reports(link: Link, stream: int) -> bool:
    if stream == STDERR and (link.tree is None or link.returncode is None):
        return True
    return link.streams[stream] not in _ENDED_STREAM


def _drained_streams(link: Link) -> tuple[int, ...]:
    """Those that a background job may keep open for only ``drain``."""
    is_awaited = link.feeds_a_stage and link.streams[STDOUT] not in _ENDED_STREAM
    return () if is_awaited and LinkAction.STOP not in link.sent else (STDOUT, STDERR)


def _advance(link: Link, now: int, out: _Out) -> Link:
    if link.returncode is None or StreamPhase.OPEN in link.streams:
        return link
    is_stopping = LinkAction.STOP in link.sent
    if StreamPhase.FLUSHED in link.streams:
        # The clock starts only now, since a slow network or reader can hold output up for any time.
        is_cleaning_up = is_stopping and link.tree is None
        if LinkAction.KILL in link.sent or link.drain is None:
            return link
        if is_cleaning_up or not _drained_streams(link):
            return link._replace(timer=None)
        return link._replace(timer=now + link.drain) if link.timer is None else link
    if link.tree is None:
        link = link if LinkAction.KILL in link.sent else link._replace(timer=None)
        return link if is_stopping else _send(link, LinkAction.SWEEP, out)
    link = _close(link, now, out)
    # A client waits for as long as a remote daemon keeps a stream open.
    return _send(link, LinkAction.KILL_CLIENT, out) if StreamPhase.CUT in link.streams else link


def _cut(link: Link, which: tuple[int, ...]) -> Link:
    streams = [
        StreamPhase.CUT if index in which and phase is not StreamPhase.CLOSED else phase
        for index, phase in enumerate(link.streams)
    ]
    return link._replace(streams=tuple(streams))


def _lose(link: Link, now: int, out: _Out) -> Link:
    return _close(_cut(link._replace(lost=True), (STDOUT, STDERR)), now, out)


def _close(link: Link, now: int, out: _Out) -> Link:
    link = link._replace(phase=LinkPhase.CLOSING, timer=now + CLIENT_EXIT_TIME)
    return _send(link, LinkAction.HANG_UP, out)


def _end(link: Link, out: _Out) -> Link:
    """A client that stays although all went well is left alone. It has become a shared master
    connection, and other sessions are using it."""
    if link.lost or link.tree is not RemoteTree.GONE:
        link = _send(link, LinkAction.KILL_CLIENT, out)
    return link._replace(phase=LinkPhase.ENDED, timer=None)


def _send(link: Link, action: LinkAction, out: _Out) -> Link:
    """Each action is taken once at most."""
    if action in link.sent or (action is LinkAction.KILL_CLIENT and link.client_exited):
        return link
    out.append(action)
    return link._replace(sent=link.sent | {action})
