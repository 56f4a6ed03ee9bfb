"""Reads and writes Windows pipes without ever blocking.

A blocked read could not be given up when a run is stopped, and would need a thread of its own. So
we peek before each read, and put the pipes that we write to in ``PIPE_NOWAIT`` mode.
"""

import ctypes
import msvcrt
import os
from collections.abc import Callable
from ctypes import wintypes

from cuprum._engine.system import Data, PipeUse
from cuprum._system.windows import kernel

_SIZE = 256 << 10
_LARGEST_WRITE = _SIZE // 4  # A write that does not wait may be refused whole if it does not fit.
_NO_WAIT = wintypes.DWORD(1)
_OTHER_END_CLOSED = (109, 232, 233)
"""ERROR_BROKEN_PIPE, ERROR_NO_DATA and ERROR_PIPE_NOT_CONNECTED."""
# FILE_PIPE_LOCAL_INFORMATION is ten numbers, of which the ninth is the state of the connection.
_LOCAL_INFORMATION, _STATE_FIELD, _CONNECTED = 24, 8, 3


def pipe(use: PipeUse, ends: list[int]) -> tuple[int, int]:
    read_end, write_end = wintypes.HANDLE(), wintypes.HANDLE()
    kernel.CreatePipe(ctypes.byref(read_end), ctypes.byref(write_end), None, _SIZE)
    if use is PipeUse.FEED:
        kernel.SetNamedPipeHandleState(write_end, wintypes.PDWORD(_NO_WAIT), None, None)
    flags = os.O_BINARY | os.O_NOINHERIT
    ends.append(msvcrt.open_osfhandle(read_end.value or 0, os.O_RDONLY | flags))
    ends.append(msvcrt.open_osfhandle(write_end.value or 0, os.O_WRONLY | flags))
    return ends[-2], ends[-1]


def _is_open(call: Callable[..., object], end: int, *arguments: object) -> bool:
    """Make a call on one end of a pipe. Return False if it fails since the other end is closed."""
    try:
        call(msvcrt.get_osfhandle(end), *arguments, None)
    except OSError as error:
        if error.winerror not in _OTHER_END_CLOSED:
            raise
        return False
    return True


def read(end: int) -> bytes | None:
    count = wintypes.DWORD()
    if not _is_open(kernel.PeekNamedPipe, end, None, 0, None, ctypes.byref(count)):
        return b""
    return os.read(end, min(count.value, _SIZE)) if count else None


def write(end: int, data: Data) -> int:
    piece, count = bytes(data[:_LARGEST_WRITE]), wintypes.DWORD()
    if not _is_open(kernel.WriteFile, end, piece, len(piece), ctypes.byref(count)):
        raise BrokenPipeError
    return count.value


def has_reader(end: int) -> bool:
    status, fields = (ctypes.c_size_t * 2)(), (wintypes.ULONG * 10)()
    failed = kernel.NtQueryInformationFile(
        msvcrt.get_osfhandle(end), status, fields, ctypes.sizeof(fields), _LOCAL_INFORMATION
    )
    return not failed and fields[_STATE_FIELD] == _CONNECTED
