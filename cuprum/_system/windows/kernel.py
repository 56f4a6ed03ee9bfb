"""The Win32 calls that we need. One that fails raises OSError, unless its result is the point."""

import ctypes
from ctypes import wintypes
from typing import Any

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
