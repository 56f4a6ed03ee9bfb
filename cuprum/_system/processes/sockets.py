"""Looks for signs of traffic on the sockets of some Linux processes, to tell whether a run is idle.

A process's own I/O counters miss ``send`` and ``recv``, so we ask the kernel about its sockets, as
``ss`` does: see sock_diag(7). A TCP socket counts its bytes. Unix and UDP sockets show only what is
queued, so for those we also look for a thread that nothing but the socket could have woken.
"""

import _socket  # ``socket`` is slow to import, and gevent patches it.
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from cuprum._core.idle import Traffic
from cuprum._system.processes.proc_files import GONE_OR_HIDDEN, live_directory, read
from cuprum._system.processes.waits import sockets_awaited_forever

_AF_NETLINK, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 16, 4, 20
_DUMP_REQUEST = 0x301
_HEADER = struct.Struct("=IHHII")
_LARGEST_REPLY = 1 << 16

_ANY_STATE = 0xFFFFFFFF
_CONNECTED = _ANY_STATE & ~(1 << 2 | 1 << 3 | 1 << 6 | 1 << 10)
"""A mask of all TCP states but SYN_SENT, SYN_RECV, TIME_WAIT and LISTEN. An attempt to connect that
gets no answer is not traffic."""
_INET_DIAG_INFO = 2
_UNIX_DIAG_RQLEN, _UDIAG_SHOW_RQLEN = 4, 0x10
_TCP_BYTES = slice(120, 136)
"""Where ``struct tcp_info`` has the bytes that were acknowledged, and those that were received."""


def _inet_request(family: int, protocol: int, states: int) -> bytes:
    return struct.pack("=BBBxI48x", family, protocol, 1 << (_INET_DIAG_INFO - 1), states)


_UNIX_REQUEST = struct.pack("=B3xI4xI8x", _socket.AF_UNIX, _ANY_STATE, _UDIAG_SHOW_RQLEN)
_REQUESTS = {
    b"TCP": _inet_request(_socket.AF_INET, _socket.IPPROTO_TCP, _CONNECTED),
    b"TCPv6": _inet_request(_socket.AF_INET6, _socket.IPPROTO_TCP, _CONNECTED),
    b"UDP": _inet_request(_socket.AF_INET, _socket.IPPROTO_UDP, _ANY_STATE),
    b"UDPv6": _inet_request(_socket.AF_INET6, _socket.IPPROTO_UDP, _ANY_STATE),
    b"UNIX": _UNIX_REQUEST,
    b"UNIX-STREAM": _UNIX_REQUEST,
}
"""The request that lists all sockets of a protocol, by the name that Linux gives the protocol."""


def traffic(pids: Iterable[int]) -> Traffic:
    """Return figures that stay the same for as long as these processes' sockets are silent."""
    held = {pid: dict(_sockets_of(pid)) for pid in pids}
    inodes_by_protocol = defaultdict(set)
    for sockets in held.values():
        for inode, protocol in sockets.items():
            inodes_by_protocol[protocol].add(inode)
    signs: set[tuple[int, object]] = set()
    counted = set()
    for protocol in inodes_by_protocol.keys() & _REQUESTS.keys():
        for inode, figures in _figures(_REQUESTS[protocol], inodes_by_protocol[protocol]):
            if any(figures):
                signs.add((inode, figures))
            if protocol.startswith(b"TCP"):
                counted.add(inode)
    for pid, sockets in held.items():
        if uncounted := sockets.keys() - counted:
            signs.update(_wake_ups(pid, uncounted))
    return frozenset(signs)


def _sockets_of(pid: int) -> Iterator[tuple[int, bytes]]:
    """Yield the inode and the protocol of each socket that the process has open."""
    directory = f"{live_directory(pid)}/fd"
    with suppress(*GONE_OR_HIDDEN):
        for number in os.listdir(directory):
            path = f"{directory}/{number}"
            with suppress(OSError):  # It has been closed meanwhile.
                # Unlike ``stat``, reading the link cannot hang on a dead file system.
                if (link := os.readlink(path)).startswith("socket:["):
                    protocol = os.getxattr(path, "system.sockprotoname").rstrip(b"\0")
                    yield int(link.removeprefix("socket:[").removesuffix("]")), protocol


def _figures(request: bytes, inodes: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield each of these sockets' inodes, with its queue lengths and any byte counts.

    The figures stay undecoded, since only a change in them matters. The kernel lists all sockets of
    a protocol, and we keep nothing of the others.
    """
    is_unix = request == _UNIX_REQUEST
    # The replies are a ``struct unix_diag_msg`` or a ``struct inet_diag_msg``, and attributes.
    for reply in _replies(request):
        (inode,) = struct.unpack_from("=I", reply, 4 if is_unix else 68)
        if inode in inodes and is_unix:
            yield inode, _attribute(reply[16:], _UNIX_DIAG_RQLEN)
        elif inode in inodes:
            yield inode, reply[56:64] + _attribute(reply[72:], _INET_DIAG_INFO)[_TCP_BYTES]


def _replies(request: bytes) -> Iterator[bytes]:
    """Send a sock_diag request, and yield the kernel's reply for each socket.

    There are no replies if the kernel lacks sock_diag, or a sandbox forbids it.
    """
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with suppress(OSError):
        with closing(_socket.socket(_AF_NETLINK, _socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)) as kernel:
            kernel.setblocking(False)  # Each part is ready by the time that we ask for it.
            kernel.send(header + request)
            while part := kernel.recv(_LARGEST_REPLY):
                start = 0
                while start < len(part):
                    length, kind, *_ = _HEADER.unpack_from(part, start)
                    if kind != _SOCK_DIAG_BY_FAMILY:  # It is the end, or an error.
                        return
                    yield part[start + _HEADER.size : start + length]
                    start += _aligned(length)


def _attribute(attributes: bytes, wanted: int) -> bytes:
    """Return the value of one netlink attribute, or nothing if it is absent."""
    while attributes:
        length, kind = struct.unpack_from("=HH", attributes)
        if kind == wanted:
            return attributes[4:length]
        attributes = attributes[_aligned(length) :]
    return b""


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def _wake_ups(pid: int, inodes: set[int]) -> Iterator[tuple[int, int]]:
    """For each thread that waits for one of those sockets, how often it has gone to sleep.

    Its wait has no timeout, so if it has gone to sleep once more, then the socket has woken it.
    """
    for thread, awaited in sockets_awaited_forever(pid):
        if awaited & inodes:
            status = read(f"/proc/{pid}/task/{thread}/status") or b""
            if words := status.partition(b"\nvoluntary_ctxt_switches:")[2].split():
                yield thread, int(words[0])
