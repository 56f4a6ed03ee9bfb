"""What can be done with a live run, each operation as steps that block or await alike."""

import re
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from cuprum._api import errors
from cuprum._api.attendant import Attendant
from cuprum._api.backlogs import Backlog, next_chunk, next_lines
from cuprum._api.driving import Steps, guarded
from cuprum._api.durations import spell
from cuprum._api.messages import ending
from cuprum._api.results import Result
from cuprum._core import events
from cuprum._core.state import Outcome, RunPhase
from cuprum._engine.queues import Feed
from cuprum._engine.system import Callback

_PROMPT_PAUSE = 100_000_000
_SHORTEST_PROBE_GAP = 2_000_000
_LONGEST_PROBE_GAP = 100_000_000


class _Claim:
    """Stands for a reader, for as long as one request lasts."""


class Session:
    def __init__(self, attendant: Attendant, detached: bool) -> None:
        self.attendant = attendant
        self.job = job = attendant.job
        self.error_seen = False
        self.backlogs = [
            Backlog(name, queue, attendant.settings)
            for name, queue in zip(("stdout", "stderr"), job.backlogs, strict=True)
            if queue is not None
        ]
        self._detached = detached
        self._now = attendant.engine.now
        self._encode = attendant.settings.encoder()
        self._exchange = threading.Lock()
        self._desynchronized = False

    # Beginning and ending

    def begin(self) -> Steps[None]:
        attendant, job = self.attendant, self.job

        def work() -> "Steps[None]":
            attendant.submit()
            # No pumping yet: a callback may want the Process, which its caller has not yet got.
            while job.state.stages[-1].pid is None and not job.done:
                yield None
            if job.state.stages[-1].pid is None:
                yield from attendant.conclusion()

        yield from guarded(work(), attendant.interrupt, attendant.conclusion)
        if job.state.stages[0].pid is None or job.state.cause is Outcome.SPAWN_FAILED:
            self._checked_result()

    def wait(self, timeout: int | None) -> Steps[Result | None]:
        attendant = self.attendant
        try:
            yield from attendant.until(lambda: False, self._deadline(timeout))
        finally:
            if self._detached and attendant.result is None:
                attendant.executor.request(events.WaiterLeft)
        return None if attendant.result is None else self._checked_result()

    def stop(self) -> Steps[Result]:
        yield from self.end(None)
        self.error_seen = True
        assert self.attendant.result is not None
        return self.attendant.result

    def end(self, interruption: BaseException | None) -> Steps[None]:
        attendant = self.attendant

        def work() -> "Steps[None]":
            if interruption is None:
                attendant.executor.request(events.Stopped)
            else:
                attendant.interrupt(interruption)
            yield from attendant.conclusion()

        return guarded(work(), attendant.interrupt, attendant.conclusion)

    def _checked_result(self) -> Result:
        self.error_seen = True
        return self.attendant.checked_result()

    # Reading

    def select(self, stream: str) -> list[Backlog]:
        chosen = [backlog for backlog in self.backlogs if stream in (backlog.name, "both")]
        if not chosen:
            raise ValueError(f"stream={stream!r} cannot be read, since it is not captured")
        return chosen

    def refuse_gaps(self, backlogs: Sequence[Backlog]) -> None:
        for backlog in backlogs:
            if backlog.missed:
                raise errors.OutputLimitExceeded(
                    f"{self.attendant.narrator.command} wrote {backlog.missed} bytes to "
                    f"{backlog.name} that were dropped because nobody was reading; "
                    "begin sooner, or pass from_now=True",
                    result=self.attendant.result,
                )

    def lines(self, backlogs: Sequence[Backlog], cr: bool) -> Steps[Iterator[str] | None]:
        yield from self.attendant.until(lambda: next_lines(backlogs, cr) or _overflowed(backlogs))
        if lines := next_lines(backlogs, cr):
            return lines
        if _overflowed(backlogs):
            yield from self._line_too_long()
        self._checked_result()
        return None

    def chunks(self, backlogs: Sequence[Backlog]) -> Steps[Iterator[bytes] | None]:
        while (yield from self.attendant.until(lambda: any(each.queue for each in backlogs))):
            if (found := next_chunk(backlogs)) and found[1].data:
                return iter([found[1].data])
        self._checked_result()
        return None

    def _line_too_long(self) -> Steps[NoReturn]:
        self.attendant.spoil(Outcome.OUTPUT_LIMIT)
        yield from self.attendant.conclusion()
        assert self.attendant.result is not None
        self.error_seen = True
        raise self.attendant.narrator.too_much_output(self.attendant.result)

    # Writing

    def feed(self, operation: str) -> Feed:
        settings = self.attendant.settings
        if self.job.feed is None or settings.stdin is None or settings.input is not None:
            raise ValueError(f"{operation} needs a process started with stdin=PIPE, and no input")
        return self.job.feed

    def send(self, data: object, timeout: int | None) -> Steps[None]:
        feed, deadline = self.feed("send"), self._deadline(timeout)
        if not (yield from self._write(feed, data, deadline)):
            raise self._timed_out("did not take its input", timeout)

    def _write(
        self, feed: Feed, data: object, deadline: int | None, meanwhile: Callback = bool
    ) -> Steps[bool]:
        until = self.attendant.until
        if feed.ended:
            raise errors.InputClosed(f"{self.attendant.narrator.command} has had its stdin closed")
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
        if not feed.closed and not self.job.done:
            return False
        # A child that closes its input is usually dying, and that is the better thing to report.
        yield from until(lambda: False, self._deadline(_PROMPT_PAUSE))
        if self.job.state.phase is not RunPhase.RUNNING:
            yield from until(lambda: False, deadline)
        if self.attendant.result is not None:
            self._checked_result()
        message = self.attendant.narrator.tell("no longer reads its input")
        raise errors.InputClosed(message, result=self.attendant.result)

    def request(self, line: str, timeout: int | None) -> Steps[str]:
        feed, deadline = self.feed("request"), self._deadline(timeout)
        (stdout,) = self.select("stdout")
        while not self._exchange.acquire(blocking=False):
            if deadline is not None and self._now() >= deadline:
                raise self._timed_out("was busy with another request, and did not reply", timeout)
            yield deadline
        try:
            if self._desynchronized:
                raise errors.Desynchronized(
                    f"{self.attendant.narrator.command} still owes the reply to an earlier "
                    "request, which timed out or was cancelled; start a new process"
                )
            self._desynchronized = True
            reply = yield from self._exchange_lines(feed, stdout, line, deadline)
            if reply is None:
                raise self._timed_out("did not reply", timeout)
            self._desynchronized = False
            return reply
        finally:
            self._exchange.release()
            self.job.ring()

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
            yield from self.attendant.until(replied, deadline)
        finally:
            del claim  # Or a traceback would keep it, and hold the child up.
        lines = next_lines([stdout], False)
        if lines and not stdout.at_end:
            return next(lines)
        if stdout.overflowed:
            yield from self._line_too_long()
        yield from self.attendant.until(lambda: False, deadline)
        if self.attendant.result is None:
            return None
        if lines and self.attendant.result.ok:
            return next(lines)
        self._ended("replied")

    # Readiness

    def ready(
        self, pattern: re.Pattern[str] | None, port: int | None, timeout: int | None
    ) -> Steps[re.Match[str] | None]:
        deadline = self._deadline(timeout)
        match = None
        if pattern is not None:
            match = yield from self._line_seen(pattern, deadline)
            if match is None:
                yield from self._not_ready(f"printed no line matching {pattern.pattern!r}", timeout)
        if port is not None and not (yield from self._port_open(port, deadline)):
            yield from self._not_ready(f"did not listen on port {port}", timeout)
        return match

    def _line_seen(
        self, pattern: re.Pattern[str], deadline: int | None
    ) -> Steps[re.Match[str] | None]:
        backlogs = self.select("both")
        taps = [backlog.tap() for backlog in backlogs]
        try:
            while True:
                if lines := next_lines(taps, True):
                    if match := next(filter(None, map(pattern.search, lines)), None):
                        return match
                    yield self._now()
                elif _overflowed(taps):
                    yield from self._line_too_long()
                else:
                    # A prompt has no line ending, but half a line only counts once it stays so.
                    texts = [text for tap in taps for text in tap.unfinished()]
                    prompt = next(filter(None, map(pattern.search, texts)), None)
                    pause = self._deadline(_PROMPT_PAUSE) if prompt else None
                    until = min((t for t in (pause, deadline) if t is not None), default=None)
                    more = yield from self.attendant.until(
                        lambda: any(t.queue for t in taps), until
                    )
                    if not more:
                        return prompt
                if deadline is not None and self._now() > deadline:
                    return None
        finally:
            for backlog, tap in zip(backlogs, taps, strict=True):
                backlog.untap(tap)

    def _port_open(self, port: int, deadline: int | None) -> Steps[bool]:
        gap = _SHORTEST_PROBE_GAP
        while self.job.state.phase is RunPhase.RUNNING:
            if self.attendant.engine.loop.system.is_listening(port):
                return True
            if deadline is not None and self._now() >= deadline:
                break
            probe_at = self._now() + gap
            yield from self.attendant.until(lambda: False, min(probe_at, deadline or probe_at))
            gap = min(gap + gap // 4, _LONGEST_PROBE_GAP)
        return False

    def _not_ready(self, what: str, timeout: int | None) -> Steps[NoReturn]:
        if self.job.state.phase is RunPhase.RUNNING and not self.job.done:
            raise self._timed_out(f"is not ready: it {what}", timeout)
        yield from self.attendant.conclusion()
        self._ended("was ready")

    # Errors

    def _ended(self, before: str) -> NoReturn:
        result = self._checked_result()
        what = f"{ending(result.returncode)} before it {before}"
        raise errors.CuprumError(self.attendant.narrator.tell(what, result), result=result)

    def _timed_out(self, what: str, timeout: int | None) -> errors.WaitTimedOut:
        message = f"{what} within {spell(timeout or 0)}, and is still running"
        return errors.WaitTimedOut(self.attendant.narrator.tell(message))

    def _deadline(self, timeout: int | None) -> int | None:
        return None if timeout is None else self._now() + timeout


def _overflowed(backlogs: Sequence[Backlog]) -> bool:
    return any(backlog.overflowed for backlog in backlogs)
