"""Writes a run's input to a pseudo-terminal, as if it were typed.

A terminal is not a pipe. In its usual mode, called canonical or line mode, it holds a line back
until the line ends, and silently drops what does not fit. And closing our end does not end the
input: the end-of-file key (Ctrl-D) does that, at the start of a line. In the middle of a line, the
same key only hands the program what has been held back, which lets us pass a long line in parts.
"""

import os
import sys
import termios
from collections.abc import Callable
from contextlib import suppress

from cuprum._core.prompts import InputState
from cuprum._engine.system import Data
from cuprum._host import native
from cuprum._host.files import is_readable
from cuprum._host.signals import suppress_system_errors
from cuprum._system.posix.poller import Poller

# The most that a terminal holds back, without the line's end. Linux has room for 4,096 bytes,
# though fpathconf says 255, and the BSDs for 1,024.
_LONGEST_LINE = 4095 if sys.platform == "linux" else 1000
_END_OF_FILE_KEY = b"\x04"


class Keyboard:
    """The input of one pseudo-terminal. A launch makes it, and the supervisor uses it."""

    def __init__(
        self, end: int, write: Callable[[int, Data], int], poller: Poller, raw: bool, name: str
    ) -> None:
        """``end`` is a copy of the master side, and ``name`` is the path of the child's side.

        ``end`` stays open until the run ends, and ``stop`` must be called before it is closed.
        """
        self.end = end
        self._write = write
        self._poller = poller
        self._raw = raw
        self._name = name
        self._held = 0
        """The length of the unfinished line that the terminal is holding back."""
        self._keys_to_end = 1
        """How many end-of-file keys would end the input. In the middle of a line it takes two,
        since the first only sends the line."""
        self._watched = False
        self._shows_readers = True
        # Nobody reads the terminal yet. If our test for a reader finds one even so, as it does
        # under gVisor, then that test tells us nothing on this system.
        self._shows_readers = self.state().is_being_read is False

    def type(self, data: Data) -> int:
        """Write as much of ``data`` as the terminal can take now, and return how many bytes."""
        if not data:
            return 0
        if not (line_ends := self._line_ends()):
            count, self._held = self._write(self.end, data), 0
            if count:
                self._keys_to_end = 1 if data[count - 1] in b"\r\n" else 2
            return count
        # The terminal's line is full, so we pass it on with the end-of-file key before we add more.
        if self._held >= _LONGEST_LINE and data[0] not in line_ends:
            if not self._write(self.end, line_ends[:1]):
                return 0
            self._held = 0
        piece = bytes(data[: max(_LONGEST_LINE - self._held, 1)])
        count = self._write(self.end, piece)
        last = max(piece.rfind(key, 0, count) for key in line_ends)
        self._held = self._held + count if last < 0 else count - last - 1
        self._keys_to_end = 2 if self._held else 1
        return count

    def state(self) -> InputState:
        """Tell what we can of the terminal's input. Only Linux shows whether any is unread."""
        is_line_mode = bool(self._line_ends())
        if sys.platform == "linux":
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
            with suppress_system_errors(), native.owned(native.os.open(self._name, flags)) as tty:
                # Linux delivers typed keys in the background, and a poll makes it finish that
                # first.
                has_unread = is_readable(tty.fileno())
                is_being_read = _is_being_read(tty.fileno()) if self._shows_readers else None
                return InputState(has_unread, True, is_line_mode, is_being_read)
        return InputState(False, True, is_line_mode)

    def end_input(self) -> None:
        """Type the end-of-file key. If the terminal is full, try again when it has room."""
        self.stop()
        with suppress(OSError):  # The terminal has gone, and its reader with it.
            if self._raw and not self._line_ends():
                return  # The key would be one more byte of data.
            self._keys_to_end -= self._write(self.end, _END_OF_FILE_KEY * self._keys_to_end)
            if self._keys_to_end:
                self._poller.watch(self.end, self._on_writable, True)
                self._watched = True

    def stop(self) -> None:
        """Stop waiting for room in which to type the end-of-file key."""
        if self._watched:
            self._watched = False
            self._poller.unwatch(self.end)

    def _on_writable(self) -> None:
        if self._watched:  # The run may have ended since the poll, and its descriptor with it.
            self.end_input()

    def _line_ends(self) -> bytes:
        """The keys that send a line, end-of-file first. Empty outside canonical mode."""
        try:
            input_modes, _, _, local_modes, _, _, keys = termios.tcgetattr(self.end)
        except termios.error:  # Some systems take a terminal away when its session ends.
            raise BrokenPipeError from None
        if not local_modes & termios.ICANON:
            return b""
        returns = input_modes & termios.ICRNL and not input_modes & termios.IGNCR
        return bytes(keys[termios.VEOF]) + (b"\n\r" if returns else b"\n")


def _is_being_read(terminal: int) -> bool:
    """True if some process is blocked in reading this terminal.

    Linux lets one process read a terminal at a time, so even our read of zero bytes would block.
    """
    try:
        native.os.read(terminal, 0)
    except BlockingIOError:
        return True
    return False
