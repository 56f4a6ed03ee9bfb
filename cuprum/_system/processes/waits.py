"""Tells what a Linux process is waiting for, from the system call that it is blocked in.

/proc shows the number and the arguments of that call for each thread. We sort the calls into
*kinds*, such as "read" or "poll", and look up the descriptors among the arguments. An argument
called ``thread`` is a thread's directory in /proc.
"""

import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cuprum._host.signals import suppress_system_errors
from cuprum._system.processes.proc_files import open_file, read, read_stat

# The numbers of the calls of each kind, on x86-64 and then on the newer processors.
_NUMBERS = {
    "read": ((0, 19, 43, 45, 47, 288), (63, 65, 202, 207, 212, 242)),
    "write": ((1, 20, 42, 44, 46), (64, 66, 203, 206, 211)),
    "splice": ((275, 276), (76, 77)),
    "poll": ((7, 271), (73,)),
    "select": ((23, 270), (72,)),
    "epoll": ((232, 281, 441), (22, 441)),
    "child": ((61, 247), (95, 260)),
    "sleep": ((34, 35, 230), (101, 115)),
    "lock": ((72, 73), (25, 32)),
    "futex": ((202,), (98,)),
    "signal": ((130,), (133,)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1, "riscv64": 1}.get(os.uname().machine)
_CALLS = {
    b"%d" % number: kind
    for kind, numbers in _NUMBERS.items()
    for number in (() if _COLUMN is None else numbers[_COLUMN])
}
"""The kind of each call on this machine, by its number. The calls of one kind have the arguments
that we read in the same positions."""

_BY_KERNEL_FUNCTION = {
    b"do_wait": "child",
    b"do_nanosleep": "sleep",
    b"hrtimer_nanosleep": "sleep",
    b"locks_lock_inode_wait": "lock",
    b"fifo_open": "pipe",
    b"wait_for_partner": "pipe",
}
"""The kind of wait, by the kernel function that a thread sleeps in (its ``wchan``). This is for
when the system call is hidden from us, or is not in the tables above."""

_MOST_THREADS = 64
_MOST_DESCRIPTORS = 1024
_POLLIN = 1
_NO_TIMEOUT = (0, 2**32 - 1, 2**64 - 1)
"""A null pointer, or the -1 of ``poll`` in a register of either width."""
_TIMEOUT_ARGUMENT = {"poll": 2, "select": 4, "epoll": 3, "futex": 3}
_EPOLL_ENTRY = re.compile(rb"^tfd: +(\d+) +events: +([0-9a-f]+)", re.MULTILINE)
"""Matches a descriptor and its events in the ``fdinfo`` file of an epoll object."""
ON_DESCRIPTORS = ("read", "write", "poll", "select")
"""The kinds of call that wait only for the descriptors that they are given, or a timeout."""


class Call(NamedTuple):
    """The system call that one thread is in."""

    thread: str
    kind: str | None
    """A key of ``_NUMBERS``, "running", "hidden" if we may not see it, or None for another call."""
    arguments: list[int]

    @property
    def timeout(self) -> int | None:
        """The call's timeout argument, which is milliseconds or an address. None if it has none."""
        index = _TIMEOUT_ARGUMENT.get(self.kind or "")
        timeout = 0 if index is None else self.arguments[index]
        return None if timeout in _NO_TIMEOUT else timeout

    def is_brief(self) -> bool:
        """True if the call has a timeout of less than a second."""
        if (timeout := self.timeout) is None or timeout < 2**31:
            return timeout is not None and timeout < 1000
        # No count of milliseconds is so large. It is the address of a time, seconds first.
        return not any(self._memory(timeout, 8))

    def descriptors(self) -> list[tuple[int, bool]]:
        """The descriptors that the call waits for, each with whether it is awaited for reading."""
        first = self.arguments[0]
        if self.kind == "epoll":
            listed = _EPOLL_ENTRY.findall(read(f"{self.thread}/fdinfo/{first}") or b"")
            return [(int(each), bool(int(events, 16) & _POLLIN)) for each, events in listed]
        if self.kind == "poll":
            array = self._memory(first, 8 * _checked(self.arguments[1]))
            entries = struct.iter_unpack("ihh", array)
            return [(each, bool(events & _POLLIN)) for each, events, _ in entries if each >= 0]
        if self.kind == "select":
            watched = []
            for address, is_read in zip(self.arguments[1:4], (True, False, False), strict=True):
                bits = int.from_bytes(self._memory(address, (_checked(first) + 7) // 8), "little")
                watched += [(each, is_read) for each in range(first) if bits >> each & 1]
            return watched
        return [(first, self.kind == "read")]

    def _memory(self, address: int, size: int) -> bytes:
        """Read from the thread's memory, where ``poll`` and ``select`` have their lists."""
        if not address or not size:
            return b""
        with open_file(f"{self.thread}/mem") as memory:
            return os.pread(memory.fileno(), size, address)


def call_of(thread: str) -> Call:
    number, *words = (read(f"{thread}/syscall") or b"hidden").split()
    kind = number.decode() if number.isalpha() else _CALLS.get(number)
    if kind == "splice":
        # ``splice`` and ``tee`` read their first descriptor and write to another, as the ``cat`` of
        # uutils does. Only the function in which the kernel sleeps tells which of those they await.
        kind = "pipe" if _kernel_function(thread) == b"pipe_wait_writable" else "read"
    return Call(thread, kind, [int(word, 16) for word in words])


def _kernel_function(thread: str) -> bytes:
    return (read(f"{thread}/wchan") or b"").partition(b".")[0]


def waiting_for(pid: int, stdin: int | None) -> str | None:
    """Return one word for what a process waits for, or None if it is running or we cannot tell."""
    with suppress_system_errors(ValueError, struct.error):
        threads = os.listdir(f"/proc/{pid}/task")
        directories = [f"/proc/{pid}/task/{thread}" for thread in threads]
        if len(threads) > _MOST_THREADS:
            return None
        if read_stat(f"/proc/{pid}")[1][:1] == [b"Z"]:
            del directories[:1]  # The first thread has exited, so the next one stands in for it.
        if directories and all(read_stat(each)[1][:1] == [b"S"] for each in directories):
            wait = _wait_of(directories[0], stdin)
            if wait != "futex":
                return wait
            # The first thread waits for another. Only if all of them do is that sure to be a lock.
            return _only({_wait_of(each, stdin) for each in directories} - {"futex"} or {"lock"})
    return None


def sockets_awaited_forever(pid: int) -> Iterator[tuple[int, set[int]]]:
    """Each thread that waits with no timeout, and for sockets alone, with their inodes."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task")[:_MOST_THREADS]:
            directory = f"/proc/{pid}/task/{thread}"
            with suppress(OSError, ValueError, struct.error):
                if (call := call_of(directory)).kind in ON_DESCRIPTORS and call.timeout is None:
                    links = [os.readlink(f"{directory}/fd/{n}") for n, _ in call.descriptors()]
                    if links and all(link.startswith("socket:[") for link in links):
                        yield int(thread), {int(link[len("socket:[") : -1]) for link in links}


def _wait_of(thread: str, stdin: int | None) -> str | None:
    call = call_of(thread)
    if call.kind in ON_DESCRIPTORS:
        return _only({kind_of(thread, *each, stdin) for each in call.descriptors()} or {"sleep"})
    if call.kind == "signal":  # This is how a shell's ``wait`` waits.
        return "child" if read(f"{thread}/children") else None
    if call.kind in (None, "hidden"):
        return _BY_KERNEL_FUNCTION.get(_kernel_function(thread))
    # An event loop waits for anything, and a futex with a timeout may be just a way to sleep.
    return None if call.kind in ("running", "epoll") or call.timeout else call.kind


def _only(waits: set[str | None]) -> str | None:
    """Return the one kind of wait in the set, or None if there are several."""
    return waits.pop() if len(waits) == 1 else None


def kind_of(thread: str, descriptor: int, is_read: bool, stdin: int | None) -> str | None:
    """Classify a thread's descriptor as "input", "pipe" or "socket", or else return None.

    "input" is a read of a terminal, or of the run's input, for which ``stdin`` is our descriptor.
    """
    path = f"{thread}/fd/{descriptor}"
    file = os.stat(path)
    if is_read and stdin is not None and os.path.samestat(file, os.fstat(stdin)):
        return "input"
    if is_read and os.readlink(path).startswith(("/dev/pts/", "/dev/tty")):
        return "input"
    return {stat.S_IFIFO: "pipe", stat.S_IFSOCK: "socket"}.get(stat.S_IFMT(file.st_mode))


def _checked(count: int) -> int:
    if count > _MOST_DESCRIPTORS:
        raise ValueError("too many descriptors to look at")
    return count
