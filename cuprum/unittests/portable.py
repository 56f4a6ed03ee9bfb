"""Switches off all that macOS and the BSDs lack, so that the other paths run here too."""

import os

ALWAYS = bool(os.environ.get("CUPRUM_TEST_PORTABLE"))


def switch_off(patch):
    import fcntl

    import psutil

    from cuprum._host import native
    from cuprum._options import routing
    from cuprum._system import engines, processes
    from cuprum._system.processes.portable import PsutilTable

    engines.rest()
    for module, name in (
        (native.select, "epoll"),
        (os, "pidfd_open"),
        (os, "waitid"),
        (os, "memfd_create"),
        (fcntl, "F_SETSIG"),
        (fcntl, "F_SETPIPE_SZ"),
        (psutil.Process, "io_counters"),
    ):
        patch.delattr(module, name, raising=False)
    patch.setattr(processes, "host", PsutilTable())
    patch.setattr(routing, "_COUNTS_WRITES", False)

    def killpg(group, number, real=os.killpg):
        """As on macOS: EPERM for a group that holds only zombies."""
        real(group, number)
        if number == 0 and not any(_runs_in(group, pid) for pid in psutil.pids()):
            raise PermissionError

    patch.setattr(os, "killpg", killpg)


def _runs_in(group, pid):
    from cuprum.unittests.support import alive

    try:
        return os.getpgid(pid) == group and alive(pid)
    except OSError:
        return False
