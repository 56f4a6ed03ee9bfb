"""The modes of the user's terminal, which a child that is killed cannot put back."""

import os
import termios
from contextlib import suppress

from cuprum._host import native
from cuprum._host.system_errors import suppress_system_errors
from cuprum._system.posix.pipes import duplicate


class SavedModes:
    """A launch saves them, and the supervisor restores them."""

    def __init__(self, ends: list[int]) -> None:
        self._terminal: int | None = None
        with suppress_system_errors(termios.error):  # There may be no terminal, as in CI.
            descriptor = native.os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
            with native.OwnedFile(descriptor) as terminal:
                self._modes = termios.tcgetattr(terminal)
                self._terminal = duplicate(terminal.fileno(), ends)

    def restore(self) -> None:
        with suppress(OSError, termios.error):
            # In the background the terminal is someone else's, and SIGTTOU would stop us.
            if self._terminal is not None and os.tcgetpgrp(self._terminal) == os.getpgrp():
                termios.tcsetattr(self._terminal, termios.TCSANOW, self._modes)
