"""Linux's own lists of each thread's children, read without giving up the GIL.

These calls never block. Python's own would let go of the GIL a dozen times for each process, and
beside a busy thread it takes 5 ms to get it back each time, while a stop signal is overdue.
"""

import ctypes
import os

_libc = ctypes.PyDLL(None)
_libc.read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
_libc.read.restype = ctypes.c_ssize_t


class _Matches(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_size_t),
        ("paths", ctypes.POINTER(ctypes.c_char_p)),
        ("private", ctypes.c_void_p * 16),
    )


def children(pid: int) -> list[int]:
    matches = _Matches()
    _libc.glob(b"/proc/%d/task/*/children" % pid, 0, None, ctypes.byref(matches))
    paths = matches.paths[: matches.count]
    _libc.globfree(ctypes.byref(matches))
    return [int(word) for path in paths for word in _read(path).split()]


def _read(path: bytes) -> bytes:
    descriptor = _libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""  # The thread has just ended.
    buffer, pieces = ctypes.create_string_buffer(4096), []
    while (count := _libc.read(descriptor, buffer, len(buffer))) > 0:
        pieces.append(buffer.raw[:count])
    _libc.close(descriptor)
    return b"".join(pieces)
