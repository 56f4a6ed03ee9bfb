"""The modes of the user's terminal, which a child that is killed cannot put back."""

import os
import termios
from contextlib import suppress

from cuprum._system.posix.descriptors import Descriptors


class SavedModes:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._terminal: int | None = None
        with suppress(OSError, termios.error):  # There may be no terminal, as in CI.
            (self._terminal,) = descriptors.own(os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK))
            self._modes = termios.tcgetattr(self._terminal)

    def restore(self) -> None:
        terminal, self._terminal = self._terminal, None
        if terminal is None:
            return
        with suppress(OSError, termios.error, AttributeError):
            # In the background the terminal is someone else's, and SIGTTOU would stop us.
            if os.tcgetpgrp(terminal) == os.getpgrp():
                termios.tcsetattr(terminal, termios.TCSANOW, self._modes)
        self._descriptors.close(terminal)
