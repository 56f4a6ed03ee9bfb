"""The Windows calls that Python lacks, and helpers for the console that we may share with a child.

A call into kernel32 raises OSError if it fails, unless it is bound with ``checked=False``. The two
calls into ntdll return a status, which is 0 for success.
"""

import ctypes
import msvcrt
from contextlib import suppress
from ctypes import wintypes
from typing import Any

from cuprum._host.signals import suppress_system_errors

_HANDLE, _DWORD, _BOOL, _POINTER = wintypes.HANDLE, wintypes.DWORD, wintypes.BOOL, wintypes.LPVOID
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _raise_on_zero(result: Any, function: object, arguments: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _bind(name: str, result: Any, *arguments: Any, checked: bool = True) -> Any:
    function = getattr(_kernel32, name)
    function.restype, function.argtypes = result, arguments
    if checked:
        function.errcheck = _raise_on_zero
    return function


AssignProcessToJobObject = _bind("AssignProcessToJobObject", _BOOL, _HANDLE, _HANDLE)
CloseHandle = _bind("CloseHandle", _BOOL, _HANDLE)
CreateJobObject = _bind("CreateJobObjectW", _HANDLE, _POINTER, _POINTER)
CreatePipe = _bind("CreatePipe", _BOOL, _POINTER, _POINTER, _POINTER, _DWORD)
GenerateConsoleCtrlEvent = _bind("GenerateConsoleCtrlEvent", _BOOL, _DWORD, _DWORD, checked=False)
GetConsoleMode = _bind("GetConsoleMode", _BOOL, _HANDLE, _POINTER)
GetConsoleProcessList = _bind("GetConsoleProcessList", _DWORD, _POINTER, _DWORD, checked=False)
IsProcessInJob = _bind("IsProcessInJob", _BOOL, _HANDLE, _HANDLE, _POINTER)
OpenProcess = _bind("OpenProcess", _HANDLE, _DWORD, _BOOL, _DWORD)
PeekNamedPipe = _bind("PeekNamedPipe", _BOOL, _HANDLE, _POINTER, _DWORD, *[_POINTER] * 3)
QueryInformationJobObject = _bind(
    "QueryInformationJobObject", _BOOL, _HANDLE, ctypes.c_int, _POINTER, _DWORD, _POINTER
)
SetConsoleMode = _bind("SetConsoleMode", _BOOL, _HANDLE, _DWORD)
SetInformationJobObject = _bind(
    "SetInformationJobObject", _BOOL, _HANDLE, ctypes.c_int, _POINTER, _DWORD
)
SetNamedPipeHandleState = _bind("SetNamedPipeHandleState", _BOOL, _HANDLE, *[_POINTER] * 3)
TerminateJobObject = _bind("TerminateJobObject", _BOOL, _HANDLE, wintypes.UINT)
TerminateProcess = _bind("TerminateProcess", _BOOL, _HANDLE, wintypes.UINT)
WriteFile = _bind("WriteFile", _BOOL, _HANDLE, _POINTER, _DWORD, _POINTER, _POINTER)

# Popen closes the first thread's handle, so the process has to be resumed as a whole.
NtResumeProcess = ctypes.WinDLL("ntdll").NtResumeProcess
NtResumeProcess.argtypes = (_HANDLE,)

# No Win32 call tells whether a pipe's reader has left without writing to the pipe.
NtQueryInformationFile = ctypes.WinDLL("ntdll").NtQueryInformationFile
NtQueryInformationFile.argtypes = (_HANDLE, _POINTER, _POINTER, _DWORD, ctypes.c_int)

_BREAK = 1


def attached() -> list[int]:
    """Return the pids of the processes that share our console. It is empty if we have none."""
    capacity = GetConsoleProcessList((wintypes.DWORD * 1)(), 1) + 64
    pids = (wintypes.DWORD * capacity)()
    return list(pids[: GetConsoleProcessList(pids, capacity)])


def send_break(group: int) -> bool:
    """Send Ctrl-Break to a process group, and return whether it was delivered.

    We check that the group's leader is on our console. An event for a group that is not there may
    hit every process on the console, ourselves included.
    """
    return group in attached() and bool(GenerateConsoleCtrlEvent(_BREAK, group))


class SavedModes:
    """The console's modes. A launch saves them, and the supervisor restores them."""

    def __init__(self) -> None:
        self._modes: dict[str, int] = {}
        for name in ("CONIN$", "CONOUT$"):
            with suppress_system_errors(), open(name, "r+b", 0) as device:
                mode = wintypes.DWORD()
                GetConsoleMode(msvcrt.get_osfhandle(device.fileno()), ctypes.byref(mode))
                self._modes[name] = mode.value

    def restore(self) -> None:
        for name, mode in self._modes.items():
            with suppress(OSError), open(name, "r+b", 0) as device:
                SetConsoleMode(msvcrt.get_osfhandle(device.fileno()), mode)
