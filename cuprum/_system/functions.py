"""Runs a stage that is a Python function, on a thread that reads and writes the stage's pipes.

To the executor, such a stage looks like a child process: it can be watched, stopped and reaped.
"""

import errno
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from cuprum._engine.system import Exit, Function
from cuprum._host import native
from cuprum._host.files import is_readable
from cuprum._host.gathering import Gatherer
from cuprum._host.threads import (
    Callback,
    LockWakeup,
    do_nothing,
    has_green_threads,
    start_raw_thread,
    start_thread,
)

_BLOCK = 256 << 10
_FLUSH_GAP = 0.005
_LONGEST_POLL = 0.1
_BROKEN_PIPE, _KILLED = -13, -9
"""The return codes of a process that died of SIGPIPE, and of SIGKILL."""


class _Stopped(BaseException):
    """Raised inside a function whose stage has been stopped.

    If its input simply ended instead, the function would take part of the input for the whole.
    """


class FunctionThread:
    """One function stage. A launch starts it, its own thread runs it, and the supervisor stops it.

    A thread cannot be killed. So a stage that is told to stop counts as ended at once, and is cut
    off from its pipes. Its thread exits when the function next reads or yields.

    Three threads can end the stage, and they share no lock: the function's own, the one that
    flushes its output, and the supervisor. ``_end`` explains why that is safe.
    """

    pid = 0

    def __init__(self, function: Function) -> None:
        self.error: BaseException | None = None
        self._function = function
        self._files: list[native.OwnedFile] = []
        """Our copies of the stage's input and output. Nobody calls ``close`` on them: they close
        when the last thread drops its reference. If the supervisor closed them, the function's
        thread might go on to use a descriptor number that had been reused for another file."""
        self._returncodes: list[int] = []
        """Empty while the stage runs. Each thread that ends the stage appends a code, and the first
        entry wins. An append is atomic, whereas testing and setting an attribute is not."""
        self._on_exit: Callback = do_nothing
        self._ended = LockWakeup()
        self.written = 0

    def start(self, stdin: int | None, stdout: int | None) -> None:
        """Start the function's thread, on copies of these descriptors. None is the null device."""
        for end, mode in ((stdin, "r"), (stdout, "w")):
            descriptor = os.open(os.devnull, os.O_RDWR) if end is None else os.dup(end)
            self._files.append(native.owned(descriptor, mode))
        # Under gevent or eventlet an ordinary thread is a greenlet, and each of its reads would
        # block all the other greenlets of the user's program.
        if has_green_threads():
            start_raw_thread(do_nothing, partial(copy_context().run, self._main))
        else:
            start_thread("cuprum-transform", self._main)

    # These run on the function's thread, except for ``_flush_regularly``, which has its own.

    def _main(self) -> None:
        # These references keep the descriptors open for as long as this thread may use them. If the
        # list is empty, the stage was stopped before this thread got to run.
        files = self._files.copy()
        try:
            if files:
                self._run(files[0].fileno(), files[1].fileno())
                self._end(0)
        except _Stopped:
            pass
        except BaseException as error:
            # An error after the stage has ended is not reported, since cutting the function off
            # from its pipes may be what caused it.
            self.error = None if self._returncodes else error
            self._end(1)
        finally:
            # The error's traceback keeps this frame alive, and so would keep the files open.
            files.clear()

    def _run(self, stdin: int, stdout: int) -> None:
        """Call the function, and write what it yields."""
        # If the user's program has restored SIGPIPE's default, a write to a pipe that has no reader
        # would kill it. With the signal blocked, the write raises BrokenPipeError instead.
        if sys.platform != "win32" and signal.getsignal(signal.SIGPIPE) is not signal.SIG_IGN:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        output = self._function(self._chunks(stdin))
        writer = io.BufferedWriter(io.FileIO(stdout, "w", closefd=False))
        write = partial(self._write, writer)
        try:
            start_raw_thread(do_nothing, partial(self._flush_regularly, output, write))
            while not self._returncodes and output.draw(write):
                # This comes before the check. After it, it could undo the other thread's last
                # ``interrupt``, and a function whose stage has ended would run on for a batch.
                output.is_interrupted = False
        finally:
            output.close()
            with suppress(OSError):
                writer.close()

    def _write(self, writer: io.BufferedIOBase, data: bytes) -> None:
        """Write some output. If its reader has gone, end the stage as SIGPIPE would a process."""
        try:
            self.written += writer.write(data)
            writer.flush()
        except OSError as error:
            # Windows reports a pipe that has no reader as an invalid argument.
            is_broken = sys.platform == "win32" and error.errno == errno.EINVAL
            if not (is_broken or isinstance(error, BrokenPipeError)):
                self.error = error
            self._end(_BROKEN_PIPE if self.error is None else 1)
            raise _Stopped from None

    def _chunks(self, stdin: int) -> Iterator[bytes]:
        """Yield the function's input as it arrives, and raise ``_Stopped`` if the stage is
        ended."""
        while not self._returncodes:
            # We poll first, so as not to block in ``read``. The input may be this program's own
            # stdin, and a read that outlived the stage would take input that is meant for someone
            # else.
            is_ready = sys.platform == "win32" or is_readable(stdin, _LONGEST_POLL)
            if not is_ready or self._returncodes:
                continue
            # ``_end`` may put the null device in the pipe's place just before this read, which then
            # looks like the end of the input. ``_end`` appends its code first, so the check after
            # the read tells the two apart.
            data = native.os.read(stdin, _BLOCK)
            if self._returncodes:
                break
            if not data:
                return
            yield data
        raise _Stopped

    def _flush_regularly(self, output: Gatherer, write: Callable[..., None]) -> None:
        """Pass the output on at short intervals, until the stage ends.

        This needs a second thread, since the function may yield one line and then block.
        """
        with suppress(ValueError, _Stopped):  # ValueError means that the writer has been closed.
            while not self._ended.wait(_FLUSH_GAP):
                output.interrupt(write)
        output.interrupt(len)

    # Any thread may call these.

    def _end(self, returncode: int) -> None:
        """End the stage, cut it off from its pipes, and tell the executor.

        Several threads may be in here at once, and every step is safe to repeat. The code is
        appended first, so that a thread which notices any later step finds that the stage has
        ended.
        """
        self._returncodes.append(returncode)
        files, self._files = self._files, []
        # Putting the null device in the files' place closes the pipes, while the descriptor numbers
        # stay ours for the function's thread to use. On Windows, ``dup2`` would wait for a read
        # that is under way, so there we only drop our references.
        if files and sys.platform != "win32":
            with suppress(OSError), native.OwnedFile(os.devnull, "r+") as null:
                for file in files:
                    os.dup2(null.fileno(), file.fileno(), inheritable=False)
        self._ended.notify()
        on_exit, self._on_exit = self._on_exit, do_nothing
        on_exit()

    def watch(self, callback: Callback) -> None:
        # This races with ``_end``, which appends its code and then takes the callback. We store the
        # callback and then look for a code, so at least one of us sees the other. In the opposite
        # order, an end that came in between would never be reported. ``release`` calls ``_end``
        # again, which makes the call and leaves the first code as it is.
        self._on_exit = callback
        if self._returncodes:
            self.release()

    def reap(self) -> Exit | None:
        return Exit(self._returncodes[0], False) if self._returncodes else None

    def terminate(self, signal: int, whole_group: bool) -> None:
        # A code of 0 would mean success, so signal 0 is reported as SIGINT.
        self._end(-(signal or 2))

    def kill(self) -> None:
        self._end(_KILLED)

    release = kill

    def send(self, signal: int, whole_group: bool) -> None:
        """Do nothing, since only a process can be signalled."""

    def disown(self) -> None:
        """Do nothing, since a function has no process group to leave running."""
