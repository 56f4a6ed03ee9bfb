"""The handle on a live run."""

import re
import threading
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from cuprum._io.reader import Reader
from cuprum._live.exchange import Exchange
from cuprum._live.live_run import LiveRun
from cuprum._live.readiness import ready
from cuprum._live.reading import Claim, Streams, Waiter, skip_all, skip_lines
from cuprum._options.checks import count, flag, one_of, signal_number
from cuprum._options.durations import Duration, nanoseconds
from cuprum._options.options import Piece
from cuprum._results.messages import command_of
from cuprum._results.result import Result
from cuprum._run.waiting import Steps, T, drive, drive_to_the_end

StreamName: TypeAlias = Literal["stdout", "stderr", "both"]
Pattern: TypeAlias = str | re.Pattern[str] | None


class Process:
    """A command or pipeline that is running, from :func:`start` or :func:`detach`.

    Each async method has a blocking twin whose name ends in ``_sync``. When ``send``, ``request``
    or ``ready`` times out, it raises a :class:`CuprumError` that is also a ``TimeoutError``, and
    the run goes on. Any thread or task may use it.
    """

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._handle = run.handle
        self._streams = Streams(run)
        self._exchange = Exchange(run, self._streams)

    @property
    def pids(self) -> tuple[int, ...]:
        """One per stage."""
        return tuple(stage.pid for stage in self._run.shared.state.stages if stage.pid is not None)

    @property
    def pid(self) -> int:
        """That of the last stage."""
        return self.pids[-1]

    def lines(
        self, stream: StreamName = "stdout", *, cr: bool = False, from_now: bool = False
    ) -> Reader[str]:
        """Every line not yet read, without its ending, for ``for`` or ``async for``.

        ``cr=True`` also splits on a lone carriage return, and ``from_now=True`` skips the backlog.
        At the end, the run's error is raised. Until the reader is closed, by ``close()`` or by a
        ``with`` block, the child waits for it.
        """
        pipes = self._streams.select(one_of("stream", stream, ("stdout", "stderr", "both")))
        flag("cr", cr)
        for pipe in pipes if flag("from_now", from_now) else ():
            skip_lines(pipe, cr)
        return self._reader(self._streams.claim(pipes), lambda: self._streams.lines(pipes, cr))

    def chunks(self, stream: StreamName = "stdout", *, from_now: bool = False) -> Reader[bytes]:
        """As :meth:`lines`, but the exact bytes, as they arrive."""
        pipes = self._streams.select(one_of("stream", stream, ("stdout", "stderr", "both")))
        for pipe in pipes if flag("from_now", from_now) else ():
            skip_all(pipe)
        return self._reader(self._streams.claim(pipes), lambda: self._streams.chunks(pipes))

    async def send(self, data: Piece, *, timeout: Duration = None) -> None:
        """Write to a process started with ``stdin=PIPE``, and wait until the pipe has taken it."""
        await self._await(self._exchange.send(data, nanoseconds("timeout", timeout)), True)

    def send_sync(self, data: Piece, *, timeout: Duration = None) -> None:
        self._block(self._exchange.send(data, nanoseconds("timeout", timeout)))

    def close_stdin(self) -> None:
        """End the input, after what has been sent."""
        self._exchange.close()

    async def request(self, line: str, *, timeout: Duration) -> str:
        """Send one line, and return the next line of stdout. The timeout covers the write too.

        After an exchange that timed out or was cancelled, every later one raises
        :class:`Desynchronized`, so that no caller gets another's reply.
        """
        return await self._await(self._request(line, timeout), True)

    def request_sync(self, line: str, *, timeout: Duration) -> str:
        return self._block(self._request(line, timeout))

    async def ready(
        self, *, line: Pattern = None, port: int | None = None, timeout: Duration
    ) -> re.Match[str] | None:
        """Wait for a regex on either stream, for a loopback port, or for both.

        It returns the match, takes no lines away from readers, and raises at once, quoting
        stderr, if the child dies.
        """
        return await self._await(self._ready(line, port, timeout, _this_task()))

    def ready_sync(
        self, *, line: Pattern = None, port: int | None = None, timeout: Duration
    ) -> re.Match[str] | None:
        return self._block(self._ready(line, port, timeout, _this_thread()))

    async def wait(self, timeout: Duration = None) -> Result | None:
        """The result, or None if the run is still going: waiting never kills.

        A run that failed or timed out raises, as :func:`run` would.
        """
        return await self._await(self._wait(timeout, _this_task()))

    def wait_sync(self, timeout: Duration = None) -> Result | None:
        return self._block(self._wait(timeout, _this_thread()))

    async def stop(self) -> Result:
        """End the tree if it still runs, and return the result without raising for it."""
        from cuprum._run import awaiting

        return await awaiting.drive_to_the_end(self._handle, self._run.stop())

    def stop_sync(self) -> Result:
        return drive_to_the_end(self._handle, self._run.stop())

    def signal(self, sig: int) -> None:
        """Send a signal to the process group of each stage that is still running."""
        self._run.shared.signals.append((signal_number("sig", sig), True))
        self._handle.handover.notify()

    def heartbeat(self) -> None:
        """Count this moment as progress for ``idle_timeout``."""
        self._run.shared.heartbeat_at = self._run.now()

    def __repr__(self) -> str:
        phase = self._run.shared.state.phase.name.lower()
        return f"<Process {command_of(self._run.shared.plan)} {phase} pids={self.pids}>"

    def _request(self, line: str, timeout: Duration) -> Steps[str]:
        if not isinstance(line, str):
            raise TypeError(f"line must be str, not {type(line).__name__}")
        if "\n" in (line := line.removesuffix("\n")):
            raise ValueError("line holds a line break, so it would get more than one reply")
        return self._exchange.request(line, nanoseconds("timeout", timeout))

    def _ready(
        self, line: Pattern, port: int | None, timeout: Duration, waiter: Waiter
    ) -> Steps[re.Match[str] | None]:
        if line is None and port is None:
            raise TypeError("ready() needs line or port")
        if port is not None and count("port", port, 1) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}")
        pattern, length = (
            None if line is None else re.compile(line),
            nanoseconds("timeout", timeout),
        )
        steps = ready(self._run, self._streams, pattern, port, length)
        return self._streams.while_not_reading(waiter, length is None, steps)

    def _wait(self, timeout: Duration, waiter: Waiter) -> Steps[Result | None]:
        length = nanoseconds("timeout", timeout)
        return self._streams.while_not_reading(waiter, length is None, self._run.wait(length))

    def _reader(self, claim: Claim, steps: Callable[[], Steps[Iterator[T] | None]]) -> Reader[T]:
        def fetch() -> Iterator[T] | None:
            claim.reader = _this_thread()
            return None if claim.is_closed else self._block(steps())

        async def fetch_async() -> Iterator[T] | None:
            from cuprum._run import awaiting

            claim.reader = awaiting.identity()
            await awaiting.checkpoint()  # A flood must not starve the event loop.
            return None if claim.is_closed else await self._await(steps())

        reader = Reader(fetch, fetch_async, claim.close)
        try:
            claim.hold()
            self._streams.refuse_gaps(claim.pipes)
        except BaseException:
            reader.close()
            raise
        return reader

    def _block(self, steps: Steps[T]) -> T:
        return drive(self._handle, steps)

    async def _await(self, steps: Steps[T], takes_effect: bool = False) -> T:
        from cuprum._run import awaiting

        if takes_effect:  # A cancelled task must send nothing, but may learn what has happened.
            await awaiting.checkpoint_if_cancelled()
        return await awaiting.drive(self._handle, steps)


def _this_thread() -> Waiter:
    return threading.get_ident(), None


def _this_task() -> Waiter:
    from cuprum._run import awaiting

    return awaiting.identity()
