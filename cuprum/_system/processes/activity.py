"""What all the threads of a Linux process tree are doing, for telling whether it is at a prompt.

This is read many times a second, so it follows the lists of children and searches for nothing.
"""

import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence

from cuprum._core.prompts import Activity, Wait
from cuprum._host.signals import suppress_system_errors
from cuprum._system.processes import waits
from cuprum._system.processes.proc_files import read, status

_WATCHED = re.compile(rb"^tfd: +(\d+) +events: +([0-9a-f]+)", re.MULTILINE)
_EPOLLIN = 1
_FOR_EVER = (2**32 - 1, 2**64 - 1)


def activities(stages: Sequence[int], stdin: int) -> list[Activity]:
    """Each parent comes before its children. It ends early, at the first that is at work."""
    found: list[Activity] = []
    queue = [(pid, 0) for pid in stages]
    for pid, parent in queue:
        # If a process changes or ends under our eyes, it is at work.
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
    call = read(f"{thread}/syscall")
    if call is not None and call.startswith(b"running"):
        return {Wait.WORK}
    kind, arguments = waits.parse_call(call)
    if kind in ("futex", "child"):  # Most threads are here, so they are spared the next read.
        return {Wait.OTHER}
    state = status(thread)[1][:1]
    if state != [b"S"]:
        return {Wait.OTHER if state in ([b"T"], [b"t"], [b"Z"]) else Wait.WORK}
    if call is None:
        return {Wait.HIDDEN}
    if kind in ("read", "write"):
        return {_wait_on(thread, arguments[0], kind == "read", stdin)}
    if kind == "sleep":
        return {Wait.TIME}
    if kind == "epoll":
        listed = _WATCHED.findall(read(f"{thread}/fdinfo/{arguments[0]}") or b"")
        watched = [(int(each), bool(int(events, 16) & _EPOLLIN)) for each, events in listed]
    elif kind in ("poll", "select"):
        watched = (waits.polled if kind == "poll" else waits.selected)(thread, arguments)
    else:
        return {Wait.OTHER}
    found = {_wait_on(thread, *each, stdin) for each in watched} or {Wait.TIME}
    if kind == "epoll" and Wait.INPUT in found and arguments[3] not in (0, *_FOR_EVER):
        found = found - {Wait.INPUT} | {Wait.INPUT_OR_TIMER}
    is_several = kind == "epoll" or len({descriptor for descriptor, _ in watched}) > 1
    return found | {Wait.EVENTS} if is_several else found


def _wait_on(thread: str, descriptor: int, is_read: bool, stdin: int) -> Wait:
    with suppress_system_errors():  # An event loop's list may have one that has been closed.
        kind = waits.kind_of(thread, descriptor, is_read, stdin)
        if kind == "socket" and not _is_own_socket_pair(thread, descriptor):
            return Wait.SOCKET
        return Wait.INPUT if kind == "input" else Wait.OTHER
    return Wait.OTHER


def _is_own_socket_pair(thread: str, descriptor: int) -> bool:
    """asyncio wakes itself through a pair, whose ends have neighbouring numbers and inodes."""
    inode = os.stat(f"{thread}/fd/{descriptor}").st_ino
    with suppress_system_errors():
        if os.readlink(f"{thread}/fd/{descriptor + 1}") == f"socket:[{inode + 1}]":
            return os.getxattr(f"{thread}/fd/{descriptor}", "system.sockprotoname")[:4] == b"UNIX"
    return False


def _is_fed(thread: str, stdin: int) -> bool:
    with suppress_system_errors():
        file = os.stat(f"{thread}/fd/0")
        return stat.S_ISFIFO(file.st_mode) and not os.path.samestat(file, os.fstat(stdin))
    return False
