"""The life of one remote stage's connection: ``step(link, event, now) -> (link, actions)``.

A remote stage has two helpers. The *client* is the local process that makes the connection, such as
ssh. The *remote script* is ``_remote/remote_side.sh``, which runs on the remote machine and starts
the program there. We send the script *frames*, which are orders on the client's stdin. It sends us
*reports*, which are marked lines among the program's output.

The run's own reducer treats a remote stage like any other: it terminates it, kills it and sees it
exit. This reducer turns those orders into frames, and decides when the stage has ended. Its state
is a ``Link``, and ``_remote/stage.py`` carries out its actions. The phases are:

    CONNECTING  the remote script has not got the command, so nothing can be running there, and a
                kept connection that turns out to be dead can be replaced by a new one
    OPEN        the program may be running
    CLOSING     we will learn nothing more, and the client gets a moment in which to exit
    ENDED       the run's reducer can be told that the stage has exited

A stage ends by itself only once the remote script has reported three things: the program's exit
status, the end of each output stream, and what is left of the tree. The client's own status is
never used. ssh exits with 255 both for its own errors and for a program that exits with 255, and it
can exit with 0 while output is still to come.

If the connection breaks before then, the stage is *lost*. It has no status, and its tree is not
confirmed gone. The remote script stops the tree when our frames end, but we can no longer see that.

Under ``Via.connect``, a stage that ends by itself may leave its connection for the next run, and
then skips CLOSING. ``_can_keep`` decides that.
"""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.state import RemoteEnd, RemoteTree

CLIENT_EXIT_TIME = 1_000_000_000
KEPT_ANSWER_TIME = 2_000_000_000
"""How long a kept connection has in which to be ready, before we take it for dead."""
STDOUT, STDERR = 0, 1


class LinkPhase(Enum):
    """How far a connection has got. The top of this file says what each phase means."""

    CONNECTING = auto()
    OPEN = auto()
    CLOSING = auto()
    ENDED = auto()


class StreamPhase(Enum):
    """How far the program's stdout or stderr has got."""

    OPEN = auto()
    FLUSHED = auto()
    """All that the program itself wrote has come, but a background job may write more."""
    CLOSED = auto()
    CUT = auto()
    """We gave up on the stream before its end."""


class SimpleEvent(Enum):
    """The events that carry no data."""

    READY = auto()
    """The remote script is waiting for the command."""
    REFUSED = auto()
    """The remote script could not start the program. A ``Status`` follows."""
    INPUT_DELIVERED = auto()
    """The remote script has passed all the input on, and we have sent it the input's end."""
    INPUT_FAILED = auto()
    """The remote script could not pass input on, which is to be expected once the program has
    exited."""
    READER_LEFT = auto()
    """The stage after this one has stopped reading our stdout."""
    ALONE = auto()
    """The program has exited, and a quick search has found no process that it left."""
    BROKE = auto()
    """The stage cannot go on. Either the remote script has acted on its own, as it does when its
    own timeout runs out, or something failed here, such as reading the input or writing the
    output."""
    SESSION_LOST = auto()
    """This stage belongs to a shell session, and the separate connection that cleans up after that
    session has been lost."""
    JOB_STOPPED = auto()
    """A background job still held the output after ``drain``, and is being stopped."""
    CLIENT_EXITED = auto()
    STOP = auto()
    """The run's reducer has terminated the stage. ``KILL`` likewise says that it has killed it."""
    KILL = auto()
    RELEASE = auto()
    """The run has given up waiting for the stage."""
    TIMER = auto()
    """The time in ``Link.timer`` has come."""


class Status(NamedTuple):
    """The program has exited."""

    returncode: int


class StreamMoved(NamedTuple):
    """The remote script has reported that a stream is FLUSHED or CLOSED."""

    stream: int
    phase: StreamPhase


class Disconnected(NamedTuple):
    """The client's stdout or stderr has ended, so no more reports can come on that stream.

    Reports about the program's stdout come on stdout, and all the others come on stderr.
    """

    stream: int


LinkEvent: TypeAlias = SimpleEvent | Status | StreamMoved | Disconnected | RemoteTree


class LinkAction(Enum):
    """What the stage's thread is to do. The first six send a frame."""

    START = auto()
    """Have the remote script start the program."""
    UNREAD = auto()
    """Have the remote script give the program a broken pipe."""
    SWEEP = auto()
    """Ask the remote script to stop whatever ``leftovers`` does not allow, and to report on the
    tree."""
    STOP = auto()
    KILL = auto()
    FINISH = auto()
    """Tell the remote script that the run is over, so that it stops nothing more."""
    RECONNECT = auto()
    """Drop the kept connection that we were given, and make a new one."""
    KEEP = auto()
    """Leave the connection for another run."""
    HANG_UP = auto()
    """Close the client's stdin. The remote script then stops the tree, unless that has been dealt
    with."""
    KILL_CLIENT = auto()


_NOTED = (SimpleEvent.INPUT_DELIVERED, SimpleEvent.REFUSED, SimpleEvent.JOB_STOPPED)
"""The events that call for no action, but matter at the end."""
_NO_MORE_INPUT = (LinkAction.STOP, LinkAction.FINISH)


class Link(NamedTuple):
    """All that is known of one connection."""

    drain: int | None
    feeds_a_stage: bool
    """True if the program's stdout is another stage's input, which must never be cut short."""
    outputs: tuple[int | None, int | None]
    """For stdout and for stderr, the index of the run's output that it goes to. An entry is None if
    that stream is discarded, or feeds a stage."""
    wants_to_keep: bool = False
    """True if the stage's ``Via`` keeps its connections."""
    phase: LinkPhase = LinkPhase.CONNECTING
    streams: tuple[StreamPhase, ...] = (StreamPhase.OPEN, StreamPhase.OPEN)
    connected: frozenset[int] = frozenset({STDOUT, STDERR})
    """Those of the client's stdout and stderr that have not ended."""
    returncode: int | None = None
    tree: RemoteTree | None = None
    """What is known of the program's processes, or None while we still need a report on them."""
    sent: frozenset[LinkAction] = frozenset()
    """The actions that have been taken so far."""
    noted: frozenset[SimpleEvent] = frozenset()
    """Those of the events in ``_NOTED`` that have happened."""
    lost: bool = False
    client_exited: bool = False
    timer: int | None = None
    """When the present wait ends: for a kept connection to be ready, for a background job's output,
    for the remote script to confirm a kill, or for the client to exit. So while CONNECTING, it is
    set only if an earlier run has used the connection."""

    @property
    def takes_input(self) -> bool:
        """Whether more input, or the end of the input, may be sent to the program.

        A program that has been told to stop must not see its input end, or it could take half of
        the input for the whole.
        """
        return self.phase is LinkPhase.OPEN and self.sent.isdisjoint(_NO_MORE_INPUT)

    @property
    def cut_outputs(self) -> dict[int, int]:
        """Map each stream that we gave up on to the index of the run's output that it goes to."""
        cut = [stream for stream, phase in enumerate(self.streams) if phase is StreamPhase.CUT]
        return {stream: each for stream in cut if (each := self.outputs[stream]) is not None}


_Out: TypeAlias = list[LinkAction]
_ENDED_STREAM = (StreamPhase.CLOSED, StreamPhase.CUT)


def step(link: Link, event: LinkEvent, now: int) -> tuple[Link, tuple[LinkAction, ...]]:
    """Apply one event. Return the new state, and the actions to take in that order."""
    out: _Out = []
    if event is SimpleEvent.CLIENT_EXITED:
        # The client's pipes may still hold reports, so its exit alone does not lose the stage.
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
    """Return the stage's exit code, and what else the run has to know, once the link has ENDED."""
    tree, cut = link.tree or RemoteTree.UNCONFIRMED, frozenset(link.cut_outputs.values())
    refused = SimpleEvent.REFUSED in link.noted
    end = RemoteEnd(tree, link.lost, refused, cut, SimpleEvent.JOB_STOPPED in link.noted)
    return None if link.lost or refused else link.returncode, end


def _while_connecting(link: Link, event: LinkEvent, now: int, out: _Out) -> Link:
    """Handle an event before the program has started, when there is no remote tree yet."""
    if event is SimpleEvent.READY:
        return _send(link._replace(phase=LinkPhase.OPEN, timer=None), LinkAction.START, out)
    if event in (SimpleEvent.STOP, SimpleEvent.KILL, SimpleEvent.RELEASE):
        link = _close(link._replace(tree=RemoteTree.GONE), now, out)
        return _send(link, LinkAction.KILL_CLIENT, out)
    has_failed = event is SimpleEvent.BROKE or isinstance(event, Disconnected | Status)
    is_in_doubt = event in (SimpleEvent.TIMER, SimpleEvent.CLIENT_EXITED, SimpleEvent.INPUT_FAILED)
    if link.timer is not None and (has_failed or is_in_doubt):
        fresh = Link(link.drain, link.feeds_a_stage, link.outputs, link.wants_to_keep)
        return _send(fresh, LinkAction.RECONNECT, out)
    if has_failed:
        return _close(link._replace(tree=RemoteTree.GONE, lost=True), now, out)
    return link


def _while_open(link: Link, event: LinkEvent, now: int, out: _Out) -> Link:
    is_stopping = LinkAction.STOP in link.sent
    match event:
        case Status(returncode) if link.returncode is None:
            return link._replace(returncode=returncode)
        case StreamMoved(stream) if stream == STDERR and link.returncode is None:
            # The remote process that reports the status holds stderr open until it has done so. If
            # stderr ends first, that process has been killed, and no status will come.
            return _lose(link, now, out)
        case StreamMoved(stream, phase) if link.streams[stream] not in _ENDED_STREAM:
            streams = (*link.streams[:stream], phase, *link.streams[stream + 1 :])
            return link._replace(streams=streams)
        case RemoteTree() if link.tree is not RemoteTree.GONE:
            # A sweep that was under way may answer after we have sent a stop. A stop leaves nothing
            # running, so we go on waiting for the report on the stop.
            return link if is_stopping and event is RemoteTree.LEFT else link._replace(tree=event)
        case SimpleEvent.ALONE if not is_stopping:
            # A stop can orphan a process, which only the stop's own search would then know of.
            return _send(link._replace(tree=RemoteTree.GONE), LinkAction.FINISH, out)
        case SimpleEvent.READER_LEFT if link.streams[STDOUT] is not StreamPhase.CLOSED:
            return _send(link, LinkAction.UNREAD, out)
        case SimpleEvent() if event in _NOTED:
            return link._replace(noted=link.noted | {event})
        case SimpleEvent.INPUT_FAILED if link.returncode is None:
            return _lose(link, now, out)
        case SimpleEvent.BROKE:
            return _lose(link, now, out)
        case SimpleEvent.SESSION_LOST if not is_stopping:
            # The session's own remote script will kill this stage's program after the grace. We
            # hang up, so that this stage's remote script terminates the program first.
            return _lose(link, now, out)
        case Disconnected(stream) if _awaits_reports(link, stream):
            return _lose(link, now, out)
        case SimpleEvent.STOP if not is_stopping:
            tree = link.tree if link.tree is RemoteTree.GONE else None
            return _send(link._replace(tree=tree), LinkAction.STOP, out)
        case SimpleEvent.KILL if is_stopping and LinkAction.KILL not in link.sent:
            # After a kill, the run waits for ``drain`` and then gives up on the stage. We give up a
            # little sooner, so that there is time to end the client first.
            timer = None if link.drain is None else now + link.drain * 9 // 10
            return _send(link._replace(timer=timer), LinkAction.KILL, out)
        case SimpleEvent.TIMER if LinkAction.KILL not in link.sent:
            # A background job has kept a stream open for the whole of ``drain``.
            return _cut(link._replace(timer=None), _drained_streams(link))
        case SimpleEvent.TIMER | SimpleEvent.RELEASE:
            # The kill was not confirmed in time, or the run has given up on us.
            link = _close(_cut(link, (STDOUT, STDERR)), now, out)
            return _send(link, LinkAction.KILL_CLIENT, out)
    return link


def _awaits_reports(link: Link, stream: int) -> bool:
    """Whether we still need a report that can only come on this stream of the client's."""
    if stream == STDERR and (link.tree is None or link.returncode is None):
        return True
    return link.streams[stream] not in _ENDED_STREAM


def _drained_streams(link: Link) -> tuple[int, ...]:
    """Return the streams that we may give up on if a background job keeps them open for ``drain``.

    There are none while stdout is still feeding another stage, unless we are stopping anyway.
    """
    is_awaited = link.feeds_a_stage and link.streams[STDOUT] not in _ENDED_STREAM
    return () if is_awaited and LinkAction.STOP not in link.sent else (STDOUT, STDERR)


def _advance(link: Link, now: int, out: _Out) -> Link:
    """Once the program has exited, wait for its streams, then ask for a sweep, and then close."""
    if link.returncode is None or StreamPhase.OPEN in link.streams:
        return link
    is_stopping = LinkAction.STOP in link.sent
    if StreamPhase.FLUSHED in link.streams:
        # All of the program's own output has come, and a background job may be holding a stream
        # open. The ``drain`` timer starts only at this point, since a slow network or a slow reader
        # can hold up the program's output for any length of time.
        is_cleaning_up = is_stopping and link.tree is None
        if LinkAction.KILL in link.sent or link.drain is None:
            return link
        if is_cleaning_up or not _drained_streams(link):
            return link._replace(timer=None)
        return link._replace(timer=now + link.drain) if link.timer is None else link
    if link.tree is None:
        link = link if LinkAction.KILL in link.sent else link._replace(timer=None)
        return link if is_stopping else _send(link, LinkAction.SWEEP, out)
    if not is_stopping:
        link = _send(link, LinkAction.FINISH, out)
    if _can_keep(link):
        return _send(link._replace(phase=LinkPhase.ENDED, timer=None), LinkAction.KEEP, out)
    link = _close(link, now, out)
    # The client would not exit by itself for as long as a remote daemon keeps a stream open.
    return _send(link, LinkAction.KILL_CLIENT, out) if StreamPhase.CUT in link.streams else link


def _can_keep(link: Link) -> bool:
    """Whether nothing of this run can still be on its way in either direction, or start to be.

    A process that the program has left may stay, since it holds none of the connection's streams.
    After UNREAD, stdout counts as closed although some output may be in transit.
    """
    return (
        link.wants_to_keep
        and link.noted == {SimpleEvent.INPUT_DELIVERED}
        and link.streams == (StreamPhase.CLOSED, StreamPhase.CLOSED)
        and link.tree is not RemoteTree.UNCONFIRMED
        and link.sent.isdisjoint({LinkAction.STOP, LinkAction.UNREAD})
        and len(link.connected) == 2
        and not link.client_exited
    )


def _cut(link: Link, which: tuple[int, ...]) -> Link:
    """Give up on the streams in ``which``, except those that have already ended."""
    streams = [
        StreamPhase.CUT if index in which and phase is not StreamPhase.CLOSED else phase
        for index, phase in enumerate(link.streams)
    ]
    return link._replace(streams=tuple(streams))


def _lose(link: Link, now: int, out: _Out) -> Link:
    """Record that the stage is lost, and hang up."""
    return _close(_cut(link._replace(lost=True), (STDOUT, STDERR)), now, out)


def _close(link: Link, now: int, out: _Out) -> Link:
    """Enter CLOSING: hang up, and give the client a moment in which to exit."""
    link = link._replace(phase=LinkPhase.CLOSING, timer=now + CLIENT_EXIT_TIME)
    return _send(link, LinkAction.HANG_UP, out)


def _end(link: Link, out: _Out) -> Link:
    """Enter ENDED, and kill the client unless all went well.

    A client that is still running although all went well has become a shared master connection,
    which other sessions are using. So we leave it alone.
    """
    if link.lost or link.tree is not RemoteTree.GONE:
        link = _send(link, LinkAction.KILL_CLIENT, out)
    return link._replace(phase=LinkPhase.ENDED, timer=None)


def _send(link: Link, action: LinkAction, out: _Out) -> Link:
    """Ask for an action, unless it has been taken before or would kill a client that has exited."""
    if action in link.sent or (action is LinkAction.KILL_CLIENT and link.client_exited):
        return link
    out.append(action)
    return link._replace(sent=link.sent | {action})
