"""The reads that return one piece of a stream: ``expect``, ``read``, ``read_until`` and the like.

A *frame* (``_io/frames.py``) knows where such a piece ends. This module checks the arguments, waits
until a frame is complete, and raises the right error if it never will be.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, AnyStr, cast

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
from cuprum._io.subscription import take_bytes, unread
from cuprum._live import failed_waits
from cuprum._live.reading import Streams, Waiter
from cuprum._options.checks import Duration, count, nanoseconds, of_type
from cuprum._results import errors
from cuprum._results.messages import ending, message
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

_DYING_TIME = 1_000_000_000
"""How long we wait for a child that has closed its output to exit, before we report the closing."""
_EMPTY_MATCH = cast(re.Match[str], re.match("", ""))
"""The ``match`` that ``expect`` reports for ``EOF``."""


class FramedReads:
    """The single reads of one live run. Any thread or task may read, one at a time for each pipe.

    A read of several pipes searches each separately, and returns the frame that was complete first.
    """

    def __init__(self, run: Run, streams: Streams) -> None:
        self._run = run
        self._streams = streams
        self._latest: dict[Lines, tuple[object, Frame]] = {}
        """The latest request on each pipe, and its frame. If a read times out and is repeated, it
        reuses the frame, and so does not search the same output again."""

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
        return self._read(ThroughShownMatch, tuple(patterns), timeout, stream, by)

    def read(self, size: int, timeout: Duration, stream: str, by: Waiter) -> Steps[bytes]:
        return self._read(OfSize, count("size", size), timeout, stream, by)

    def read_until(
        self, separator: AnyStr, timeout: Duration, stream: str, by: Waiter
    ) -> Steps[AnyStr]:
        if not of_type("separator", separator, str | bytes, "str or bytes"):
            raise ValueError("separator is empty")
        if isinstance(separator, bytes):
            data: bytes = yield from self._read(ThroughSeparator, separator, timeout, stream, by)
            return data
        found: Found = yield from self._read(ThroughMatch, (separator,), timeout, stream, by)
        return found.before + separator

    def read_available(self, stream: str) -> bytes:
        streams, pipes = self._streams, self._streams.select(stream)
        streams.let_child_run_on(pipes)
        self._run.engine.catch_up()
        with streams.only_read(pipes):
            sources = [pipe.source for pipe in pipes]
            streams.raise_if_output_dropped(pipes)
            return take_bytes(sources, min(unread(sources), sources[0].longest_read))

    def _read(
        self, kind: Callable[..., Frame], wanted: object, timeout: Duration, stream: str, by: Waiter
    ) -> Steps[Any]:
        """Read one frame of the class ``kind``. ``wanted`` is its patterns, separator or size.

        After ``expect`` the child runs on, and its output collects in the backlog. After any other
        read, it has to wait for the next one once it gets far ahead.
        """
        streams = self._streams
        pipes, length = streams.select(stream), nanoseconds("timeout", timeout)
        with streams.not_reading(by, length is None, pipes), streams.only_read(pipes):
            if kind is not ThroughShownMatch:
                streams.hold_child_until_next_read(pipes, by)
            else:
                streams.let_child_run_on(pipes)
            frames = {pipe: self._frame(kind, wanted, pipe) for pipe in pipes}
            return (yield from self._wait_for(frames, wanted, length, stream))

    def _frame(self, kind: Callable[..., Frame], wanted: object, pipe: Lines) -> Frame:
        """The frame for this read of the pipe: that of the last read if it still fits, or a new
        one."""
        latest = self._latest.get(pipe)
        if latest is None or latest[0] != (kind, wanted) or not latest[1].is_current():
            latest = self._latest[pipe] = (kind, wanted), kind(pipe.source, wanted)
        return latest[1]

    def _wait_for(
        self, by_pipe: dict[Lines, Frame], wanted: object, timeout: int | None, stream: str
    ) -> Steps[Any]:
        """Wait until a pipe's frame is complete, consume that frame, and return its value."""
        run, deadline = self._run, self._run.deadline(timeout)
        pipes, frames = list(by_pipe), list(by_pipe.values())
        whole: list[tuple[int, int]] = []
        """For each complete frame, the order of its last chunk and its index in ``frames``."""
        ended = False

        def is_settled() -> bool:
            nonlocal whole, ended
            # The supervisor sets ``closed`` after its last append, so we read it before we search.
            # In the other order, output could come after the search, and we would report an end
            # without having seen that output.
            ended = all(pipe.source.buffer.closed for pipe in pipes)
            self._streams.raise_if_output_dropped(pipes)
            whole = [(at, n) for n, frame in enumerate(frames) if (at := frame.look()) is not None]
            return bool(whole) or ended or any(frame.is_too_long for frame in frames)

        # In a simulation the child runs only when we let it. Without this, a read with a timeout of
        # zero would never see any output.
        run.engine.catch_up()
        yield from run.until(is_settled, deadline)
        if whole:
            frame = frames[min(whole)[1]]
            value = frame.value()
            # The supervisor drops nothing while we read, but it may have decided on a drop just
            # before we began. So we check after taking the value, which might otherwise lack bytes.
            self._streams.raise_if_output_dropped(pipes)
            frame.consume()
            return value
        # No frame is complete. The read is too long, or has timed out, or the stream has ended.
        what, quotes = failed_waits.shown(run, wanted), stream != "stderr"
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
            raise failed_waits.timed_out(run, f"did not print {what}", timeout, quote_stdout=quotes)
        result = yield from failed_waits.result_if_dying(run, _DYING_TIME, deadline)
        how = "closed its output" if result is None else ending(result.returncode)
        what = message(run.view, f"{how} before it printed {what}", result)
        raise errors.OutputEnded(what + failed_waits.quoted_stdout(run) * quotes, result=result)
