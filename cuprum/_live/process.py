"""The handle on a live run."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, TypeAlias, TypeVar

from cuprum._io.reader import Reader
from cuprum._io.subscription import Backlog
from cuprum._live.callbacks import Presence
from cuprum._live.exchange import Exchange
from cuprum._live.live_run import LiveRun
from cuprum._live.readiness import Readiness
from cuprum._options.durations import Duration, nanoseconds
from cuprum._options.options import Piece, one_of, signal_number
from cuprum._options.streams import count, flag
from cuprum._results.result import Result
from cuprum._run.waiting import Steps, drive, drive_async, not_if_cancelled

StreamName: TypeAlias = Literal["stdout", "stderr", "both"]
Pattern: TypeAlias = str | re.Pattern[str] | None
_T = TypeVar("_T")


class Process:
    """A command or pipeline that is running, from :func:`start` or :func:`detach`.

    Each async method has a blocking twin whose name ends in ``_sync``. When ``send``, ``request``
    or ``ready`` times out, it raises a :class:`CuprumError` that is also a ``TimeoutError``, and
    the run goes on.
    """

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._job = run.job
        self._engine = run.handle.engine
        self._exchanges = Exchange(run)
        self._presence = Presence()

    @property
    def pids(self) -> tuple[int, ...]:
        """One per stage."""
        return tuple(stage.pid for stage in self._job.state.stages if stage.pid is not None)

    @property
    def pid(self) -> int:
        """That of the last stage."""
        return self.pids[-1]

    def lines(
        self, stream: StreamName = "stdout", *, cr: bool = False, from_now: bool = False
    ) -> Reader[str]:
        """Every line not yet read, without its ending, for ``for`` or ``async for``.

        ``cr=True`` also splits on a lone carriage return, and ``from_now=True`` skips the backlog.
        At the end, the run's error is raised.
        """
        run = self._run
        backlogs = run.select(one_of("stream", stream, ("stdout", "stderr", "both")))
        flag("cr", cr)
        skip = partial(Backlog.skip_lines, cr=cr) if flag("from_now", from_now) else None
        return self._reader(backlogs, skip, lambda: run.lines(backlogs, cr))

    def chunks(self, stream: StreamName = "stdout", *, from_now: bool = False) -> Reader[bytes]:
        """As :meth:`lines`, but the exact bytes, as they arrive."""
        run = self._run
        backlogs = run.select(one_of("stream", stream, ("stdout", "stderr", "both")))
        if not flag("from_now", from_now) and any(each.holds_text() for each in backlogs):
            raise ValueError("lines() has decoded some of this stream; pass from_now=True")
        skip = Backlog.skip_all if from_now else None
        return self._reader(backlogs, skip, lambda: run.chunks(backlogs))

    async def send(self, data: Piece, *, timeout: Duration = None) -> None:
        """Write to a process started with ``stdin=PIPE``, and wait until the pipe has taken it."""
        await not_if_cancelled()
        await self._await(self._exchanges.send(data, nanoseconds("timeout", timeout)))

    def send_sync(self, data: Piece, *, timeout: Duration = None) -> None:
        self._block(self._exchanges.send(data, nanoseconds("timeout", timeout)))

    def close_stdin(self) -> None:
        """End the input, after what has been sent."""
        self._exchanges.feed("close_stdin").end()

    async def request(self, line: str, *, timeout: Duration) -> str:
        """Send one line, and return the next line of stdout. The timeout covers the write too.

        After an exchange that timed out or was cancelled, every later one raises
        :class:`Desynchronized`, so that no caller gets another's reply.
        """
        await not_if_cancelled()
        return await self._await(self._request(line, timeout))

    def request_sync(self, line: str, *, timeout: Duration) -> str:
        return self._block(self._request(line, timeout))

    async def ready(
        self, *, line: Pattern = None, port: int | None = None, timeout: Duration
    ) -> re.Match[str] | None:
        """Wait for a regex on either stream, for a loopback port, or for both.

        It returns the match, takes no lines away from readers, and raises at once, quoting
        stderr, if the child dies.
        """
        return await self._await(self._ready(line, port, timeout))

    def ready_sync(
        self, *, line: Pattern = None, port: int | None = None, timeout: Duration
    ) -> re.Match[str] | None:
        return self._block(self._ready(line, port, timeout))

    async def wait(self, timeout: Duration = None) -> Result | None:
        """The result, or None if the run is still going: waiting never kills.

        A run that failed or timed out raises, as :func:`run` would.
        """
        return await self._await(self._run.wait(nanoseconds("timeout", timeout)))

    def wait_sync(self, timeout: Duration = None) -> Result | None:
        return self._block(self._run.wait(nanoseconds("timeout", timeout)))

    async def stop(self) -> Result:
        """End the tree if it still runs, and return the result without raising for it."""
        return await self._await(self._run.stop())

    def stop_sync(self) -> Result:
        return self._block(self._run.stop())

    def signal(self, sig: int) -> None:
        """Send a signal to the process group of each stage that is still running."""
        self._run.handle.executor.send_signal(signal_number("sig", sig))

    def heartbeat(self) -> None:
        """Count this moment as progress for ``idle_timeout``."""
        self._job.active_at = self._engine.now()

    def __repr__(self) -> str:
        phase = self._job.state.phase.name.lower()
        return f"<Process {self._run.handle.narrator.command} {phase} pids={self.pids}>"

    def _request(self, line: str, timeout: Duration) -> Steps[str]:
        if not isinstance(line, str):
            raise TypeError(f"line must be str, not {type(line).__name__}")
        if "\n" in (line := line.removesuffix("\n")):
            raise ValueError("line holds a line break, so it would get more than one reply")
        return self._exchanges.request(line, nanoseconds("timeout", timeout))

    def _ready(
        self, line: Pattern, port: int | None, timeout: Duration
    ) -> Steps[re.Match[str] | None]:
        if line is None and port is None:
            raise TypeError("ready() needs line or port")
        if port is not None and count("port", port, 1) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}")
        pattern = None if line is None else re.compile(line)
        return Readiness(self._run).ready(pattern, port, nanoseconds("timeout", timeout))

    def _reader(
        self,
        backlogs: list[Backlog],
        skip: Callable[[Backlog], None] | None,
        steps: Callable[[], Steps[Iterator[_T] | None]],
    ) -> Reader[_T]:
        async def fetch_async() -> Iterator[_T] | None:
            import anyio

            await anyio.lowlevel.checkpoint()  # A flood must not starve the event loop.
            return await self._await(steps())

        reader = Reader(lambda: self._block(steps()), fetch_async)
        for backlog in backlogs:
            backlog.queue.add_reader(reader)
            if skip is not None:
                skip(backlog)
        try:
            self._run.refuse_gaps(backlogs)
        except BaseException:
            del reader  # Or the traceback would keep it, and hold the child up.
            raise
        return reader

    def _block(self, steps: Steps[_T]) -> _T:
        with self._presence:
            return drive(self._engine, self._job.listeners, steps)

    async def _await(self, steps: Steps[_T], *, shielded: bool = False) -> _T:
        with self._presence:
            return await drive_async(self._engine, self._job.listeners, steps, shielded=shielded)
