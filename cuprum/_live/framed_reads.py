"""The reads that return one piece of a stream: ``expect``, ``read`` and their kin."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from cuprum._core.deadlines import soonest
from cuprum._core.state import RunPhase
from cuprum._io.frames import (
    EOF,
    Expected,
    Found,
    Frame,
    OfSize,
    ThroughMatch,
    ThroughSeparator,
    ThroughShownMatch,
)
from cuprum._io.lines import Lines
from cuprum._io.subscription import take_bytes
from cuprum._live import failed_waits
from cuprum._live.reading import Streams, Waiter, at_once
from cuprum._options.checks import Duration, count, nanoseconds
from cuprum._results import errors
from cuprum._results.messages import ending, message
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

_DYING_TIME = 1_000_000_000
_EMPTY_MATCH = cast(re.Match[str], re.match("", ""))


class FramedReads:
    """Those of one live run. Any thread or task may use it, one at a time for each stream.

    Of several pipes, each is looked at by itself, and the first to complete the frame wins.
    """

    def __init__(self, run: Run, streams: Streams) -> None:
        self._run = run
        self._streams = streams
        self._latest: dict[Lines, tuple[object, Frame[Any]]] = {}
        """What each pipe was last asked for, so that asking again does not begin again."""

    def expect(
        self, patterns: Sequence[Expected], timeout: Duration, stream: str, by: Waiter
    ) -> Steps[Found]:
        if not patterns:
            raise TypeError("expect() needs at least one pattern")
        for each in patterns:
            if each is EOF:
                continue
            if not isinstance(text := each.pattern if isinstance(each, re.Pattern) else each, str):
                hint = "; for bytes, use read_until" if isinstance(text, bytes) else ""
                kind = type(text).__name__
                raise TypeError(f"a pattern must be str or a regex of str, not {kind}{hint}")
            if each == "":
                raise ValueError("a pattern is empty")
        return self._read(
            ThroughShownMatch, tuple(patterns), timeout, stream, by, holds_child=False
        )

    def read(self, size: int, timeout: Duration, stream: str, by: Waiter) -> Steps[bytes]:
        return self._read(OfSize, count("size", size), timeout, stream, by)

    def read_until(
        self, separator: str | bytes, timeout: Duration, stream: str, by: Waiter
    ) -> Steps[str | bytes]:
        if not isinstance(separator, str | bytes):
            raise TypeError(f"separator must be str or bytes, not {type(separator).__name__}")
        if not separator:
            raise ValueError("separator is empty")
        if isinstance(separator, bytes):
            data: bytes = yield from self._read(ThroughSeparator, separator, timeout, stream, by)
            return data
        found: Found = yield from self._read(ThroughMatch, (separator,), timeout, stream, by)
        return found.before + separator

    def read_available(self, stream: str) -> Steps[bytes]:
        pipes, limit = self._streams.select(stream), self._run.settings.max_output

        def take() -> bytes:
            for pipe in pipes:
                pipe.consume_taken()
            sources = [pipe.source for pipe in pipes]
            size = sum(source.buffer.end - source.place.byte for source in sources)
            self._streams.refuse_gaps(pipes)
            return take_bytes(sources, size if limit is None else min(size, limit))

        self._streams.let_child_run_on(pipes)
        self._run.engine.catch_up()
        return self._streams.alone(pipes, at_once(take))

    def _read(
        self,
        kind: Callable[..., Frame[Any]],
        wanted: object,
        timeout: Duration,
        stream: str,
        by: Waiter,
        holds_child: bool = True,
    ) -> Steps[Any]:
        streams = self._streams
        pipes, length = streams.select(stream), nanoseconds("timeout", timeout)

        def steps() -> Steps[Any]:
            if holds_child:
                streams.hold_child_until_next_read(pipes, by)
            else:
                streams.let_child_run_on(pipes)
            frame_of = partial(self._frame, kind, wanted)
            return (yield from self._wait_for(frame_of, wanted, pipes, length, stream))

        return streams.while_not_reading(by, length is None, streams.alone(pipes, steps()), pipes)

    def _frame(self, kind: Callable[..., Frame[Any]], wanted: object, pipe: Lines) -> Frame[Any]:
        pipe.consume_taken()
        latest = self._latest.get(pipe)
        if latest is None or latest[0] != (kind, wanted) or not latest[1].is_current():
            latest = self._latest[pipe] = (kind, wanted), kind(pipe.source, wanted)
        return latest[1]

    def _wait_for(
        self,
        frame_of: Callable[[Lines], Frame[Any]],
        wanted: object,
        pipes: list[Lines],
        timeout: int | None,
        stream: str,
    ) -> Steps[Any]:
        run, deadline = self._run, self._run.deadline(timeout)
        frames = [frame_of(pipe) for pipe in pipes]
        whole: list[tuple[int, int]] = []
        ended = False

        def is_settled() -> bool:
            nonlocal whole, ended
            ended = all(pipe.source.buffer.closed for pipe in pipes)  # Read first: no more comes.
            self._streams.refuse_gaps(pipes)
            whole = [(at, n) for n, frame in enumerate(frames) if (at := frame.look()) is not None]
            return bool(whole) or ended or any(frame.is_too_long for frame in frames)

        run.engine.catch_up()  # Or a timeout of zero would never see a simulated child's output.
        yield from run.until(is_settled, deadline)
        if whole:
            frame = frames[min(whole)[1]]
            value = frame.value()
            self._streams.refuse_gaps(pipes)  # A drop may have been under way as we began.
            frame.consume()
            return value
        what = self._describe(wanted)
        if any(frame.is_too_long for frame in frames):
            limit = run.settings.max_output
            what = f"cannot be read as far as {what}: a read holds at most max_output={limit}"
            raise errors.OutputLimitExceeded(message(run.view, what), result=run.result)
        awaits_end = isinstance(wanted, tuple) and EOF in wanted
        if awaits_end and ended and (yield from run.until_result(deadline)):
            self._streams.check_the_end(pipes, as_file=True)
            rest = "".join(cast(ThroughMatch, frame).take_the_rest() for frame in frames)
            return Found(cast(tuple[Expected], wanted).index(EOF), _EMPTY_MATCH, rest)
        if (awaits_end or not ended) and run.result is None:
            raise failed_waits.timed_out(
                run, f"did not print {what}", timeout, quote_stdout=stream != "stderr"
            )
        # A child that closes its output is usually dying, and that is the better thing to report.
        yield from run.until_result(soonest(run.deadline(_DYING_TIME), deadline))
        if run.state.phase is not RunPhase.RUNNING:
            yield from run.until_result(deadline)
        result = None if run.result is None else run.checked_result()
        how = "closed its output" if result is None else ending(result.returncode)
        what = message(run.view, f"{how} before it printed {what}", result)
        raise errors.OutputEnded(
            what + failed_waits.quoted_stdout(run) * (stream != "stderr"), result=result
        )

    def _describe(self, wanted: object) -> str:
        if isinstance(wanted, tuple):
            return " or ".join(
                "EOF" if p is EOF else failed_waits.shown(self._run, p) for p in wanted
            )
        return (
            failed_waits.shown(self._run, wanted)
            if isinstance(wanted, bytes)
            else f"{wanted} more bytes"
        )
