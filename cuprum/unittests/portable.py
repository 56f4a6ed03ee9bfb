"""Switches off all that macOS and the BSDs lack, so that the other paths run here too."""

import os
import select

ALWAYS = bool(os.environ.get("CUPRUM_TEST_PORTABLE"))


def switch_off(patch):
    import fcntl

    import psutil

    from cuprum._options import routing
    from cuprum._system import engines
    from cuprum._system.posix import ancestry, poller, spawn

    class WithoutEpoll:  # The event loops under test still need the real one.
        poll = select.poll

    engines.rest()
    patch.setattr(poller, "select", WithoutEpoll)
    for module, name in (
        (os, "pidfd_open"),
        (os, "waitid"),
        (fcntl, "F_SETSIG"),
        (fcntl, "F_SETPIPE_SZ"),
        (psutil.Process, "io_counters"),
    ):
        patch.delattr(module, name, raising=False)
    patch.setattr(ancestry, "HAS_CHILD_LISTS", False)
    patch.setattr(spawn, "quick_spawner", lambda: None)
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
