"""Wraps a Windows Job Object, which holds a stage and every process that the stage starts.

Windows kills them all when our handle closes, as it does if this program dies.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import wintypes
from typing import Any

from cuprum._core.idle import Work
from cuprum._system.windows import kernel

# From the Windows headers, line by line: a job's limit flags, the classes of information about a
# job, access rights to a process, and ERROR_MORE_DATA.
_KILL_ON_CLOSE, _BREAKAWAY_OK, _JOB_TIME = 0x2000, 0x800, 0x4
_PROCESS_LIST, _ACCOUNTING, _EXTENDED_LIMITS = 3, 8, 9
_TERMINATE, _SET_QUOTA, _QUERY, _SUSPEND_RESUME = 0x1, 0x100, 0x400, 0x800
_MORE_DATA = 234


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("scheduling", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_AND_IO_ACCOUNTING_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("counts", wintypes.DWORD * 4),
        ("io", ctypes.c_uint64 * 6),
    )


@contextmanager
def _opened(pid: int, access: int) -> Iterator[int]:
    process = kernel.OpenProcess(access, False, pid)
    try:
        yield process
    finally:
        kernel.CloseHandle(process)


class JobObject:
    """One job. A launch makes it, and then the supervisor and its searches use it.

    The supervisor is the one that closes the handle, so its own calls, such as ``end``, need no
    lock. Those that a search makes from another thread take ``_lock``.
    """

    def __init__(self, *, binding: bool = True) -> None:
        """If ``binding`` is False, the job's processes outlive our handle, and may leave the
        job."""
        self._handle: int | None = kernel.CreateJobObject(None, None)
        self._lock = threading.Lock()
        """Keeps the supervisor from closing the handle while a search's thread is using it."""
        self._may_be_limited = True
        """Cleared once a CPU limit is set or the job is disowned. Setting a limit after ``disown``
        would make the job kill its processes on closing again."""
        self._set_limits(_Limits(flags=_KILL_ON_CLOSE if binding else _BREAKAWAY_OK))

    def limit_cpu(self, length: int) -> None:
        """Have Windows end the job after ``length`` more nanoseconds of CPU time in user mode.

        That works even if our own threads are held up. Only the first call has an effect.
        """
        with self._lock:
            if self._may_be_limited:
                self._may_be_limited = False
                times = 0, length // 100 + 1
                self._set_limits(_Limits(times, _KILL_ON_CLOSE | _JOB_TIME))

    def disown(self) -> None:
        """Remove all limits, so that the job's processes run on after we close the handle."""
        with self._lock:
            self._may_be_limited = False
            self._set_limits(_Limits())

    def _set_limits(self, limits: _Limits) -> None:
        self._exchange(kernel.SetInformationJobObject, _EXTENDED_LIMITS, limits)

    def adopt(self, pid: int, *, resume: bool = True) -> None:
        """Take in a process that was started suspended, and let it run."""
        with _opened(pid, _TERMINATE | _SET_QUOTA | _SUSPEND_RESUME) as process:
            kernel.AssignProcessToJobObject(self._handle, process)
            if resume and (status := kernel.NtResumeProcess(process)):
                raise OSError(f"the process could not be resumed (status {status & 0xFFFFFFFF:#x})")

    def end(self, code: int) -> None:
        """Kill every process in the job, with this exit code."""
        if self._handle is not None:
            kernel.TerminateJobObject(self._handle, code)

    def end_member(self, pid: int, code: int) -> None:
        """Kill one process with this exit code, if it is still in the job."""
        with suppress(OSError), _opened(pid, _TERMINATE | _QUERY) as process:
            inside = wintypes.BOOL()
            if self._handle is not None:
                kernel.IsProcessInJob(process, self._handle, ctypes.byref(inside))
            if inside:  # Otherwise the pid has passed to a stranger.
                kernel.TerminateProcess(process, code)

    def pids(self) -> list[int]:
        # JOBOBJECT_BASIC_PROCESS_ID_LIST is two 32-bit counts, and then pids of a pointer's size.
        header, capacity = 8 // ctypes.sizeof(ctypes.c_size_t), 64
        while True:
            listing = (ctypes.c_size_t * (header + capacity))()
            try:
                self._query(_PROCESS_LIST, listing)
            except OSError as error:
                if error.winerror != _MORE_DATA:
                    raise
                capacity *= 8
                continue
            _, listed = (wintypes.DWORD * 2).from_buffer(listing)
            return list(listing[header : header + listed])

    def work(self) -> Work:
        """The CPU time and the bytes written of all the processes that have been in the job."""
        totals = _Accounting()
        with suppress(OSError):  # Wine keeps no such totals.
            self._query(_ACCOUNTING, totals)
        return Work(100 * (totals.times[0] + totals.times[1]), totals.io[4])

    def peak(self) -> int:
        """The most memory that its processes have had committed together, or 0 if not known."""
        limits = _Limits()
        with suppress(OSError):
            self._query(_EXTENDED_LIMITS, limits)
        return int(limits.memory[3])

    def _query(self, kind: int, answer: Any) -> None:
        with self._lock:
            self._exchange(kernel.QueryInformationJobObject, kind, answer, None)

    def _exchange(self, call: Any, kind: int, information: Any, *rest: None) -> None:
        """Set or query one kind of information, unless the job has been closed."""
        if self._handle is not None:
            call(self._handle, kind, ctypes.byref(information), ctypes.sizeof(information), *rest)

    def close(self) -> None:
        with self._lock:
            handle, self._handle = self._handle, None
        if handle is not None:
            kernel.CloseHandle(handle)
