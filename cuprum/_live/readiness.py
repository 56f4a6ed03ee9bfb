"""Waiting for a live process to print a line or to listen on a port."""

import re
from typing import NoReturn

from cuprum._core.state import RunPhase
from cuprum._core.timeouts import soonest
from cuprum._io.framing import Lines, any_overflowed, next_lines
from cuprum._live.live_run import LiveRun
from cuprum._live.reading import Streams
from cuprum._run.waiting import Steps

_PROMPT_PAUSE = 100_000_000
_SHORTEST_PROBE_GAP = 2_000_000
_LONGEST_PROBE_GAP = 100_000_000


def ready(
    run: LiveRun,
    streams: Streams,
    pattern: re.Pattern[str] | None,
    port: int | None,
    timeout: int | None,
) -> Steps[re.Match[str] | None]:
    deadline, match = run.deadline(timeout), None
    if pattern is not None:
        copies = [pipe.copy() for pipe in streams.select("both")]
        try:
            for copy in copies:
                copy.source.cursor.readers.add("ready")
                copy.source.open()
            match = yield from _line_seen(run, copies, pattern, deadline)
        finally:
            for copy in copies:
                copy.source.close()
        if match is None:
            yield from _not_ready(run, f"printed no line matching {pattern.pattern!r}", timeout)
    if port is not None and not (yield from _port_open(run, port, deadline)):
        yield from _not_ready(run, f"did not listen on port {port}", timeout)
    return match


def _line_seen(
    run: LiveRun, pipes: list[Lines], pattern: re.Pattern[str], deadline: int | None
) -> Steps[re.Match[str] | None]:
    def has_more() -> bool:
        return any(pipe.next_order() is not None or pipe.source.missed for pipe in pipes)

    while deadline is None or run.now() <= deadline:
        for pipe in pipes:
            if pipe.source.missed:
                pipe.settle()
                pipe.source.skip_bytes(pipe.source.buffer.start)
        if lines := next_lines(pipes, True):
            if match := next(filter(None, map(pattern.search, lines)), None):
                return match
            yield run.now()
        elif any_overflowed(pipes):
            yield from run.line_too_long()
        else:
            # A prompt has no line ending, but half a line only counts once it stays so.
            texts = filter(None, (pipe.unfinished() for pipe in pipes))
            prompt = next(filter(None, map(pattern.search, texts)), None)
            pause = run.deadline(_PROMPT_PAUSE) if prompt else None
            if not (yield from run.handle.until(has_more, soonest(pause, deadline))):
                return prompt
    return None


def _port_open(run: LiveRun, port: int, deadline: int | None) -> Steps[bool]:
    gap, executor = _SHORTEST_PROBE_GAP, run.handle.handover.executor
    while executor is not None and run.shared.state.phase is RunPhase.RUNNING:
        if executor.loop.system.is_listening(port):
            return True
        if deadline is not None and run.now() >= deadline:
            break
        yield from run.handle.until(bool, soonest(run.deadline(gap), deadline))
        gap = min(gap + gap // 4, _LONGEST_PROBE_GAP)
    return False


def _not_ready(run: LiveRun, what: str, timeout: int | None) -> Steps[NoReturn]:
    if run.shared.state.phase is RunPhase.RUNNING and not run.shared.done:
        raise run.timed_out(f"is not ready: it {what}", timeout)
    yield from run.handle.conclusion()
    run.ended("was ready")
