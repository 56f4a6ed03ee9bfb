"""Stands in for the dead host at its ends of the runs' pipes, until the runs have been stopped.

Every end stays open, so no stage sees the end of its input or a hang-up. What the stages print is
read and dropped, so none is blocked while it cleans up.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from cuprum._engine.loop import Loop
from cuprum._system.posix.held import receive_held_ends
from cuprum._system.posix.tree import PosixTree

_LOOK_GAP = 50_000_000


class LeftoverPipes:
    """For the watcher's one thread. It has to be made before any stage is signalled."""

    def __init__(self, loop: Loop, trees: list[PosixTree], held: int) -> None:
        self._loop = loop
        self._trees = trees
        self._inputs: dict[int, int] = {}
        """By inode, the pipes that a stage may still be reading."""
        for end in receive_held_ends(held):
            if fcntl.fcntl(end, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                self._become_a_reader(end)
            else:
                self._drain(end)
        self._look_again_soon()

    def _become_a_reader(self, end: int) -> None:
        """Our signal may end a pipe's reader at once, while its writer is still cleaning up.

        We open the pipe for reading too, so that the writer does not die of SIGPIPE.
        """
        with suppress(OSError):
            both_ways = os.open(f"/proc/self/fd/{end}", os.O_RDWR)
            self._inputs[os.fstat(end).st_ino] = both_ways
            os.close(end)

    def _drain(self, end: int) -> None:
        os.set_blocking(end, False)
        self._loop.system.watch(end, partial(self._read, end), False)

    def _read(self, end: int) -> None:
        if self._loop.system.read(end) == b"":
            self._loop.system.unwatch(end)  # Closing a pseudo-terminal would hang up on its child.

    def _look_again_soon(self) -> None:
        if self._inputs:
            self._loop.call_at(self._loop.system.now() + _LOOK_GAP, self._drain_unread_inputs)

    def _drain_unread_inputs(self) -> None:
        """Drain the pipes whose readers have gone. If we read one that a stage is still reading,
        that stage would get its input with pieces missing."""
        pids = {pid for tree in self._trees for pid in tree.known}
        pids |= {c.pid for tree in self._trees for c in tree.children if c.reaped_at is None}
        with suppress(OSError):  # A process that we cannot look at may be reading any of them.
            in_use = {inode for pid in pids for inode in _pipes_read_by(pid)}
            for inode in self._inputs.keys() - in_use:
                self._drain(self._inputs.pop(inode))
        self._look_again_soon()


def _pipes_read_by(pid: int) -> Iterator[int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{name}"
            with suppress(FileNotFoundError):
                # The link's own permissions say which way the descriptor is open.
                target, is_readable = os.readlink(link), os.lstat(link).st_mode & stat.S_IRUSR
                if is_readable and target.startswith("pipe:["):
                    yield int(target[6:-1])
