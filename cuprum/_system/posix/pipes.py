"""Pipes and pseudo-terminals."""

import errno
import fcntl
import os
import signal
from contextlib import suppress

from cuprum._engine.system import Data, PipeUse
from cuprum._system.posix.descriptors import Descriptors
from cuprum._system.posix.growth import GROWN_SIZE, Growth

_USUAL_SIZE = 64 << 10
_OUTPUT = PipeUse.OUTPUT
_END_OF_FILE_KEY = b"\x04"


class Pipes:
    def __init__(self, descriptors: Descriptors, growth: Growth) -> None:
        self._growth = growth
        self._descriptors = descriptors
        self._buffer = memoryview(bytearray(GROWN_SIZE))
        self._grown: set[int] = set()
        self._keyboards: dict[int, bool] = {}
        """Our write ends of pseudo-terminals, and whether each is in the middle of a line."""
        self._spares: list[tuple[int, tuple[int, int]]] = []
        """Output pipes, each with the user who made it."""

    def stock_up(self) -> None:
        with suppress(OSError):
            while len(self._spares) < 2:
                self._spares.append((os.geteuid(), self._new_pipe(_OUTPUT)))

    def close_spares(self) -> None:
        while self._spares:
            for end in self._spares.pop()[1]:
                self.close(end)

    def pipe(self, use: PipeUse) -> tuple[int, int]:
        if use is not _OUTPUT:
            return self._new_pipe(use)
        try:
            maker, ends = self._spares.pop()
        except IndexError:
            return self._new_pipe(use)
        if maker == os.geteuid():
            return ends
        for end in ends:  # The child could not open it as /dev/stdout.
            self.close(end)
        return self._new_pipe(use)

    def _new_pipe(self, use: PipeUse) -> tuple[int, int]:
        read_end, write_end = self._descriptors.own(*os.pipe())
        if use is _OUTPUT:
            os.set_blocking(read_end, False)
        elif use is PipeUse.FEED:
            os.set_blocking(write_end, False)
        return read_end, write_end

    def pty(self) -> tuple[int, int, int]:
        import termios

        screen, theirs = self._descriptors.own(*os.openpty())
        try:
            modes = termios.tcgetattr(theirs)
            modes[3] &= ~termios.ECHO  # Or what we send would come back as the child's output.
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            termios.tcsetwinsize(theirs, (24, 80))
            os.set_blocking(screen, False)
            (keyboard,) = self._descriptors.own(os.dup(screen))
        except BaseException:
            self._descriptors.close(screen)
            self._descriptors.close(theirs)
            raise
        self._keyboards[keyboard] = False
        return screen, keyboard, theirs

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
            self._grow(end)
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
            self._grow(end)
        return count

    def close(self, end: int) -> None:
        if end in self._grown:
            self._grown.remove(end)
            self._growth.refund(end)
        if (mid_line := self._keyboards.pop(end, None)) is not None:
            with suppress(OSError):  # In the middle of a line, the first key only sends the line.
                os.write(end, _END_OF_FILE_KEY * (2 if mid_line else 1))
        self._descriptors.close(end)

    def _grow(self, end: int) -> None:
        if end not in self._grown:
            self._grown.add(end)
            self._growth.grow(end, GROWN_SIZE, end)


def _write_without_sigpipe(end: int, data: Data) -> int:
    """Command-line tools often restore SIGPIPE's default, and our write must not kill them."""
    if signal.getsignal(signal.SIGPIPE) is signal.SIG_IGN:
        return os.write(end, data)
    if hasattr(fcntl, "F_SETNOSIGPIPE"):  # macOS, which raises it at the whole process.
        fcntl.fcntl(end, fcntl.F_SETNOSIGPIPE, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return os.write(end, data)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
