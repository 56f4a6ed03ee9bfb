"""The ``System`` of Windows, put together from the modules beside this one.

Windows cannot wait for an anonymous pipe to become ready. So the supervisor tries every pipe and
checks every child at short intervals, which grow while nothing happens.
"""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Data, Query, SearchResult, System
from cuprum._host import native
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback, LockWakeup
from cuprum._system.directories import check_cwd
from cuprum._system.functions import FunctionThread
from cuprum._system.ports import is_listening
from cuprum._system.windows import pipes, programs
from cuprum._system.windows.tree import Watched, WindowsTree

_SHORTEST_GAP = 0.0002
_LONGEST_GAP = 0.015


def _not_on_windows(*arguments: Any, **named: Any) -> NoReturn:
    raise OSError("Windows has no pseudo-terminals, paths for descriptors, or change of user")


class WindowsSystem(System):
    """One supervisor's access to Windows."""

    now = staticmethod(native.time.monotonic_ns)
    locate = staticmethod(programs.locate)
    check_directory = staticmethod(check_cwd)
    is_listening = staticmethod(is_listening)
    pipe = staticmethod(pipes.pipe)
    has_reader = staticmethod(pipes.has_reader)
    new_function = FunctionThread
    # The options that need these are refused before a run begins.
    pty = answer_queries = resize = data_file = path_of = let_user_open = _not_on_windows

    def __init__(self) -> None:
        self._wakeup = LockWakeup()
        self._pipes: dict[int, Callback] = {}
        """The ends that are being watched, whether for reading or for writing."""
        self._children: Watched = {}
        self._gap = 0.0

    def close(self) -> None:
        """Do nothing, since this object has no handles of its own."""

    def wake(self) -> None:
        self._wakeup.notify()

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        seconds = None if timeout is None else timeout / 1e9
        if self._pipes or self._children:
            seconds = self._gap if seconds is None else min(seconds, self._gap)
        woken = self._wakeup.wait(seconds)
        # The gap is the pause before the next poll, in seconds. Any activity sets it back to zero.
        self._gap = 0.0 if woken else min(max(self._gap * 2, _SHORTEST_GAP), _LONGEST_GAP)
        exits = [callback for child, callback in self._children.items() if child.has_exited()]
        # Every pipe is reported as ready, since a read or a write that moves nothing costs no more
        # than asking first would.
        return [*self._pipes.values(), *exits]

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        programs.command_line(stage, program)

    def new_tree(self, plan: Plan, ends: list[int]) -> WindowsTree:
        return WindowsTree(plan, self._children)

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        return [q.tree.search(q) for q in queries if isinstance(q.tree, WindowsTree)]

    def inherited(self, stream: int) -> int | None:
        with suppress_system_errors():
            os.fstat(stream)
            return stream
        return None

    def watch(self, end: int, callback: Callback, writing: bool) -> None:
        self._pipes[end] = callback

    def unwatch(self, end: int) -> None:
        self._pipes.pop(end, None)
        self._gap = 0.0

    def read(self, end: int) -> Data | None:
        if data := pipes.read(end):
            self._gap = 0.0
        return data

    def write(self, end: int, data: Data) -> int:
        if count := pipes.write(end, data):
            self._gap = 0.0
        return count

    def close_end(self, end: int, ends: list[int]) -> None:
        if end in ends:
            ends.remove(end)
            os.close(end)
