"""Reading a live run's streams, and the claims that hold its child back meanwhile."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from cuprum._core.backpressure import BACKLOG
from cuprum._io.lines import PLAIN, Lines, LineStyle, any_overflowed, next_lines
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._live import failed_waits
from cuprum._options.checks import one_of
from cuprum._results import errors
from cuprum._results.messages import command_of
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, T

Waiter: TypeAlias = tuple[int, int | None]
"""A thread, and a task of it or None for the whole thread."""


class Claim:
    """Says that someone is reading these pipes, so that none of their output may be dropped.

    Only its reader changes it, but for ``close``, which a finalizer may call on any thread.
    """

    def __init__(self, pipes: Sequence[Lines], claims: "set[Claim]") -> None:
        self.pipes = pipes
        self.reader: Waiter | None = None
        """Who read last."""
        self.is_closed = False
        self._claims = claims

    def hold(self) -> None:
        self._claims.add(self)
        for pipe in self.pipes:
            pipe.source.cursor.readers.add(self)
        self._set_backlog(BACKLOG)
        if self.is_closed:
            self.close()

    def let_go(self, backlog: int) -> None:
        self._set_backlog(backlog)
        for pipe in self.pipes:
            pipe.source.cursor.readers.discard(self)
            pipe.source.report_progress()

    def close(self) -> None:
        self.is_closed = True
        self._claims.discard(self)
        self.let_go(BACKLOG)

    def is_stalled_by(self, waiter: Waiter, for_ever: bool) -> bool:
        """Whether its reader cannot read while that one waits."""
        if self.reader is None:
            return for_ever
        (thread, task), (waiting_thread, waiting_task) = self.reader, waiter
        return thread == waiting_thread and (task == waiting_task or None in (task, waiting_task))

    def _set_backlog(self, size: int) -> None:
        for pipe in self.pipes:
            pipe.source.cursor.backlog = size


class Streams:
    """The one read position of each pipe of a live run, which all its reads share.

    Any thread or task may read. A read that begins while another of the same pipe is under way is
    refused. A reader that is open, but is not being asked for more, is no such read.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._claims: set[Claim] = set()
        self._names: dict[Lines, str] = {}
        self._reads: dict[Lines, object] = {}
        """The read that is under way on each pipe."""
        limit = run.settings.max_output
        self._long_backlog = sys.maxsize if limit is None else max(limit, BACKLOG)
        for output, buffer in zip(run.plan.outputs, run.shared.buffers, strict=True):
            source = Subscription(buffer, run.settings, run.shared.report_cursor_moved)
            source.open()
            self._names[Lines(source)] = output.stream

    def select(self, stream: str) -> list[Lines]:
        one_of("stream", stream, ("stdout", "stderr", "both"))
        if chosen := [pipe for pipe, name in self._names.items() if stream in (name, "both")]:
            return chosen
        raise ValueError(f"stream={stream!r} cannot be read, since it is not captured")

    def claim(self, pipes: Sequence[Lines]) -> Claim:
        """It has no effect until ``hold`` is called."""
        return Claim(pipes, self._claims)

    def alone(self, pipes: Sequence[Lines], steps: Steps[T]) -> Steps[T]:
        """Take the steps as the only read of those pipes, none of whose output is dropped."""
        try:
            for pipe in pipes:
                if self._reads.setdefault(pipe, steps) is not steps:
                    raise errors.AlreadyReading(
                        f"the {self._names[pipe]} of {command_of(self._run)} is being "
                        "read by another thread or task, and each would take the other's output; "
                        "read it in one place, and use send() to write meanwhile"
                    )
                pipe.source.cursor.readers.add(steps)
            return (yield from steps)
        finally:
            self._end_read(pipes, steps)

    def _end_read(self, pipes: Sequence[Lines], read: object) -> None:
        for pipe in pipes:
            if self._reads.get(pipe) is read:
                pipe.source.cursor.readers.discard(read)
                if pipe.source.buffer.held:
                    pipe.source.report_progress()
                del self._reads[pipe]

    def keep_for_the_next_read(self, pipes: Sequence[Lines]) -> None:
        """Between two reads nothing holds the child back, so its output may have to pile up."""
        for pipe in pipes:
            pipe.source.cursor.backlog = self._long_backlog

    def while_not_reading(self, waiter: Waiter, for_ever: bool, steps: Steps[T]) -> Steps[T]:
        with self.not_reading(waiter, for_ever):
            return (yield from steps)

    @contextmanager
    def not_reading(self, waiter: Waiter, for_ever: bool) -> Iterator[None]:
        """A reader that waits for the child must not also hold it back. Its output piles up for it
        meanwhile, as far as ``max_output``."""
        stalled = [claim for claim in self._claims.copy() if claim.is_stalled_by(waiter, for_ever)]
        try:
            for claim in stalled:
                claim.let_go(self._long_backlog)
            yield
        finally:
            for claim in stalled:
                claim.hold()

    def refuse_gaps(self, pipes: Sequence[Lines]) -> None:
        for pipe in pipes:
            if pipe.source.missed:
                raise errors.OutputLimitExceeded(
                    f"{command_of(self._run)} wrote {pipe.source.missed} bytes to "
                    f"{self._names[pipe]} that were dropped because nobody was reading; "
                    "begin sooner, or skip ahead by passing from_now=True to lines() or chunks()",
                    result=self._run.result,
                )

    def lines(self, pipes: Sequence[Lines], style: LineStyle) -> Steps[Iterator[str] | None]:
        def is_ready() -> object:
            if not (ready := next_lines(pipes, style) or any_overflowed(pipes)):
                self.refuse_gaps(pipes)
            return ready

        yield from self._run.until(is_ready)
        if lines := next_lines(pipes, style):
            return lines
        if any_overflowed(pipes):
            yield from failed_waits.end_for_a_long_line(self._run)
        self._run.checked_result()
        return None

    def chunks(self, pipes: Sequence[Lines]) -> Steps[Iterator[bytes] | None]:
        sources, taken = [pipe.source for pipe in pipes], []

        def is_ready() -> object:
            for pipe in pipes:
                pipe.consume_taken()
            if chunk := next_chunk(sources):
                taken.append(chunk[1])
            else:
                self.refuse_gaps(pipes)
            return taken

        if (yield from self._run.until(is_ready)):
            return iter(taken)
        self._run.checked_result()
        return None


def at_once(call: Callable[[], T]) -> Steps[T]:
    """Steps that never wait."""
    yield from ()
    return call()


def skip_lines(pipe: Lines, style: LineStyle = PLAIN) -> None:
    """Skip to the start of the line that is being written now."""
    source, end = pipe.source, pipe.source.buffer.end
    pipe.consume_taken()
    if source.missed:
        source.skip_to(source.buffer.start)
    while source.place.byte < end and (lines := next_lines([pipe], style)) is not None:
        for _ in lines:
            pass
        if source.cursor.seen > end:
            break  # A flood has no last line.


def skip_all(pipe: Lines) -> None:
    pipe.consume_taken()
    pipe.source.skip_to(pipe.source.buffer.end)
