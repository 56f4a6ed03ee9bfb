"""Writes a run's input to its first stage, without blocking."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from cuprum._core import events
from cuprum._core.prompts import InputState
from cuprum._engine.loop import Loop
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Data
from cuprum._engine.terminal import Terminal

_RETRY = 200_000


class Input:
    """The input that one run has been sent, on its way into the pipe. For the supervisor."""

    def __init__(
        self,
        loop: Loop,
        shared: SharedRun,
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
        terminal: Terminal | None,
    ) -> None:
        self._loop = loop
        self._system = loop.system
        self._terminal = terminal
        self._is_retry_set = False
        self._shared = shared
        self._emit = emit
        self._fail = fail
        self._pipe: int | None = None
        """None before the first stage has started, and again once the pipe is closed."""
        self._unwritten: deque[Data] = deque()
        self._has_ended = False
        self._is_watched = False

    def add(self, data: bytes) -> None:
        if not self._shared.is_input_closed:
            self._unwritten.append(data)

    def end(self) -> None:
        self._has_ended = True

    def start(self, pipe: int) -> None:
        self._pipe = pipe

    def stop(self) -> None:
        self._set_watched(False)
        self._pipe, self._shared.is_input_closed = None, True
        self._unwritten.clear()
        self._shared.notify()

    def write(self) -> None:
        """Write what the pipe will take now, and have the loop call again when it has room."""
        if self._pipe is None:
            return
        try:
            if self._unwritten and self._terminal and self._terminal.holds_keys(self._pipe):
                self._retry_soon()
                return
            if self._unwritten:
                self._write_some(self._pipe)
            if self._has_ended and not self._unwritten:
                self._emit(events.InputEnded(self._system.now()))
            else:
                self._set_watched(bool(self._unwritten))
        except BrokenPipeError:
            self._emit(events.InputEnded(self._system.now()))
        except Exception as error:
            self._fail(error)

    def state(self) -> InputState | None:
        """None if it is closed, or some of it has still to be written."""
        if self._pipe is not None and not self._unwritten:
            with suppress(OSError):
                return self._system.input_state(self._pipe)
        return None

    def _retry_soon(self) -> None:
        def retry() -> None:
            self._is_retry_set = False
            self.write()

        self._set_watched(False)
        if not self._is_retry_set:
            self._is_retry_set = True
            self._loop.call_at(self._system.now() + _RETRY, retry)

    def _write_some(self, pipe: int) -> None:
        unwritten = self._unwritten
        while unwritten:
            count = self._system.write(pipe, unwritten[0])
            self._shared.input_written += count
            if count < len(unwritten[0]):
                unwritten[0] = memoryview(unwritten[0])[count:]
                break
            unwritten.popleft()
        if not self._has_ended:  # Someone may be waiting for room. At the end, ``stop`` wakes them.
            self._shared.notify()

    def _set_watched(self, wanted: bool) -> None:
        if self._pipe is not None and wanted != self._is_watched:
            self._is_watched = wanted
            if wanted:
                self._system.watch(self._pipe, self.write, True)
            else:
                self._system.unwatch(self._pipe)
