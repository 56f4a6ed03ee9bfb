"""Writing to a live process, and pairing requests with replies."""

import threading

from cuprum._core.state import RunPhase
from cuprum._engine.buffer import Feed
from cuprum._engine.system import Callback
from cuprum._io.subscription import Backlog, next_lines
from cuprum._live.live_run import LiveRun
from cuprum._results import errors
from cuprum._run.waiting import Steps

_DYING_TIME = 100_000_000


class _Claim:
    """Stands for a reader, for as long as one request lasts."""


class Exchange:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._handle = run.handle
        self._job = run.job
        self._now = run.handle.engine.now
        self._encode = run.handle.settings.encoder()
        self._exchange = threading.Lock()
        self._desynchronized = False

    def feed(self, operation: str) -> Feed:
        settings = self._handle.settings
        if self._job.feed is None or settings.stdin is None or settings.input is not None:
            raise ValueError(f"{operation} needs a process started with stdin=PIPE, and no input")
        return self._job.feed

    def send(self, data: object, timeout: int | None) -> Steps[None]:
        feed, deadline = self.feed("send"), self._run.deadline(timeout)
        if not (yield from self._write(feed, data, deadline)):
            raise self._run.timed_out("did not take its input", timeout)

    def _write(
        self, feed: Feed, data: object, deadline: int | None, meanwhile: Callback = bool
    ) -> Steps[bool]:
        until = self._handle.until
        if feed.ended:
            raise errors.InputClosed(f"{self._handle.narrator.command} has had its stdin closed")
        # What an earlier send left goes first, so that the queue cannot grow without bound.
        if (
            yield from until(lambda: feed.closed or not feed.waiting, deadline)
        ) and not feed.closed:
            feed.put(self._encode(data))
            goal = feed.queued

            def written() -> bool:
                meanwhile()
                return feed.closed or feed.written >= goal

            yield from until(written, deadline)
            if feed.written >= goal:
                return True
        if not feed.closed and not self._job.done:
            return False
        # A child that closes its input is usually dying, and that is the better thing to report.
        yield from until(lambda: False, self._run.deadline(_DYING_TIME))
        if self._job.state.phase is not RunPhase.RUNNING:
            yield from until(lambda: False, deadline)
        if self._handle.result is not None:
            self._run.checked_result()
        message = self._handle.narrator.tell("no longer reads its input")
        raise errors.InputClosed(message, result=self._handle.result)

    def request(self, line: str, timeout: int | None) -> Steps[str]:
        feed, deadline = self.feed("request"), self._run.deadline(timeout)
        (stdout,) = self._run.select("stdout")
        while not self._exchange.acquire(blocking=False):
            if deadline is not None and self._now() >= deadline:
                raise self._run.timed_out(
                    "was busy with another request, and did not reply", timeout
                )
            yield deadline
        try:
            if self._desynchronized:
                raise errors.Desynchronized(
                    f"{self._handle.narrator.command} still owes the reply to an earlier "
                    "request, which timed out or was cancelled; start a new process"
                )
            self._desynchronized = True
            reply = yield from self._exchange_lines(feed, stdout, line, deadline)
            if reply is None:
                raise self._run.timed_out("did not reply", timeout)
            self._desynchronized = False
            return reply
        finally:
            self._exchange.release()
            self._job.notify()

    def _exchange_lines(
        self, feed: Feed, stdout: Backlog, line: str, deadline: int | None
    ) -> Steps[str | None]:
        stdout.skip_lines(False)  # What came before the question is not its answer.
        claim = _Claim()
        stdout.queue.add_reader(claim)

        def replied() -> object:
            return next_lines([stdout], False) or stdout.overflowed

        try:
            # Read while writing: a child that echoes a long line would block otherwise.
            if not (yield from self._write(feed, line + "\n", deadline, replied)):
                return None
            yield from self._handle.until(replied, deadline)
        finally:
            del claim  # Or a traceback would keep it, and hold the child up.
        lines = next_lines([stdout], False)
        if lines and not stdout.at_end:
            return next(lines)
        if stdout.overflowed:
            yield from self._run.line_too_long()
        yield from self._handle.until(lambda: False, deadline)
        if self._handle.result is None:
            return None
        if lines and self._handle.result.ok:
            return next(lines)
        self._run.ended("replied")
