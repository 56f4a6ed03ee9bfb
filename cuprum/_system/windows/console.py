"""The console that we may share with a child."""

import ctypes
import msvcrt
from contextlib import suppress
from ctypes import wintypes

from cuprum._host.system_errors import suppress_system_errors
from cuprum._system.windows import kernel

_BREAK = 1


def attached() -> list[int]:
    """The pids on our console: none, if we have none."""
    capacity = kernel.GetConsoleProcessList((wintypes.DWORD * 1)(), 1) + 64
    pids = (wintypes.DWORD * capacity)()
    return list(pids[: kernel.GetConsoleProcessList(pids, capacity)])


def send_break(group: int) -> bool:
    """Whether it could be delivered. Aimed at a group that is not there, it may hit everyone."""
    return group in attached() and bool(kernel.GenerateConsoleCtrlEvent(_BREAK, group))


class SavedModes:
    """The console's modes. A launch saves them, and the supervisor restores them."""

    def __init__(self) -> None:
        self._modes: dict[str, int] = {}
        for name in ("CONIN$", "CONOUT$"):
            with suppress_system_errors(), open(name, "r+b", 0) as device:
                mode = wintypes.DWORD()
                kernel.GetConsoleMode(msvcrt.get_osfhandle(device.fileno()), ctypes.byref(mode))
                self._modes[name] = mode.value

    def restore(self) -> None:
        for name, mode in self._modes.items():
            with suppress(OSError), open(name, "r+b", 0) as device:
                kernel.SetConsoleMode(msvcrt.get_osfhandle(device.fileno()), mode)
