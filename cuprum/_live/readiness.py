"""Waiting for a live process to print a line or to listen on a port."""

import re
from typing import NoReturn

from cuprum._core.state import RunPhase
from cuprum._core.timeouts import soonest
from cuprum._io.subscription import any_overflowed, next_lines
from cuprum._live.live_run import LiveRun
from cuprum._run.waiting import Steps

_PROMPT_PAUSE = 100_000_000
_SHORTEST_PROBE_GAP = 2_000_000
_LONGEST_PROBE_GAP = 100_000_000


class Readiness:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._handle = run.handle
        self._job = run.job
        self._now = run.handle.engine.now

    def ready(
        self, pattern: re.Pattern[str] | None, port: int | None, timeout: int | None
    ) -> Steps[re.Match[str] | None]:
        deadline = self._run.deadline(timeout)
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
        backlogs = self._run.select("both")
        taps = [backlog.tap() for backlog in backlogs]
        try:
            while True:
                if lines := next_lines(taps, True):
                    if match := next(filter(None, map(pattern.search, lines)), None):
                        return match
                    yield self._now()
                elif any_overflowed(taps):
                    yield from self._run.line_too_long()
                else:
                    # A prompt has no line ending, but half a line only counts once it stays so.
                    texts = [text for tap in taps for text in tap.unfinished()]
                    prompt = next(filter(None, map(pattern.search, texts)), None)
                    pause = self._run.deadline(_PROMPT_PAUSE) if prompt else None
                    until = soonest(pause, deadline)
                    more = yield from self._handle.until(lambda: any(t.queue for t in taps), until)
                    if not more:
                        return prompt
                if deadline is not None and self._now() > deadline:
                    return None
        finally:
            for backlog, tap in zip(backlogs, taps, strict=True):
                backlog.untap(tap)

    def _port_open(self, port: int, deadline: int | None) -> Steps[bool]:
        gap = _SHORTEST_PROBE_GAP
        while self._job.state.phase is RunPhase.RUNNING:
            if self._handle.engine.loop.system.is_listening(port):
                return True
            if deadline is not None and self._now() >= deadline:
                break
            probe_at = self._now() + gap
            yield from self._handle.until(lambda: False, min(probe_at, deadline or probe_at))
            gap = min(gap + gap // 4, _LONGEST_PROBE_GAP)
        return False

    def _not_ready(self, what: str, timeout: int | None) -> Steps[NoReturn]:
        if self._job.state.phase is RunPhase.RUNNING and not self._job.done:
            raise self._run.timed_out(f"is not ready: it {what}", timeout)
        yield from self._handle.conclusion()
        self._run.ended("was ready")
