"""Pipes and pseudo-terminals."""

import errno
import fcntl
import os
import signal
import termios
import tty
from collections.abc import Callable
from contextlib import suppress

from cuprum._engine.plan import PtyPlan
from cuprum._engine.system import Data, PipeUse
from cuprum._host import native
from cuprum._host.interrupts import ignoring

_USUAL_SIZE = 64 << 10
_GROWN_SIZE = 256 << 10
_STAGE_PIPE_SIZE = 1 << 20  # The most that an ordinary user may ask for.
# Linux gives a user 64 MiB of pipe buffers, and after that shrinks all their new pipes.
_MOST_GROWTH = 16 << 20
_END_OF_FILE_KEY = b"\x04"


def open_pair(call: Callable[[], tuple[int, int]], ends: list[int]) -> tuple[int, int]:
    """Both are above 2, so that a host that has closed a standard stream cannot take one for it."""
    ends += native.opened_pair(call)
    first, second = ends[-2:]
    if min(first, second) > 2:
        return first, second
    higher = open_pair(call, ends)
    for end in (first, second):
        ends.remove(end)
        native.os.close(end)
    return higher


def _duplicate(end: int, ends: list[int]) -> int:
    ends += native.opened(fcntl.fcntl, end, fcntl.F_DUPFD_CLOEXEC, 3)
    return ends[-1]


class Pipes:
    """Launches open them, and the supervisor reads, writes and closes them."""

    def __init__(self, null: int) -> None:
        self._null = null
        self._buffer = memoryview(bytearray(_GROWN_SIZE))
        self._growth: dict[tuple[int, int], int] = {}
        """The size of each pipe that we have grown, by its run and an end of it."""
        self._keyboards: dict[int, bool] = {}
        """Our write ends of pseudo-terminals, and whether each is in the middle of a line."""

    def pipe(self, use: PipeUse, ends: list[int]) -> tuple[int, int]:
        read_end, write_end = open_pair(os.pipe, ends)
        if use is PipeUse.STAGE:
            self._grow(write_end, _STAGE_PIPE_SIZE, id(ends))
        else:
            os.set_blocking(read_end if use is PipeUse.OUTPUT else write_end, False)
        return read_end, write_end

    def pty(self, plan: PtyPlan, ends: list[int]) -> tuple[int, int, int]:
        screen, theirs = open_pair(os.openpty, ends)
        if plan.raw:
            tty.setraw(theirs, termios.TCSANOW)
        modes = termios.tcgetattr(theirs)
        modes[3] = modes[3] | termios.ECHO if plan.echo else modes[3] & ~termios.ECHO
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        termios.tcsetwinsize(theirs, (plan.rows, plan.columns))
        os.set_blocking(screen, False)
        # Closing our last copy hangs up on a child that has closed its own and still runs, so
        # one stays open until the run ends.
        _duplicate(screen, ends)
        keyboard = _duplicate(screen, ends)
        self._keyboards[keyboard] = False
        return screen, keyboard, theirs

    def resize(self, end: int, rows: int, columns: int) -> None:
        termios.tcsetwinsize(end, (rows, columns))

    def read(self, end: int) -> Data | None:
        try:
            count = os.readv(end, (self._buffer,))
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # How a pseudo-terminal ends on Linux.
                raise
            return b""
        if count == _USUAL_SIZE:
            self._grow(end, _GROWN_SIZE)
        return self._buffer[:count] if count else b""

    def write(self, end: int, data: Data) -> int:
        try:
            count = _write_without_sigpipe(end, data)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno == errno.EIO:
                raise BrokenPipeError from None
            raise
        if end in self._keyboards and count:
            self._keyboards[end] = data[count - 1] not in b"\r\n"
        elif count == _USUAL_SIZE:
            self._grow(end, _GROWN_SIZE)
        return count

    def close(self, end: int, ends: list[int]) -> None:
        if end not in ends:
            return
        self._growth.pop((0, end), None)
        if (mid_line := self._keyboards.pop(end, None)) is not None:
            with suppress(OSError):  # In the middle of a line, the first key only sends the line.
                native.os.write(end, _END_OF_FILE_KEY * (2 if mid_line else 1))
        # Another thread may fork at any point here, and its child closes all that ``ends`` holds.
        # So the pipe goes first, while its number still belongs to us.
        try:
            os.dup2(self._null, end, inheritable=False)
        finally:
            ends.remove(end)
            native.os.close(end)

    def forget_growth(self, ends: list[int]) -> None:
        """A pipe between stages outlives our ends of it, so it counts until its run is over."""
        for key in [key for key in self._growth.copy() if key[0] == id(ends)]:
            del self._growth[key]

    def _grow(self, end: int, size: int, run: int = 0) -> None:
        if (run, end) in self._growth or not hasattr(fcntl, "F_SETPIPE_SZ"):
            return
        used = sum(self._growth.copy().values())
        if used >= _MOST_GROWTH // 2:
            size = _GROWN_SIZE  # So that a few long pipelines do not take it all.
        if used + size <= _MOST_GROWTH:
            self._growth[run, end] = size
            with ignoring(OSError):
                fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, size)


def _write_without_sigpipe(end: int, data: Data) -> int:
    """Command-line tools often restore SIGPIPE's default, and our write must not kill them."""
    if signal.getsignal(signal.SIGPIPE) is signal.SIG_IGN:
        return native.os.write(end, data)
    if hasattr(fcntl, "F_SETNOSIGPIPE"):  # macOS, which raises it at the whole process.
        fcntl.fcntl(end, fcntl.F_SETNOSIGPIPE, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return native.os.write(end, data)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
