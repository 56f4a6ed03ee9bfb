"""Reads what each thread of a Linux process tree is doing, to tell whether the tree is at a prompt.

This is read many times a second, so it follows the kernel's lists of children and never lists all
processes. ``_core/prompts.py`` judges the facts. An argument called ``thread`` is a thread's
directory in /proc, and ``stdin`` is a descriptor of ours for the run's input.
"""

import os
import stat
import struct
from collections.abc import Iterator, Sequence

from cuprum._core.prompts import Activity, Wait
from cuprum._host.signals import suppress_system_errors
from cuprum._system.processes import waits
from cuprum._system.processes.proc_files import read, read_stat


def activities(stages: Sequence[int], stdin: int) -> list[Activity]:
    """Return what the stages and their descendants are doing, each parent before its children.

    The list stops at the first process that is at work, since the tree is then not at a prompt.
    """
    found: list[Activity] = []
    queue = [(pid, 0) for pid in stages]
    for pid, parent in queue:
        # If a process changes or ends while we read it, it counts as being at work.
        activity = Activity(pid, parent, frozenset({Wait.WORK}))
        with suppress_system_errors(ValueError, IndexError, struct.error):
            threads = [f"/proc/{pid}/task/{each}" for each in os.listdir(f"/proc/{pid}/task")]
            doing = frozenset(_waits_of_all(threads, stdin))
            activity = Activity(pid, parent, doing, _is_fed(threads[0], stdin))
        found.append(activity)
        if Wait.WORK in activity.waits:
            break
        for thread in threads:
            queue += [(int(child), pid) for child in (read(f"{thread}/children") or b"").split()]
    return found


def _waits_of_all(threads: list[str], stdin: int) -> Iterator[Wait]:
    for thread in threads:
        doing = _waits_of(thread, stdin)
        yield from doing
        if Wait.WORK in doing:
            return


def _waits_of(thread: str, stdin: int) -> set[Wait]:
    """Return everything that one thread is waiting for. A ``poll`` may wait for several things."""
    call = waits.call_of(thread)
    # Most threads are running or in one of these calls, so we answer before we read another file.
    if call.kind in ("running", "futex", "child"):
        return {Wait.WORK if call.kind == "running" else Wait.OTHER}
    state = read_stat(thread)[1][:1]
    # S is an ordinary sleep. A thread that is stopped (T, t) or dead (Z) does nothing by itself.
    if state != [b"S"]:
        return {Wait.OTHER if state in ([b"T"], [b"t"], [b"Z"]) else Wait.WORK}
    if call.kind not in (*waits.ON_DESCRIPTORS, "epoll"):
        return {{"hidden": Wait.HIDDEN, "sleep": Wait.TIME}.get(call.kind or "", Wait.OTHER)}
    watched = call.descriptors()
    found = {_wait_on(thread, *each, stdin) for each in watched} or {Wait.TIME}
    if Wait.INPUT in found and call.is_brief():
        found.add(Wait.BRIEFLY)
    if Wait.INPUT in found and call.kind == "epoll" and call.timeout:
        found = found - {Wait.INPUT} | {Wait.INPUT_OR_TIMER}
    is_several = call.kind == "epoll" or len({descriptor for descriptor, _ in watched}) > 1
    return found | {Wait.EVENTS} if is_several else found


def _wait_on(thread: str, descriptor: int, is_read: bool, stdin: int) -> Wait:
    """Classify a wait for one descriptor."""
    # An event loop may still list a descriptor that has been closed.
    with suppress_system_errors():
        kind = waits.kind_of(thread, descriptor, is_read, stdin)
        if kind == "socket" and not _is_own_socket_pair(thread, descriptor):
            return Wait.SOCKET
        return Wait.INPUT if kind == "input" else Wait.OTHER
    return Wait.OTHER


def _is_own_socket_pair(thread: str, descriptor: int) -> bool:
    """True if the socket seems to be one of a pair whose other end is in the same process.

    asyncio wakes itself through such a pair, so a wait for it is no wait for the network. The two
    ends have consecutive descriptor numbers and inodes.
    """
    inode = os.stat(f"{thread}/fd/{descriptor}").st_ino
    with suppress_system_errors():
        if os.readlink(f"{thread}/fd/{descriptor + 1}") == f"socket:[{inode + 1}]":
            return os.getxattr(f"{thread}/fd/{descriptor}", "system.sockprotoname")[:4] == b"UNIX"
    return False


def _is_fed(thread: str, stdin: int) -> bool:
    """True if the process's stdin is a pipe other than the run's own input."""
    with suppress_system_errors():
        file = os.stat(f"{thread}/fd/0")
        return stat.S_ISFIFO(file.st_mode) and not os.path.samestat(file, os.fstat(stdin))
    return False
