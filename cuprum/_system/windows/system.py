"""The Windows System. Anonymous pipes cannot be waited for, so it looks at short intervals."""

import ctypes
import msvcrt
import os
from collections.abc import Callable, Sequence
from ctypes import wintypes

from cuprum._core.prompts import InputState
from cuprum._engine.plan import Plan, PtyPlan, StagePlan
from cuprum._engine.system import Activities, Data, PipeUse, ProcessTree, Query, SearchResult
from cuprum._host import native
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback, LockWakeup
from cuprum._system.directories import check_cwd
from cuprum._system.functions import FunctionThread
from cuprum._system.ports import is_listening
from cuprum._system.windows import kernel, spawn
from cuprum._system.windows.tree import WindowsChild, WindowsTree

# Pipes that never block us, so that reading can be given up at any moment without a thread.

_SIZE = 256 << 10
_LARGEST_WRITE = _SIZE // 4  # A write that does not wait may be refused whole if it does not fit.
_NO_WAIT = 1
_OTHER_END_CLOSED = (109, 232, 233)
# FILE_PIPE_LOCAL_INFORMATION is ten numbers, of which the ninth is the state of the connection.
_LOCAL_INFORMATION, _STATE_FIELD, _CONNECTED = 24, 8, 3


def pipe(use: PipeUse, ends: list[int]) -> tuple[int, int]:
    read_end, write_end = wintypes.HANDLE(), wintypes.HANDLE()
    kernel.CreatePipe(ctypes.byref(read_end), ctypes.byref(write_end), None, _SIZE)
    if use is PipeUse.FEED:
        kernel.SetNamedPipeHandleState(
            write_end, ctypes.byref(wintypes.DWORD(_NO_WAIT)), None, None
        )
    flags = os.O_BINARY | os.O_NOINHERIT
    ends.append(msvcrt.open_osfhandle(read_end.value or 0, os.O_RDONLY | flags))
    ends.append(msvcrt.open_osfhandle(write_end.value or 0, os.O_WRONLY | flags))
    return ends[-2], ends[-1]


def available(end: int) -> int | None:
    """None at the end of the pipe."""
    count = wintypes.DWORD()
    try:
        kernel.PeekNamedPipe(msvcrt.get_osfhandle(end), None, 0, None, ctypes.byref(count), None)
    except OSError as error:
        if error.winerror not in _OTHER_END_CLOSED:
            raise
        return None
    return count.value


def read(end: int) -> bytes | None:
    count = available(end)
    if count is None:
        return b""
    return os.read(end, min(count, _SIZE)) if count else None


def write(end: int, data: Data) -> int:
    piece, count = bytes(data[:_LARGEST_WRITE]), wintypes.DWORD()
    try:
        kernel.WriteFile(msvcrt.get_osfhandle(end), piece, len(piece), ctypes.byref(count), None)
    except OSError as error:
        if error.winerror not in _OTHER_END_CLOSED:
            raise
        raise BrokenPipeError from None
    return count.value


def has_reader(end: int) -> bool:
    status, fields = (ctypes.c_size_t * 2)(), (wintypes.ULONG * 10)()
    failed = kernel.NtQueryInformationFile(
        msvcrt.get_osfhandle(end), status, fields, ctypes.sizeof(fields), _LOCAL_INFORMATION
    )
    return not failed and fields[_STATE_FIELD] == _CONNECTED


_SHORTEST_GAP = 0.0002
_LONGEST_GAP = 0.015


class WindowsSystem:
    """What one supervisor holds of Windows."""

    now = staticmethod(native.time.monotonic_ns)
    locate = staticmethod(spawn.locate)
    check_directory = staticmethod(check_cwd)
    is_listening = staticmethod(is_listening)
    pipe = staticmethod(pipe)
    has_reader = staticmethod(has_reader)
    new_function = FunctionThread

    def __init__(self) -> None:
        self._wakeup = LockWakeup()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._children: dict[WindowsChild, Callback] = {}
        self._gap = 0.0

    def close(self) -> None:
        """It holds nothing."""

    def set_temporary(self, path: str, exists: bool) -> None:
        """There is no watcher to remove it."""

    def has_temporaries(self) -> bool:
        return False

    def forget(self, ends: list[int]) -> None:
        """There is no fork."""

    def wake(self) -> None:
        self._wakeup.notify()

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        seconds = None if timeout is None else timeout / 1e9
        if self._readers or self._writers or self._children:
            seconds = self._gap if seconds is None else min(seconds, self._gap)
        woken = self._wakeup.wait(seconds)
        self._gap = 0.0 if woken else min(max(self._gap * 2, _SHORTEST_GAP), _LONGEST_GAP)
        exits = [callback for child, callback in self._children.items() if child.has_exited()]
        # A read or a write that gets nowhere costs no more than asking first would.
        return [*self._readers.values(), *self._writers.values(), *exits]

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        spawn.command_line(stage, program)

    def new_tree(self, plan: Plan, ends: list[int]) -> WindowsTree:
        return WindowsTree(plan, self._children)

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        return [q.tree.search(q) for q in queries if isinstance(q.tree, WindowsTree)]

    def inherited(self, stream: int) -> int | None:
        with suppress_system_errors():
            os.fstat(stream)
            return stream
        return None

    def pty(self, plan: PtyPlan, tree: ProcessTree, ends: list[int]) -> tuple[int, int, int]:
        raise OSError("Windows has no pseudo-terminal of this kind")

    def activities(self, tree: ProcessTree, stdin: int) -> Activities:
        return Activities()

    def input_state(self, end: int) -> InputState:
        return InputState()

    def answer_queries(self, end: int, answers: bytes) -> None:
        raise OSError("Windows has no pseudo-terminal of this kind")

    def resize(self, end: int, rows: int, columns: int) -> None:
        raise OSError("Windows has no pseudo-terminal of this kind")

    def watch(self, end: int, callback: Callback, writing: bool) -> None:
        (self._writers if writing else self._readers)[end] = callback

    def unwatch(self, end: int) -> None:
        self._readers.pop(end, None)
        self._writers.pop(end, None)
        self._gap = 0.0

    def read(self, end: int) -> Data | None:
        data = read(end)
        if data:
            self._gap = 0.0
        return data

    def write(self, end: int, data: Data) -> int:
        count = write(end, data)
        if count:
            self._gap = 0.0
        return count

    def data_file(self, data: bytes, ends: list[int]) -> int:
        raise OSError("Windows has no path for a file without a name")

    def path_of(self, end: int) -> str:
        raise OSError("Windows has no path for an anonymous pipe")

    def let_user_open(self, end: int, user: int) -> None:
        raise OSError("a child cannot be given another user on Windows")

    def write_now(
        self, end: int, ends: list[int], data: bytes, is_next: Callable[[], bool]
    ) -> bool:
        return False  # It is left to the supervisor.

    def discard_end(self, end: int, ends: list[int]) -> None:
        self.close_end(end, ends)  # Only a shell session asks, and Windows has none.

    def close_end(self, end: int, ends: list[int]) -> None:
        if end in ends:
            ends.remove(end)
            os.close(end)
