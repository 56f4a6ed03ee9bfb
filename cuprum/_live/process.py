"""``Process``, the public handle on a live run.

Its methods mostly just delegate. ``Streams`` has the read positions, ``FramedReads`` the single
reads, ``Exchange`` the input, ``Readiness`` has ``ready``, and ``Settling`` has ``settle``. Those
return generators of waits. An async method awaits such a generator, and its ``_sync`` twin blocks
on the same one.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import (
    TYPE_CHECKING,
    AnyStr,
    BinaryIO,
    Literal,
    Required,
    TypeAlias,
    TypedDict,
    Unpack,
    cast,
    overload,
)

from cuprum._core import events
from cuprum._io.frames import Expected, Found
from cuprum._io.lines import LineStyle, take_lines
from cuprum._live.exchange import Exchange
from cuprum._live.failed_waits import seen_result
from cuprum._live.files import InputFile, OutputFile
from cuprum._live.framed_reads import FramedReads
from cuprum._live.reader import Reader, take_chunk
from cuprum._live.readiness import Readiness
from cuprum._live.reading import (
    Streams,
    Waiter,
    skip_lines,
    this_thread,
)
from cuprum._live.settling import Settled, Settling
from cuprum._options.checks import Duration, flag, nanoseconds, signal_number
from cuprum._options.options import Piece
from cuprum._options.values import Pty
from cuprum._results.messages import command_of
from cuprum._results.result import ProcessInfo, Result, process_infos
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, T, drive, drive_to_the_end

if TYPE_CHECKING:
    from typing_extensions import Buffer

StreamName: TypeAlias = Literal["stdout", "stderr", "both"]
Pattern: TypeAlias = str | re.Pattern[str]


class _Ready(TypedDict, total=False):
    """The arguments of ``ready`` other than ``line``, for its overloads."""

    port: int | None
    probe: Callable[[], object] | None
    own: bool
    timeout: Required[Duration]


_HEARTBEAT_GAP = 1_000_000
"""The least time between two heartbeats that we pass on to the supervisor."""
_SENDS_IN_A_ROW = 32
"""How often an async ``send`` that need not wait lets the other tasks run even so."""


class Process:
    """A command or pipeline that is running. You get one from :func:`start` or :func:`detach`.

    Each async method has a blocking form whose name ends in ``_sync``. Any thread or task may use a
    process, but each stream allows only one read at a time.

    If the ``timeout`` of a read, ``send``, ``request`` or ``ready`` passes, the method raises a
    :class:`CuprumError` that is also a ``TimeoutError``. The process keeps running.
    """

    def __init__(self, run: Run, streams: Streams, is_detached: bool) -> None:
        self._run = run
        self._is_detached = is_detached
        self._heartbeat_at: int | None = None
        self._sends = count()
        self._streams = streams
        self._exchange = Exchange(run, self._streams)
        self._reads = FramedReads(run, self._streams)
        self._settling = Settling(run, self._streams, self._exchange)

    @property
    def pids(self) -> tuple[int, ...]:
        """The process ids of the stages that are processes on this machine."""
        return tuple(stage.pid for stage in self._run.state.stages if stage.pid)

    @property
    def pid(self) -> int:
        """The process id of the command. In a pipeline, it is that of the last stage that is a
        process on this machine, leaving out any commands in :func:`as_file`."""
        state = self._run.state
        pids = [stage.pid for stage in state.stages[: state.policy.last + 1] if stage.pid]
        if not pids:
            raise ValueError("this run has no pid, since none of its stages is a local process")
        return pids[-1]

    def lines(
        self,
        stream: StreamName = "stdout",
        *,
        cr: bool = False,
        keepends: bool = False,
        from_now: bool = False,
    ) -> Reader[str]:
        """Iterate over the lines that have not been read yet, with ``for`` or ``async for``.

        ``keepends=True`` keeps the exact line endings, as the ``csv`` module needs. ``cr=True``
        also ends a line at a lone carriage return. ``from_now=True`` skips the output that has
        already arrived.

        If the run fails, the iterator raises the run's error after the last line. While the
        iterator is open, the process is made to wait if it gets too far ahead of you. So when you
        have finished with it, call its ``close()``, or use it in a ``with`` block.
        """
        pipes = self._streams.select(stream)
        style = LineStyle(flag("cr", cr), flag("keepends", keepends))
        if flag("from_now", from_now):
            with self._streams.only_read(pipes):
                for pipe in pipes:
                    skip_lines(pipe, style)
        return Reader(self._run, self._streams, pipes, partial(take_lines, style))

    def chunks(self, stream: StreamName = "stdout", *, from_now: bool = False) -> Reader[bytes]:
        """Like :meth:`lines`, but yield the exact bytes, in chunks as they arrive."""
        pipes = self._streams.select(stream)
        if flag("from_now", from_now):
            with self._streams.only_read(pipes):
                for pipe in pipes:
                    pipe.source.skip_to(pipe.source.buffer.end)
        return Reader(self._run, self._streams, pipes, take_chunk)

    def reader(self, stream: StreamName = "stdout") -> BinaryIO:
        """Return a blocking binary file from which to read the output that has not been read yet.

        The process is made to wait if it gets too far ahead of you. The file cannot seek, and has
        no ``fileno()``.

        You reach the end of the file only if the run has succeeded. Otherwise the read raises an
        error, so you cannot mistake part of the output for all of it. With ``check=False``, the
        file ends or raises just as :meth:`lines` would: a failing exit code is no error, but a
        timeout or a limit is.
        """
        return cast(BinaryIO, OutputFile(self._run, self._streams, self._streams.select(stream)))

    def writer(self) -> BinaryIO:
        """Return a blocking binary file that writes to a process started with ``stdin=PIPE``.

        A write waits if the process is too far behind, and raises the run's error if the run has
        failed. Closing the file ends the process's input. But if the file is closed during an
        exception, or dropped without being closed, cuprum stops the run instead. The process then
        never sees the end of its input, so it cannot mistake a part for the whole.
        """
        return cast(BinaryIO, InputFile(self._run, self._streams, self._exchange))

    async def expect(
        self, *patterns: Expected, timeout: Duration, stream: StreamName = "stdout"
    ) -> Found:
        """Read until one of the ``patterns`` appears in the output, and return a :class:`Found`.

        The earliest match wins, and the next read starts after it. A ``str`` is matched literally.
        A compiled pattern is matched as a regex, and its match may be up to 8,192 characters long.
        :data:`EOF` matches the end of the stream, once the run has ended without raising an error.

        Like every read, this takes nothing from the output if it times out or is cancelled. If the
        stream ends with no match, it raises the run's error. If the run has no error, it raises a
        :class:`CuprumError` that is also an ``EOFError``.
        """
        return await self._await(partial(self._reads.expect, patterns, timeout, stream))

    def expect_sync(
        self, *patterns: Expected, timeout: Duration, stream: StreamName = "stdout"
    ) -> Found:
        """The blocking form of :meth:`expect`."""
        return drive(self._run, self._reads.expect(patterns, timeout, stream, this_thread()))

    async def read(self, size: int, *, timeout: Duration, stream: StreamName = "stdout") -> bytes:
        """Wait for exactly ``size`` bytes, and return them.

        After this call, the process is made to wait for your next read if it gets too far ahead.
        """
        return await self._await(partial(self._reads.read, size, timeout, stream))

    def read_sync(self, size: int, *, timeout: Duration, stream: StreamName = "stdout") -> bytes:
        """The blocking form of :meth:`read`."""
        return drive(self._run, self._reads.read(size, timeout, stream, this_thread()))

    async def read_until(
        self, separator: AnyStr, *, timeout: Duration, stream: StreamName = "stdout"
    ) -> AnyStr:
        """Read up to and including ``separator``.

        You get text if the separator is a ``str``, and bytes if it is ``bytes``.
        """
        return await self._await(partial(self._reads.read_until, separator, timeout, stream))

    def read_until_sync(
        self, separator: AnyStr, *, timeout: Duration, stream: StreamName = "stdout"
    ) -> AnyStr:
        """The blocking form of :meth:`read_until`."""
        return drive(self._run, self._reads.read_until(separator, timeout, stream, this_thread()))

    def read_available(self, stream: StreamName = "stdout") -> bytes:
        """Return the bytes that have arrived and not been read, without waiting.

        There may be none, and there are never more than ``max_output``.
        """
        return self._reads.read_available(stream)

    async def send(self, data: "Piece | Buffer", *, timeout: Duration = None) -> None:
        """Write text or bytes to the process's input, and wait until the pipe has taken all of it.

        The process has to be started with ``stdin=PIPE`` or with ``pty``.
        """
        from cuprum._run import awaiting

        # A turn of the event loop costs more than a short write does.
        if next(self._sends) % _SENDS_IN_A_ROW:
            await awaiting.checkpoint_if_cancelled()
        else:
            await awaiting.checkpoint()
        if steps := self._exchange.send(data, timeout, awaiting.identity):
            await awaiting.drive(self._run, steps)

    def send_sync(self, data: "Piece | Buffer", *, timeout: Duration = None) -> None:
        """The blocking form of :meth:`send`."""
        if steps := self._exchange.send(data, timeout, this_thread):
            drive(self._run, steps)

    def close_stdin(self) -> None:
        """End the process's input. The process still gets everything that you have already sent."""
        self._exchange.close()

    async def request(self, line: str, *, timeout: Duration) -> str:
        """Send one line, and return the next line of stdout. The timeout covers both steps.

        If a request times out or is cancelled, its reply might be taken for that of the next one.
        So every later request raises :class:`Desynchronized`. If another thread or task is reading
        stdout, ``request`` raises an error before it sends anything.
        """
        from cuprum._run import awaiting

        await awaiting.checkpoint_if_cancelled()  # A task that was cancelled must send nothing.
        steps = self._exchange.request(line, timeout, awaiting.identity())
        return await awaiting.drive(self._run, steps)

    def request_sync(self, line: str, *, timeout: Duration) -> str:
        """The blocking form of :meth:`request`."""
        return drive(self._run, self._exchange.request(line, timeout, this_thread()))

    @overload
    async def ready(self, *, line: Pattern, **others: Unpack[_Ready]) -> re.Match[str]: ...
    @overload
    async def ready(self, *, line: None = None, **others: Unpack[_Ready]) -> None: ...
    async def ready(
        self,
        *,
        line: Pattern | None = None,
        port: int | None = None,
        probe: Callable[[], object] | None = None,
        own: bool = False,
        timeout: Duration,
    ) -> re.Match[str] | None:
        """Wait until a server is ready to be used.

        Give at least one of these conditions. If you give several, they are waited for in this
        order:

        - ``line`` is a regex that has to match a line of stdout or stderr, with or without the
          line's colour codes.
        - ``port`` has to accept connections on the loopback address. With ``own=True``, the
          listener has to be a process of this run.
        - ``probe`` is a function, which may be async. It is called until it returns true, and an
          ``OSError`` from it counts as false.

        ``ready`` returns the match for ``line``, or None if you gave no ``line``. It takes no
        output away from your reads. If the process dies first, it raises an error at once, which
        quotes stderr.
        """
        from cuprum._live.async_probe import until_ready

        wait = Readiness(self._run, self._streams, line, port, probe, own, timeout)
        return await until_ready(wait)

    @overload
    def ready_sync(self, *, line: Pattern, **others: Unpack[_Ready]) -> re.Match[str]: ...
    @overload
    def ready_sync(self, *, line: None = None, **others: Unpack[_Ready]) -> None: ...
    def ready_sync(
        self,
        *,
        line: Pattern | None = None,
        port: int | None = None,
        probe: Callable[[], object] | None = None,
        own: bool = False,
        timeout: Duration,
    ) -> re.Match[str] | None:
        """The blocking form of :meth:`ready`."""
        wait = Readiness(self._run, self._streams, line, port, probe, own, timeout)
        with self._streams.waiting_for_child(this_thread(), wait.deadline is None):
            match = drive(self._run, wait.begin())
            while not wait.passes_blocking_probe():
                drive(self._run, wait.pause())
        return match

    async def settle(
        self, timeout: Duration, *, quiet: Duration = None, limit: int = 4000
    ) -> Settled:
        """Wait until the run has ended, is waiting for input, or has gone quiet.

        It returns a :class:`Settled`, which says what happened and has up to ``limit`` characters
        of the new output. A run has gone quiet when it has neither printed anything nor done any
        work for ``quiet`` seconds. If ``timeout`` passes first, the answer says that the run is
        still going. ``settle`` never stops the run, and raises no error if the run has failed.
        """
        return await self._await(partial(self._settling.settle, timeout, quiet, limit))

    def settle_sync(
        self, timeout: Duration, *, quiet: Duration = None, limit: int = 4000
    ) -> Settled:
        """The blocking form of :meth:`settle`."""
        return drive(self._run, self._settling.settle(timeout, quiet, limit, this_thread()))

    def interact(self, escape: str | None = "\x1d") -> Result | None:
        """Connect the user's terminal to a process that has a ``pty``, so that the user can type to
        it.

        The call blocks until the user presses the ``escape`` key, which is Ctrl-] by default, and
        then returns None. If the run ends first, the call returns or raises as :meth:`wait` does.
        """
        run = self._run
        if run.plan.pty is None:
            raise ValueError("interact needs a process started with pty")
        self._exchange.require_pipe("interact")
        if escape is not None and not (isinstance(escape, str) and len(escape) == 1):
            raise ValueError(f"escape must be one character or None, not {escape!r}")
        if not run.engine.threaded:
            raise ValueError("interact needs a real terminal, so it cannot be simulated")
        if not os.isatty(0):
            raise ValueError("interact needs a terminal as this program's stdin")
        with self.chunks("both"):  # The child waits while the user's terminal is behind.
            if sys.platform != "win32":
                from cuprum._live.interaction import interact

                interact(run, partial(self.read_available, "both"), os.fsencode(escape or ""))
        return None if run.result is None else run.checked_result()

    def poll(self) -> Result | None:
        """Return the result, or None if the run is still going.

        It never waits, and raises no error if the run has failed.
        """
        run = self._run
        run.engine.catch_up()
        run.is_waited_for = True
        run.poll()
        if (result := run.result) is not None:
            run.is_error_seen = True
        return result

    @overload
    async def wait(self, timeout: None = None) -> Result: ...
    @overload
    async def wait(self, timeout: Duration) -> Result | None: ...
    async def wait(self, timeout: Duration = None) -> Result | None:
        """Wait for the run to end, and return its result.

        If the run failed or timed out, this raises the error that :func:`run` would. If the
        ``timeout`` that you give here passes first, it returns None, and the process keeps running.
        """
        from cuprum._run import awaiting

        # There is no checkpoint first, so a task that was cancelled may still learn the result.
        return await awaiting.drive(self._run, self._wait(timeout, awaiting.identity()))

    @overload
    def wait_sync(self, timeout: None = None) -> Result: ...
    @overload
    def wait_sync(self, timeout: Duration) -> Result | None: ...
    def wait_sync(self, timeout: Duration = None) -> Result | None:
        """The blocking form of :meth:`wait`."""
        return drive(self._run, self._wait(timeout, this_thread()))

    async def stop(self) -> Result:
        """Stop the process and everything that it started, and return the result.

        The run may already have ended. No error is raised if it has failed.
        """
        from cuprum._run import awaiting

        return await awaiting.drive_to_the_end(self._run, self._stop())

    def stop_sync(self) -> Result:
        """The blocking form of :meth:`stop`."""
        return drive_to_the_end(self._run, self._stop())

    def signal(self, sig: int) -> None:
        """Send a signal to the process group of each stage that is still running."""
        self._run.tree.send_signal(signal_number("sig", sig), whole_group=True)
        # The signal waits in the inbox for the supervisor. Input that is sent next has to go
        # through the inbox too, since a direct write could reach the child before the signal does.
        self._exchange.may_write_directly = False

    def resize(self, rows: int, columns: int) -> None:
        """Change the size of the process's pseudo-terminal. The process is told by SIGWINCH."""
        if self._run.plan.pty is None:
            raise ValueError("resize needs a process started with pty")
        size = Pty(rows, columns)
        self._run.output.resize_terminal(size.rows, size.columns)

    def heartbeat(self) -> None:
        """Report that the run is making progress, so that its ``idle_timeout`` starts again."""
        now, last = self._run.engine.now(), self._heartbeat_at
        # It may be called for each of a million lines, and each message wakes the supervisor.
        if self._run.state.idle is not None and (last is None or now - last >= _HEARTBEAT_GAP):
            self._heartbeat_at = now
            self._run.tree.note_heartbeat(now)

    def tree(self) -> tuple[ProcessInfo, ...]:
        """Return a :class:`ProcessInfo` for each of the run's processes that is alive now.

        Each parent comes before its children.
        """
        return process_infos(self._run.tree.snapshot(), frozenset(self._run.secrets))

    def __repr__(self) -> str:
        phase = self._run.state.phase.name.lower()
        return f"<Process {command_of(self._run.view)} {phase} pids={self.pids}>"

    def _wait(self, timeout: Duration, waiter: Waiter) -> Steps[Result | None]:
        run, length = self._run, nanoseconds("timeout", timeout)
        try:
            with self._streams.waiting_for_child(waiter, length is None):
                yield from run.until_result(run.deadline(length))
        finally:
            if self._is_detached and run.result is None and not run.state.waiter_left:
                run.stop_requests.tell(events.WaiterLeft(run.engine.now()))
        return None if run.result is None else run.checked_result()

    def _stop(self) -> Steps[Result]:
        self._run.leave()
        return (yield from seen_result(self._run))

    async def _await(self, steps_for: Callable[[Waiter], Steps[T]]) -> T:
        """Let other tasks run, and then await the steps.

        These may finish without ever waiting. A loop of such calls must not starve the event loop,
        and a task that has been cancelled must consume nothing.
        """
        from cuprum._run import awaiting

        await awaiting.checkpoint()
        return await awaiting.drive(self._run, steps_for(awaiting.identity()))
