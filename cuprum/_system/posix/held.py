"""Keeps our ends of the runs' pipes open after this program dies, for the watcher to take over.

If they closed with us, a stage that reads would take half of its input for the whole, and a stage
that prints would die of SIGPIPE before it could clean up.

A descriptor that has been sent on a Unix socket, and not yet received, stays open for as long as
any process has that socket. So to *hold* an end, we send ourselves a copy of it and leave the
message in the socket's queue. The watcher only has to inherit the socket, and does nothing while we
live.

A queue gives up its messages only in order. To *release* one end, we therefore send all the others
again, and then drop the older messages. So that this costs the same however many runs there are,
the ends are divided by their numbers into *buckets*, each with a queue of its own. The buckets' own
sockets wait in one more queue, the *root*, which is the one that the watcher inherits.

This is for Linux only. Dropping a message has to close its descriptors, and a socket has to survive
inside another's queue. Neither can be counted on elsewhere.
"""

import _socket  # gevent and eventlet patch ``socket``, and leave this alone.
import fcntl
import sys
import termios
from array import array
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import groupby

from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback

# A message has room for 253 descriptors, and a queue for about 270 messages.
_BUCKET_SIZE = 128
_MOST_ENDED = 32
"""How many finished pipes a bucket collects before it drops them together."""


class _Socket(_socket.socket):
    """It closes without a warning when it is dropped."""

    __del__ = _socket.socket.close


class _Queue:
    """A pair of non-blocking sockets. Each message is one byte, with descriptors attached."""

    def __init__(self) -> None:
        # If the user's program has closed a standard stream, our socket must not take its number.
        # So we make pairs until one is above 2, and the others close when the list is dropped.
        sockets: list[_Socket] = []
        while not sockets or sockets[-2].fileno() < 3:
            sockets += [_Socket(fileno=each.detach()) for each in _socket.socketpair()]
        self.receiver, self._sender = sockets[-2:]
        self.receiver.setblocking(False)
        self._sender.setblocking(False)

    def send(self, descriptors: Collection[int]) -> None:
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, array("i", descriptors)
        self._sender.sendmsg([b"!"], [rights])

    def length(self) -> int:
        """The number of messages that are waiting, which is also the number of bytes."""
        count = array("i", [0])
        fcntl.ioctl(self.receiver, termios.FIONREAD, count)
        return count[0]

    def drop(self, count: int) -> None:
        """Discard the oldest ``count`` messages.

        A plain ``recv`` has no room for descriptors, so the system closes those that are attached.
        """
        while count and (dropped := self.receiver.recv(count)):
            count -= len(dropped)

    def close(self) -> None:
        self._sender.close()
        self.receiver.close()


class _Bucket:
    """The held ends in one range of numbers. Any thread may add or remove its own run's.

    A launch in ``HeldEnds.hold`` races with the supervisor in ``renew``, and they need no lock. The
    launch puts its end in ``ends`` and then sends it. The supervisor counts the messages, then
    sends all of ``ends`` again, and then drops as many messages as it counted. If the launch's
    message was counted, its end was already in ``ends``, and so is sent again. If not, its message
    is not dropped. Were either side to swap its first two steps, a new run's pipe could be lost.

    The caller of a run that ends early also races with ``renew``. It may close an end that the
    supervisor is about to send again, and the number may by then belong to some other file. But the
    caller adds to ``ended`` before it closes the end, and ``renew`` empties that list before it
    reads ``ends``. So if the list is not empty after the send, the message may be wrong.
    """

    def __init__(self) -> None:
        self.queue = _Queue()
        self.ends: set[int] = set()
        self.ended: list[int] = []
        """The released ends that are still in the queue, because their pipes had ended."""
        self.is_suspect = False
        """True if the latest renewal may have sent a wrong descriptor, and has to be repeated."""

    def renew(self) -> None:
        """Replace the messages in the queue by a single one, with just the ends that are still
        held.

        The new message goes in before the old ones come out, so those ends are held even if we die
        in between.
        """
        self.ended.clear()
        outdated = self.queue.length()
        is_sent = self._send_all()
        # We drop the old messages even if the send failed, since a copy of a released end would
        # keep its pipe from ever ending. Dropping them may also make room for a second try.
        self.queue.drop(outdated)
        if not is_sent:
            self._send_all()
        self.is_suspect = bool(self.ended)

    def _send_all(self) -> bool:
        """Send all the held ends in one message, and return False if the system refuses.

        It does if this user's processes have more descriptors in their queues than
        ``RLIMIT_NOFILE``.
        """
        try:
            if self.ends:
                self.queue.send(self.ends.copy())
        except OSError:
            return False
        return True


class HeldEnds:
    """All the held ends of one supervisor. Any thread may ``hold``.

    Holding is a precaution, so a run goes on even if its ends cannot be held.
    """

    def __init__(self, wake: Callback) -> None:
        """``wake`` has the supervisor call ``tidy`` soon."""
        self._wake = wake
        self._buckets: dict[int, _Bucket] = {}
        self._root: _Queue | None = None
        if sys.platform == "linux":
            with suppress(OSError):  # A sandbox may forbid sockets.
                self._root = _Queue()

    @property
    def descriptor(self) -> int | None:
        """The root queue's socket, which the watcher has to inherit. None if nothing can be
        held."""
        return None if self._root is None else self._root.receiver.fileno()

    def hold(self, ends: Iterable[int]) -> None:
        """Hold these ends, with one message for those that share a bucket."""
        if self._root is None:
            return
        for index, (*together,) in groupby(ends, lambda end: end // _BUCKET_SIZE):
            with suppress_system_errors():
                if (bucket := self._buckets.get(index)) is None:
                    bucket = _Bucket()
                    self._root.send([bucket.queue.receiver.fileno()])
                    # Another launch may have made a bucket meanwhile. ``setdefault`` is atomic, so
                    # both use the same one, and the other stays empty. Each is sent to the root
                    # before it is published, so the watcher can reach every bucket that has ends.
                    bucket = self._buckets.setdefault(index, bucket)
                bucket.ends.update(together)
                bucket.queue.send(together)

    def release(self, end: int, has_ended: bool = False) -> None:
        """Stop holding an end, before it is closed. Only the supervisor may, unless it has ended.

        No copy is left in the queue when this returns, unless the pipe ``has_ended``. No process is
        at the other end of such a pipe, so none can tell that it is still open. Several of those
        are dropped together at a later turn of the supervisor, which makes a run cheaper.
        """
        bucket = self._buckets.get(end // _BUCKET_SIZE)
        if bucket is not None and end in bucket.ends:
            bucket.ends.remove(end)
            if not has_ended:
                return bucket.renew()
            bucket.ended.append(end)

    def tidy(self) -> None:
        """Drop the pipes that have ended, where enough have. The supervisor calls this."""
        for bucket in [*self._buckets.values()]:
            if bucket.is_suspect or len(bucket.ended) >= _MOST_ENDED:
                bucket.renew()
            if bucket.is_suspect:
                self._wake()

    def close(self) -> None:
        """Close our sockets, without reading from them.

        A forked child calls this too. It shares the queues with its parent, and must not change
        them.
        """
        while self._buckets:
            self._buckets.popitem()[1].queue.close()
        if self._root is not None:
            self._root.close()
            self._root = None


def receive_held_ends(descriptor: int) -> list[int]:
    """Take all the held ends out of the root queue. The watcher calls this after our death.

    The same pipe may be returned more than once, under different numbers.
    """
    return [end for bucket in _receive_all(descriptor) for end in _receive_all(bucket)]


def _receive_all(descriptor: int) -> list[int]:
    receiver, received = _Socket(fileno=descriptor), array("i")
    receiver.setblocking(False)
    ancillary_size = _socket.CMSG_SPACE(_BUCKET_SIZE * received.itemsize)
    with suppress(BlockingIOError):
        while (message := receiver.recvmsg(1, ancillary_size))[0]:
            for _, _, rights in message[1]:
                received.frombytes(rights)
    return received.tolist()
