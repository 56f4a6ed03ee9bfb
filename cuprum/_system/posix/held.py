"""Keeps our ends of the runs' pipes open after our death, for the watcher to take over.

If they closed with us, a stage that reads would take half an input for the whole, and one that
prints would die of SIGPIPE before it could clean up.

A descriptor that has been sent on a Unix socket, and not yet received, stays open for as long as
any process has that socket. So we send ourselves a copy of each end, and leave it in the queue. The
watcher only has to inherit the socket, and does nothing while we live.

A queue gives up its messages in order. To let go of one end, we therefore send all the others
again, and then drop the older messages. So that this costs the same however many runs there are,
the ends are divided by their numbers into *buckets*, each with a queue of its own. The buckets' own
sockets wait in one more queue, which is the one that the watcher inherits.

This is for Linux only. Dropping a message has to close its descriptors, and a socket has to survive
inside another's queue. Neither can be counted on elsewhere.
"""

import _socket  # gevent and eventlet patch ``socket``, and leave this alone.
import fcntl
import sys
import termios
from array import array
from collections.abc import Collection
from contextlib import suppress

from cuprum._host.signals import suppress_system_errors

# A message has room for 253 descriptors, and a queue for about 270 messages.
_BUCKET_SIZE = 128
_MOST_ENDED = 8


class _Socket(_socket.socket):
    """It closes without a warning when it is dropped."""

    __del__ = _socket.socket.close


class _Queue:
    """A pair of non-blocking sockets. Each message is one byte, with descriptors attached."""

    def __init__(self) -> None:
        # A host that has closed a standard stream must not find one of ours in its place.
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
        count = array("i", [0])
        fcntl.ioctl(self.receiver, termios.FIONREAD, count)
        return count[0]

    def drop(self, count: int) -> None:
        """A plain read has no room for descriptors, so the system closes them."""
        while count and (dropped := self.receiver.recv(count)):
            count -= len(dropped)

    def close(self) -> None:
        self._sender.close()
        self.receiver.close()


class _Bucket:
    """The held ends in one range of numbers. Launches add them, and the supervisor removes them.

    The two race, and need no lock. A launch notes its end and then sends it, while the supervisor
    counts the messages and then reads the notes. So whatever the counted messages hold is sent
    again before they are dropped. In any other order, a new run's pipe could be dropped with them.
    """

    def __init__(self) -> None:
        self.queue = _Queue()
        self.ends: set[int] = set()
        self._ended = 0
        """How many pipes that have ended are still in the queue."""

    def add(self, end: int) -> None:
        self.ends.add(end)
        self.queue.send([end])

    def remove(self, end: int, has_ended: bool) -> None:
        self.ends.remove(end)
        self._ended += has_ended
        if not has_ended or self._ended >= _MOST_ENDED:
            self._renew()

    def _renew(self) -> None:
        self._ended = 0
        outdated = self.queue.length()
        is_sent = self._send_all()
        # Even if that failed, since a copy that stayed would keep the pipe from ever ending.
        self.queue.drop(outdated)
        if not is_sent:
            self._send_all()

    def _send_all(self) -> bool:
        """It fails if this user's processes have more in their queues than ``RLIMIT_NOFILE``."""
        try:
            if self.ends:
                self.queue.send(self.ends.copy())
        except OSError:
            return False
        return True


class HeldEnds:
    """Any thread may ``hold``. A run goes on even if its ends cannot be held."""

    def __init__(self) -> None:
        self._buckets: dict[int, _Bucket] = {}
        self._root: _Queue | None = None
        if sys.platform == "linux":
            with suppress(OSError):  # A sandbox may forbid sockets.
                self._root = _Queue()

    @property
    def descriptor(self) -> int | None:
        """What the watcher has to inherit."""
        return None if self._root is None else self._root.receiver.fileno()

    def hold(self, end: int) -> None:
        if self._root is None:
            return
        with suppress_system_errors():
            if (bucket := self._buckets.get(end // _BUCKET_SIZE)) is None:
                bucket = _Bucket()
                self._root.send([bucket.queue.receiver.fileno()])
                # Another launch may have made one meanwhile. Ours then stays empty.
                bucket = self._buckets.setdefault(end // _BUCKET_SIZE, bucket)
            bucket.add(end)

    def release(self, end: int, has_ended: bool = False) -> None:
        """For the supervisor, before it closes any end. No copy is left when this returns.

        The exception is a pipe that ``has_ended``: no process is at its other end, so none can tell
        that it is still open. Several of those are dropped together, which makes a run cheaper.
        """
        bucket = self._buckets.get(end // _BUCKET_SIZE)
        if bucket is not None and end in bucket.ends:
            bucket.remove(end, has_ended)

    def close(self) -> None:
        """In a forked child too, where the queues are the parent's and must not change."""
        while self._buckets:
            self._buckets.popitem()[1].queue.close()
        if self._root is not None:
            self._root.close()
            self._root = None


def receive_held_ends(descriptor: int) -> list[int]:
    """For the watcher, after our death. A pipe may come more than once."""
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
