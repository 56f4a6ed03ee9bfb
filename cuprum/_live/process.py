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
    """A command or pipeline that is running, from :func:`start` or :func:`detach`.

    Each async method has a blocking twin whose name ends in ``_sync``. When a read, ``send``,
    ``request`` or ``ready`` times out, it raises a :class:`CuprumError` that is also a
    ``TimeoutError``, and the run goes on. Any thread or task may use it, but a stream takes one
    read at a time.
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
        """The process id of the main pipeline's last local process."""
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
        """Every line not yet read, for ``for`` or ``async for``.

        ``keepends=True`` leaves each line its exact ending, as ``csv`` needs. ``cr=True`` also
        splits on a lone carriage return, and ``from_now=True`` skips the backlog.

        At the end, the run's error is raised. Until the reader is closed, by ``close()`` or by a
        ``with`` block, the child waits for it.
        """
        pipes = self._streams.select(stream)
        style = LineStyle(flag("cr", cr), flag("keepends", keepends))
        if flag("from_now", from_now):
            with self._streams.only_read(pipes):
                for pipe in pipes:
                    skip_lines(pipe, style)
        return Reader(self._run, self._streams, pipes, partial(take_lines, style))

    def chunks(self, stream: StreamName = "stdout", *, from_now: bool = False) -> Reader[bytes]:
        """As :meth:`lines`, but the exact bytes, as they arrive."""
        pipes = self._streams.select(stream)
        if flag("from_now", from_now):
            with self._streams.only_read(pipes):
                for pipe in pipes:
                    pipe.source.skip_to(pipe.source.buffer.end)
        return Reader(self._run, self._streams, pipes, take_chunk)

    def reader(self, stream: StreamName = "stdout") -> BinaryIO:
        """A blocking binary file of the output that has not been read. The child waits for it.

        It gives end of file only once the run has ended well. Otherwise it raises, so half the
        output is never taken for the whole; with ``check=False``, only a limit makes it raise. It
        cannot seek, and has no ``fileno()``.
        """
        return cast(BinaryIO, OutputFile(self._run, self._streams, self._streams.select(stream)))

    def writer(self) -> BinaryIO:
        """A blocking binary file for the input of a process started with ``stdin=PIPE``.

        A write waits while the child is behind, and raises the run's error if it has failed.
        Closing the file ends the input. If it is closed during an exception, or dropped unclosed,
        the run is stopped instead, and the child sees no end of input.
        """
        return cast(BinaryIO, InputFile(self._run, self._streams, self._exchange))

    async def expect(
        self, *patterns: Expected, timeout: Duration, stream: StreamName = "stdout"
    ) -> Found:
        """Wait for the earliest match in the unread text, and consume through it.

        A ``str`` is literal, and a compiled pattern is a regex, whose match may span up to 8,192
        characters. :data:`EOF` matches the end of the stream, once the run has ended well.

        What it returns has the pattern's ``index``, the ``match``, and the text
        ``before`` it. Like every read, it consumes nothing if it times out or is cancelled. If the
        stream ends first it raises the run's error, or else a :class:`CuprumError` that is also an
        ``EOFError``.
        """
        return await self._await(partial(self._reads.expect, patterns, timeout, stream))

    def expect_sync(
        self, *patterns: Expected, timeout: Duration, stream: StreamName = "stdout"
    ) -> Found:
        """:meth:`expect`, blocking."""
        return drive(self._run, self._reads.expect(patterns, timeout, stream, this_thread()))

    async def read(self, size: int, *, timeout: Duration, stream: StreamName = "stdout") -> bytes:
        """Wait for exactly ``size`` bytes, and return them.

        From then on, a child that gets far ahead waits for the next read.
        """
        return await self._await(partial(self._reads.read, size, timeout, stream))

    def read_sync(self, size: int, *, timeout: Duration, stream: StreamName = "stdout") -> bytes:
        """:meth:`read`, blocking."""
        return drive(self._run, self._reads.read(size, timeout, stream, this_thread()))

    async def read_until(
        self, separator: AnyStr, *, timeout: Duration, stream: StreamName = "stdout"
    ) -> AnyStr:
        """Read up to and including the separator: text for a ``str``, bytes for ``bytes``."""
        return await self._await(partial(self._reads.read_until, separator, timeout, stream))

    def read_until_sync(
        self, separator: AnyStr, *, timeout: Duration, stream: StreamName = "stdout"
    ) -> AnyStr:
        """:meth:`read_until`, blocking."""
        return drive(self._run, self._reads.read_until(separator, timeout, stream, this_thread()))

    def read_available(self, stream: StreamName = "stdout") -> bytes:
        """The unread bytes, up to ``max_output`` and possibly none. It never waits."""
        return self._reads.read_available(stream)

    async def send(self, data: "Piece | Buffer", *, timeout: Duration = None) -> None:
        """Write to a process started with ``stdin=PIPE``, and wait until the pipe has taken it."""
        from cuprum._run import awaiting

        # A turn of the event loop costs more than a short write does.
        if next(self._sends) % _SENDS_IN_A_ROW:
            await awaiting.checkpoint_if_cancelled()
        else:
            await awaiting.checkpoint()
        if steps := self._exchange.send(data, timeout, awaiting.identity):
            await awaiting.drive(self._run, steps)

    def send_sync(self, data: "Piece | Buffer", *, timeout: Duration = None) -> None:
        """:meth:`send`, blocking."""
        if steps := self._exchange.send(data, timeout, this_thread):
            drive(self._run, steps)

    def close_stdin(self) -> None:
        """End the input, after what has been sent."""
        self._exchange.close()

    async def request(self, line: str, *, timeout: Duration) -> str:
        """Send one line, and return the next line of stdout. The timeout covers the write too.

        After an exchange that timed out or was cancelled, every later one raises
        :class:`Desynchronized`, so that no caller gets another's reply. While another thread or
        task is reading stdout, it is refused before anything is sent.
        """
        from cuprum._run import awaiting

        await awaiting.checkpoint_if_cancelled()  # A task that was cancelled must send nothing.
        steps = self._exchange.request(line, timeout, awaiting.identity())
        return await awaiting.drive(self._run, steps)

    def request_sync(self, line: str, *, timeout: Duration) -> str:
        """:meth:`request`, blocking."""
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
        """Wait for a regex on either stream, then for a loopback port, then for a probe.

        Give at least one of them. ``line`` also matches with colour codes removed. With ``own``,
        the port counts only if a process of this run listens on it. ``probe``, which may be async,
        is called until it returns true; an ``OSError`` from it counts as false.

        It returns the match, takes no lines away from readers, and raises at once, quoting
        stderr, if the child dies.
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
        """:meth:`ready`, blocking."""
        wait = Readiness(self._run, self._streams, line, port, probe, own, timeout)
        with self._streams.waiting_for_child(this_thread(), wait.deadline is None):
            match = drive(self._run, wait.begin())
            while not wait.passes_blocking_probe():
                drive(self._run, wait.pause())
        return match

    async def settle(
        self, timeout: Duration, *, quiet: Duration = None, limit: int = 4000
    ) -> Settled:
        """Wait until the run has ended, waits for input, or has been ``quiet`` for so long.

        At ``timeout`` it says that the run is still going. It never stops the run, and never raises
        for the outcome. The answer has up to ``limit`` characters of the new output.
        """
        return await self._await(partial(self._settling.settle, timeout, quiet, limit))

    def settle_sync(
        self, timeout: Duration, *, quiet: Duration = None, limit: int = 4000
    ) -> Settled:
        """:meth:`settle`, blocking."""
        return drive(self._run, self._settling.settle(timeout, quiet, limit, this_thread()))

    def interact(self, escape: str | None = "\x1d") -> Result | None:
        """Hand a process that has a ``pty`` to the user's terminal, and block meanwhile.

        The ``escape`` key, Ctrl-] by default, takes it back, and the call returns None. If the run
        ends first, this returns or raises as :meth:`wait` does.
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
        """The result, or None while it runs. It never waits, and never raises for the outcome."""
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
        """The result, or None if the run is still going: waiting never kills.

        A run that failed or timed out raises, as :func:`run` would.
        """
        from cuprum._run import awaiting

        # There is no checkpoint first, so a task that was cancelled may still learn the result.
        return await awaiting.drive(self._run, self._wait(timeout, awaiting.identity()))

    @overload
    def wait_sync(self, timeout: None = None) -> Result: ...
    @overload
    def wait_sync(self, timeout: Duration) -> Result | None: ...
    def wait_sync(self, timeout: Duration = None) -> Result | None:
        """:meth:`wait`, blocking."""
        return drive(self._run, self._wait(timeout, this_thread()))

    async def stop(self) -> Result:
        """End the tree if it still runs, and return the result without raising for it."""
        from cuprum._run import awaiting

        return await awaiting.drive_to_the_end(self._run, self._stop())

    def stop_sync(self) -> Result:
        """:meth:`stop`, blocking."""
        return drive_to_the_end(self._run, self._stop())

    def signal(self, sig: int) -> None:
        """Send a signal to the process group of each stage that is still running."""
        self._run.tree.send_signal(signal_number("sig", sig), whole_group=True)
        # The signal waits in the inbox for the supervisor. Input that is sent next has to go
        # through the inbox too, since a direct write could reach the child before the signal does.
        self._exchange.may_write_directly = False

    def resize(self, rows: int, columns: int) -> None:
        """Change the size of its pseudo-terminal, which tells the child by SIGWINCH."""
        if self._run.plan.pty is None:
            raise ValueError("resize needs a process started with pty")
        size = Pty(rows, columns)
        self._run.output.resize_terminal(size.rows, size.columns)

    def heartbeat(self) -> None:
        """Count this moment as progress for ``idle_timeout``."""
        now, last = self._run.engine.now(), self._heartbeat_at
        # It may be called for each of a million lines, and each message wakes the supervisor.
        if self._run.state.idle is not None and (last is None or now - last >= _HEARTBEAT_GAP):
            self._heartbeat_at = now
            self._run.tree.note_heartbeat(now)

    def tree(self) -> tuple[ProcessInfo, ...]:
        """The run's live processes, each parent before its children."""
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
