"""Tells what a Linux process is waiting for, from the system call that it is blocked in.

/proc shows the number and the arguments of that call for each thread. We sort the calls into
*kinds*, such as "read" or "poll", and look up the descriptors among the arguments. An argument
called ``thread`` is a thread's directory in /proc.
"""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress

from cuprum._host.signals import suppress_system_errors
from cuprum._system.processes.proc_files import open_file, read, read_stat

# The numbers of the calls of each kind. They depend on the processor, and newer ones share a table.
_X86_64 = {
    "read": (0, 19, 43, 45, 47, 288),
    "write": (1, 20, 42, 44, 46),
    "poll": (7, 271),
    "select": (23, 270),
    "epoll": (232, 281, 441),
    "child": (61, 247),
    "sleep": (34, 35, 230),
    "lock": (72, 73),
    "futex": (202,),
    "signal": (130,),
}
_GENERIC = {
    "read": (63, 65, 202, 207, 212, 242),
    "write": (64, 66, 203, 206, 211),
    "poll": (73,),
    "select": (72,),
    "epoll": (22, 441),
    "child": (95, 260),
    "sleep": (101, 115),
    "lock": (25, 32),
    "futex": (98,),
    "signal": (133,),
}
_BY_MACHINE = {"x86_64": _X86_64, "aarch64": _GENERIC, "riscv64": _GENERIC}
_CALLS = {
    number: kind
    for kind, numbers in _BY_MACHINE.get(os.uname().machine, {}).items()
    for number in numbers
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
                links = [os.readlink(f"{directory}/fd/{n}") for n in _awaited_forever(directory)]
                if links and all(link.startswith("socket:[") for link in links):
                    yield int(thread), {int(link[len("socket:[") : -1]) for link in links}


def _awaited_forever(thread: str) -> list[int]:
    """Return the descriptors that a thread is blocked on, if its call has no timeout argument."""
    kind, arguments = _call_of(thread)
    if kind in ("read", "write"):
        return arguments[:1]
    if kind == "poll" and arguments[2] in _NO_TIMEOUT:
        return [descriptor for descriptor, _ in polled(thread, arguments)]
    if kind == "select" and arguments[4] in _NO_TIMEOUT:
        return [descriptor for descriptor, _ in selected(thread, arguments)]
    return []


def _call_of(thread: str) -> tuple[str | None, list[int]]:
    return parse_call(read(f"{thread}/syscall"))


def parse_call(call: bytes | None) -> tuple[str | None, list[int]]:
    """Parse a thread's ``syscall`` file into the kind of call, if we know it, and its arguments."""
    number, *words = (call or b"hidden").split()
    kind = _CALLS.get(int(number)) if number.isdigit() else None
    return kind, [int(word, 16) for word in words]


def _wait_of(thread: str, stdin: int | None) -> str | None:
    kind, arguments = _call_of(thread)
    if kind in ("read", "write"):
        return kind_of(thread, arguments[0], kind == "read", stdin)
    if kind in ("poll", "select"):
        watched = (polled if kind == "poll" else selected)(thread, arguments)
        return _only({kind_of(thread, *each, stdin) for each in watched} or {"sleep"})
    if kind == "epoll":
        return None
    if kind == "futex":
        has_timeout = arguments[3] != 0  # Then it may be just a way to sleep.
        return None if has_timeout else kind
    if kind == "signal":  # This is how a shell's ``wait`` waits.
        return "child" if read(f"{thread}/children") else None
    return kind or _BY_KERNEL_FUNCTION.get((read(f"{thread}/wchan") or b"").partition(b".")[0])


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


def polled(thread: str, arguments: list[int]) -> list[tuple[int, bool]]:
    """Return the descriptors of a blocked ``poll``, each with whether it is awaited for reading."""
    address, count = arguments[:2]
    entries = struct.iter_unpack("ihh", _memory(thread, address, 8 * _checked(count)))
    return [(each, bool(events & _POLLIN)) for each, events, _ in entries if each >= 0]


def selected(thread: str, arguments: list[int]) -> list[tuple[int, bool]]:
    """Return the same as ``polled``, for a blocked ``select``."""
    count, watched = _checked(arguments[0]), []
    for address, is_read in zip(arguments[1:4], (True, False, False), strict=True):
        bits = int.from_bytes(_memory(thread, address, (count + 7) // 8), "little")
        watched += [(each, is_read) for each in range(count) if bits >> each & 1]
    return watched


def _checked(count: int) -> int:
    if count > _MOST_DESCRIPTORS:
        raise ValueError("too many descriptors to look at")
    return count


def _memory(thread: str, address: int, size: int) -> bytes:
    """Read from the thread's memory, where ``poll`` and ``select`` have their lists."""
    if not address or not size:
        return b""
    with open_file(f"{thread}/mem") as memory:
        return os.pread(memory.fileno(), size, address)
