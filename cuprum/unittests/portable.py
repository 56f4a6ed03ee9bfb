"""Switches off all that macOS and the BSDs lack, so that the other paths run here too."""

import os
from functools import wraps
from pathlib import Path

ALWAYS = bool(os.environ.get("CUPRUM_TEST_PORTABLE"))
# The watcher is a new interpreter. It compares start times with those that its host has recorded,
# and each table counts them from a moment of its own, so both need the same table.
_USE_PSUTIL_TABLE = """import sys
sys.path += sys.argv[3:]
from cuprum._system import processes
from cuprum._system.processes.portable import PsutilTable
processes.machine = PsutilTable()
"""


def switch_off(patch):
    import fcntl

    import psutil

    from cuprum._host import native
    from cuprum._options import routing
    from cuprum._system import engines, processes
    from cuprum._system.posix.watcher import process as watcher
    from cuprum._system.processes.portable import PsutilTable

    engines.retire_idle_supervisors()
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
    patch.setattr(processes, "machine", PsutilTable())
    patch.setattr(watcher, "_CLEAN_UP_IN_PYTHON", _USE_PSUTIL_TABLE + watcher._CLEAN_UP_IN_PYTHON)
    patch.setattr(PsutilTable, "counts_reaped", False)
    patch.setattr(routing, "_CAN_COUNT_WRITES", False)

    def killpg(group, number, real=os.killpg):
        """As on macOS: EPERM for a group that holds only zombies."""
        real(group, number)
        if number == 0 and not any(_runs_in(group, pid) for pid in psutil.pids()):
            raise PermissionError

    @wraps(psutil.Process.cpu_times)  # ``oneshot`` needs its attributes.
    def cpu_times(process, real=psutil.Process.cpu_times):
        """As on macOS: nothing for the children that it has waited for."""
        return real(process)._replace(children_user=0.0, children_system=0.0)

    def control(descriptor, command, *arguments, real=fcntl.fcntl):
        """As on macOS: a reaped process cannot own a file, even while its session lives."""
        if command == fcntl.F_SETOWN and arguments[0] > 0:
            os.kill(arguments[0], 0)
        return real(descriptor, command, *arguments)

    patch.setattr(fcntl, "fcntl", control)
    # Reading a hundred of Linux's kernel threads through psutil would be most of every search.
    kernel = set(map(int, _read_if_there("/proc/2/task/2/children").split()))
    kernel = kernel if _read_if_there("/proc/2/comm") == "kthreadd\n" else set()
    patch.setattr(psutil, "pids", lambda real=psutil.pids: [p for p in real() if p not in kernel])
    patch.setattr(os, "killpg", killpg)
    patch.setattr(psutil.Process, "cpu_times", cpu_times)


def _read_if_there(path):
    return Path(path).read_text() if os.path.exists(path) else ""


def _runs_in(group, pid):
    from cuprum.unittests.support import alive

    try:
        return os.getpgid(pid) == group and alive(pid)
    except OSError:
        return False
