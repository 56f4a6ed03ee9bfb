"""A stage that is a Python function: a thread that reads and writes the stage's pipes itself."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from cuprum._engine.system import Exit, Function
from cuprum._host import native
from cuprum._host.files import is_readable
from cuprum._host.threads import (
    Callback,
    LockWakeup,
    do_nothing,
    has_green_threads,
    start_raw_thread,
    start_thread,
)

_BLOCK = 256 << 10
_FLUSH_GAP = 0.01
_LONGEST_POLL = 0.1
_BROKEN_PIPE, _KILLED = -13, -9


class _Stopped(BaseException):
    """Unwinds a function whose stage is over, so that it never takes that for its input's end."""


class _CountedFile(io.FileIO):
    """Counts what is written. It sits beneath the stage's buffer, so it is called once a block."""

    written = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self.written += count or 0
        return count


class FunctionThread:
    """A launch starts it, its own thread runs it, and the supervisor stops it.

    A thread cannot be killed. So a stage that is told to stop counts as ended there and then, and
    is cut off from its pipes. Its thread goes when the function next reads or yields.
    """

    pid = 0

    def __init__(self, function: Function) -> None:
        self.error: BaseException | None = None
        self._function = function
        self._files: list[native.OwnedFile] = []
        """Its input and output. They close only when the last thread drops them. If the supervisor
        closed them, the function's thread might go on to use a number that had been reused."""
        self._returncodes: list[int] = []
        """The function's thread and the supervisor race to end the stage. The first entry wins."""
        self._on_exit: Callback = do_nothing
        self._ended = LockWakeup()
        self._output: _CountedFile | None = None

    @property
    def written(self) -> int:
        return 0 if self._output is None else self._output.written

    def start(self, stdin: int | None, stdout: int | None) -> None:
        for end, mode in ((stdin, "r"), (stdout, "w")):
            descriptor = os.open(os.devnull, os.O_RDWR) if end is None else os.dup(end)
            self._files.append(native.owned(descriptor, mode))
        if has_green_threads():  # A greenlet would block the host's hub in every read.
            start_raw_thread(do_nothing, partial(copy_context().run, self._main))
        else:
            start_thread("cuprum-transform", self._main)

    # Its own thread

    def _main(self) -> None:
        files = self._files.copy()
        try:
            if files:
                self._end(self._run(files[0].fileno(), files[1].fileno()))
        except _Stopped:
            pass
        except BaseException as error:
            self.error = None if self._returncodes else error
            self._end(1)
        finally:
            files.clear()  # The error's traceback keeps this frame, and so would keep them open.

    def _run(self, stdin: int, stdout: int) -> int:
        if sys.platform != "win32" and signal.getsignal(signal.SIGPIPE) is not signal.SIG_IGN:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        self._output = _CountedFile(stdout, "w", closefd=False)
        writer = io.BufferedWriter(self._output, _BLOCK)
        start_raw_thread(do_nothing, partial(self._flush_regularly, writer))
        write, is_over = writer.write, self._returncodes
        try:
            with closing(self._function(self._chunks(stdin))) as output:
                for data in output:
                    if is_over:
                        raise _Stopped
                    try:
                        write(data)
                    except OSError as error:
                        return _code_for(error)
            try:
                writer.flush()
            except OSError as error:
                return _code_for(error)
            return 0
        finally:
            with suppress(OSError):  # What it yielded before it raised is not to be lost.
                writer.close()

    def _chunks(self, stdin: int) -> Iterator[bytes]:
        while not self._returncodes:
            # A read that was left waiting on the host's stdin would take someone else's input.
            is_ready = sys.platform == "win32" or is_readable(stdin, _LONGEST_POLL)
            if not is_ready or self._returncodes:
                continue
            data = native.os.read(stdin, _BLOCK)
            if self._returncodes:
                break
            if not data:
                return
            yield data
        raise _Stopped

    def _flush_regularly(self, writer: io.BufferedIOBase) -> None:
        """In a second thread, since the function may yield one line and then block."""
        with suppress(ValueError, OSError):  # It has been closed, or its next write will fail too.
            try:
                while not self._ended.wait(_FLUSH_GAP):
                    writer.flush()
            except BrokenPipeError:
                self._end(_BROKEN_PIPE)

    # Any thread

    def _end(self, returncode: int) -> None:
        self._returncodes.append(returncode)
        files, self._files = self._files, []
        # Putting the null device in their place closes the pipes and keeps the numbers ours. On
        # Windows that would make us wait for a read that is under way.
        if files and sys.platform != "win32":
            with suppress(OSError), native.OwnedFile(os.devnull, "r+") as null:
                for file in files:
                    os.dup2(null.fileno(), file.fileno(), inheritable=False)
        self._ended.notify()
        on_exit, self._on_exit = self._on_exit, do_nothing
        on_exit()

    def watch(self, callback: Callback) -> None:
        self._on_exit = callback
        if self._returncodes:
            self.release()

    def reap(self) -> Exit | None:
        return Exit(self._returncodes[0], False) if self._returncodes else None

    def terminate(self, signal: int, whole_group: bool) -> None:
        self._end(-(signal or 2))

    def kill(self) -> None:
        self._end(_KILLED)

    release = kill

    def send(self, signal: int, whole_group: bool) -> None:
        """Only a process can be signalled."""

    def disown(self) -> None:
        """It has no group."""


def _code_for(error: OSError) -> int:
    # Windows reports a pipe that has no reader as an invalid argument.
    if isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == 22):
        return _BROKEN_PIPE
    raise error
