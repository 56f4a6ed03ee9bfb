"""The real operating systems."""

import sys

from cuprum._engine.system import System


def host_system() -> System:
    if sys.platform == "win32":
        from cuprum._system.windows.system import WindowsSystem

        return WindowsSystem()
    else:
        from cuprum._system.posix.system import PosixSystem

        return PosixSystem()
