"""Reads a live run's streams, and decides what happens to output that nobody is reading yet.

A *claim* says that someone is reading a pipe. While a claim is *held*, the supervisor stops reading
the pipe when the reader falls behind, so the child waits and nothing is lost. With no claim the
child runs on, and its output collects in a *backlog*. When the backlog is full its oldest bytes are
dropped, which leaves a *gap*. A read that meets a gap raises.

A claim could cause a deadlock: a thread opens ``lines()`` and then calls ``wait``, while the child
waits for that same thread to read. So each wait first *lets go* of the claims whose reader is the
one that waits, and holds them again afterwards. Such claims are called *stalled*.

No lock is used here, since a finalizer may close a reader on any thread, at any moment. Each change
to a shared set or dict is a single operation, and we go through copies of them. The supervisor sees
only each pipe's ``Cursor``. See ``Subscription.report_progress`` for how it learns of a change.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from cuprum._core.backpressure import BACKLOG, READ_AHEAD
from cuprum._core.cuts import Taker, unasked_cut
from cuprum._host import event_loops
from cuprum._io.lines import PLAIN, Lines, LineStyle, next_lines
from cuprum._io.subscription import unread
from cuprum._options.checks import one_of
from cuprum._results import errors, failures
from cuprum._results.messages import command_of
from cuprum._run.run import Run

Waiter: TypeAlias = tuple[int, int | None]
"""Who is reading or waiting: a thread's id and a task's id. The task is None for a blocking call,
which holds up the whole thread."""


def this_thread() -> Waiter:
    return threading.get_ident(), None


def this_waiter() -> Waiter:
    """The present task if there is one, and otherwise the thread."""
    if not event_loops.in_task():
        return this_thread()
    from cuprum._run import awaiting

    return awaiting.identity()


class ReaderClaim:
    """Says that someone is reading these pipes, so the child has to wait for that reader.

    A claim has no effect until ``hold`` is called. It can be let go and held again any number of
    times, until it is closed. A finalizer may call ``close`` on any thread.
    """

    def __init__(self, pipes: Sequence[Lines], is_file: bool, claims: "set[ReaderClaim]") -> None:
        """``claims`` is the run's set of open claims, which this claim joins when it is held."""
        self.pipes = pipes
        self.is_file = is_file
        self.reader: Waiter | None = None
        """The thread or task that read most recently. None until the first read."""
        self.is_closed = False
        self._claims = claims

    def note_read(self, reader: Waiter) -> None:
        """Record who is reading, and hold the claim if it is new or a wait has let go of it."""
        self.reader = reader
        if self not in self.pipes[0].source.cursor.readers:
            self.hold()

    def hold(self) -> None:
        """Make the child wait for this claim's reader."""
        self._claims.add(self)
        for pipe in self.pipes:
            pipe.source.cursor.readers.add(self)
        # This races with ``close``, which sets ``is_closed`` and then removes the claim. We add the
        # claim and then read ``is_closed``, so one of us always removes it. If we checked first, a
        # claim that was closed in between would be put back, and could block the child for good.
        if self.is_closed:
            self.close()

    def let_go(self, backlog: int) -> None:
        """Stop making the child wait. Up to ``backlog`` unread bytes of each pipe are kept."""
        for pipe in self.pipes:
            pipe.source.cursor.backlog = backlog
            pipe.source.cursor.readers.discard(self)
            pipe.source.report_progress()

    def close(self, backlog: int = BACKLOG) -> None:
        """Let go for good. ``is_closed`` has to be set first: see ``hold``."""
        self.is_closed = True
        self._claims.discard(self)
        self.let_go(backlog)

    def set_read_ahead(self, size: int) -> None:
        """Set how many unread bytes may collect on each pipe before the child has to wait."""
        for pipe in self.pipes:
            pipe.source.cursor.read_ahead = size
            pipe.source.report_progress()

    def is_stalled_by(self, waiter: Waiter, for_ever: bool) -> bool:
        """True if this claim's reader cannot read for as long as ``waiter`` is waiting.

        That is so if they are the same task, or are on the same thread and either one blocks it. If
        nobody has read yet, we do not know who will. We then count the claim as stalled only for a
        wait that has no timeout (``for_ever``), since only that wait could hang.
        """
        if self.reader is None:
            return for_ever
        (thread, task), (waiting_thread, waiting_task) = self.reader, waiter
        return thread == waiting_thread and (task == waiting_task or None in (task, waiting_task))


class Streams:
    """The readable pipes of a live run. Each has one read position, which all its reads share.

    Any thread or task may read. A read that begins while another read of the same pipe is under way
    is refused. An open iterator counts as a read only while it is fetching more output.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._claims: set[ReaderClaim] = set()
        """The claims that are open, including those that a wait has let go of for the moment."""
        self._reads: dict[Lines, object] = {}
        """The read that is under way on each pipe."""
        self._between_reads: dict[Lines, ReaderClaim] = {}
        """The claim that ``read`` or ``read_until`` has left on each pipe. We expect the caller to
        come back for more, and it has no object by which to close the claim."""
        self._file_pipes: Sequence[Lines] = ()
        """The pipes that the latest ``reader()`` was made for."""
        self._read_at_block_end: set[Lines] | None = None
        """The pipes that another thread or task was reading when the ``start`` block ended. It is
        None until then."""
        limit = run.settings.max_output
        self._long_backlog = sys.maxsize if limit is None else max(limit, BACKLOG)
        """The size of the backlog for a pipe that we expect to be read again."""
        readable = [index for index, each in enumerate(run.plan.outputs) if each.is_readable]
        self._indices = {Lines(run.output.subscribe(index)): index for index in readable}
        """The place of each pipe among the plan's outputs."""
        self.pipes = list(self._indices)
        self._names = {pipe: run.plan.outputs[at].stream for pipe, at in self._indices.items()}
        """Whether each pipe is stdout or stderr. Each stage of a pipeline may have its own
        stderr."""

    def select(self, stream: str) -> list[Lines]:
        """The pipes that a ``stream`` argument names. Raise if none of them can be read."""
        one_of("stream", stream, ("stdout", "stderr", "both"))
        if chosen := [pipe for pipe, name in self._names.items() if stream in (name, "both")]:
            return chosen
        raise ValueError(f"stream={stream!r} cannot be read, since it is not captured")

    # One read at a time

    @contextmanager
    def only_read(self, pipes: Sequence[Lines]) -> Iterator[None]:
        """Reserve the pipes for one read, or raise if another read is under way on any of them.

        The child waits for this read meanwhile. It starts after the lines that have been taken.
        """
        read = object()
        try:
            for pipe in pipes:
                # Two threads may get here at once. ``setdefault`` tests and stores in one atomic
                # step, so only one of them wins. With a separate test, both could move the same
                # position.
                if self._reads.setdefault(pipe, read) is not read:
                    what = "is being read by another thread or task"
                    advice = "read it in one place, and use send() to write meanwhile"
                    raise self._already_read(pipe, what, advice)
                pipe.source.cursor.readers.add(read)
                pipe.consume_taken()
            yield
        finally:
            for pipe in pipes:
                if self._reads.get(pipe) is read:
                    pipe.source.cursor.readers.discard(read)
                    pipe.source.report_progress()
                    del self._reads[pipe]

    def _already_read(self, pipe: Lines, what: str, advice: str) -> errors.AlreadyReading:
        text = f"the {self._names[pipe]} of {command_of(self._run.view)} {what}"
        return errors.AlreadyReading(f"{text}, and each would take the other's output; {advice}")

    # Who the child waits for

    def claim(self, pipes: Sequence[Lines], *, is_file: bool) -> ReaderClaim:
        """Make a claim for a new iterator or file.

        A file may not share a pipe with another open file or iterator, so that raises. The caller
        has to ``hold`` the claim, once it has an object that will close the claim again.
        """
        self.raise_if_output_dropped(pipes)
        self.let_child_run_on(pipes)
        for other in self._claims.copy():
            if (is_file or other.is_file) and (shared := [p for p in pipes if p in other.pipes]):
                raise self._already_read(shared[0], "already has a reader", "close that one first")
        if is_file:
            self._file_pipes = pipes
        return ReaderClaim(pipes, is_file, self._claims)

    def hold_child_until_next_read(self, pipes: Sequence[Lines], reader: Waiter) -> None:
        """Leave a claim on the pipes, so that no output is dropped between two single reads."""
        for pipe in pipes:
            if pipe not in self._between_reads:
                self._between_reads[pipe] = ReaderClaim([pipe], False, self._claims)
            self._between_reads[pipe].note_read(reader)

    def let_child_run_on(self, pipes: Sequence[Lines]) -> None:
        """Close the claims that single reads have left, so that output collects in the backlog."""
        for pipe in pipes:
            pipe.source.cursor.backlog = self._long_backlog
            if (claim := self._between_reads.pop(pipe, None)) is not None:
                claim.close(self._long_backlog)

    @contextmanager
    def not_reading(
        self, waiter: Waiter, for_ever: bool, but: Sequence[Lines] = ()
    ) -> Iterator[None]:
        """Let go of the waiter's own claims while it waits for the child.

        Otherwise the waiter and the child could each wait for the other. ``for_ever`` says that the
        wait has no timeout. ``but`` names the pipes that this wait does read, whose claims stay.
        """
        own = [claim for claim in self._claims.copy() if claim.is_stalled_by(waiter, for_ever)]
        stalled = [claim for claim in own if not all(pipe in but for pipe in claim.pipes)]
        try:
            for claim in stalled:
                claim.let_go(self._long_backlog)
            yield
        finally:
            for claim in stalled:
                claim.hold()

    @contextmanager
    def waiting_for_child(self, waiter: Waiter, for_ever: bool) -> Iterator[None]:
        """Like ``not_reading``, for a wait that reads nothing, such as that for the exit.

        This also relaxes the claims that single reads have left. The thread or task that made those
        reads may never read again, and has no way to tell us. So the child may get a whole backlog
        ahead before it has to wait, though nothing is dropped.
        """
        unattended = [*self._between_reads.copy().values()]
        try:
            for claim in unattended:
                claim.set_read_ahead(self._long_backlog)
            with self.not_reading(waiter, for_ever):
                yield
        finally:
            for claim in unattended:
                claim.set_read_ahead(READ_AHEAD)

    # Reading

    def note_end_of_block(self, leaver: Waiter) -> None:
        """Record which pipes someone other than ``leaver`` is reading as the block ends.

        If leaving the block stops the process, an iterator that was being read at that moment just
        ends. One that is read only afterwards raises at its end. See ``check_the_end``.
        """
        claims = [each for each in self._claims.copy() if not each.is_stalled_by(leaver, True)]
        self._read_at_block_end = {*self._reads.copy()}.union(*[each.pipes for each in claims])

    def unread_by_file(self) -> int | None:
        """How many bytes have come that ``reader()`` has not taken. None if it was never used."""
        return unread([pipe.source for pipe in self._file_pipes]) if self._file_pipes else None

    def check_the_end(self, pipes: Sequence[Lines], *, as_file: bool = False) -> None:
        """Raise unless the reader may treat the output that it has got as complete.

        The run must have its result. Its own error comes first, and then any output that we cut
        short although this kind of reader had not asked for that (see ``_core/cuts.py``).
        """
        run, result, followed = self._run, self._run.checked_result(), self._read_at_block_end
        taker = Taker.ITERATOR
        if as_file and run.settings.check:
            taker = Taker.FILE
        elif followed is not None and followed.isdisjoint(pipes):
            taker = Taker.LATE_ITERATOR
        outputs = [self._indices[pipe] for pipe in pipes]
        if (cut := unasked_cut(run.state, taker, outputs)) is not None:
            raise failures.cut_short(run.view, result, cut)

    def raise_if_output_dropped(self, pipes: Sequence[Lines]) -> None:
        """Raise if any of the pipes has dropped output that had not been read."""
        for pipe in pipes:
            if pipe.source.missed:
                raise errors.OutputLimitExceeded(
                    f"{command_of(self._run.view)} wrote {pipe.source.missed} bytes to "
                    f"{self._names[pipe]} that were dropped because nobody was reading; "
                    "begin sooner, or skip ahead by passing from_now=True to lines() or chunks()",
                    result=self._run.result,
                )


def skip_lines(pipe: Lines, style: LineStyle = PLAIN) -> None:
    """Skip the whole lines that have come, up to the start of the line that is being written."""
    source, end = pipe.source, pipe.source.buffer.end
    if source.missed:
        source.skip_to(source.buffer.start)
    while source.place.byte < end and (lines := next_lines([pipe], style)) is not None:
        for _ in lines:
            pass
        if source.cursor.seen > end:
            # We are past what had come when we began. A fast child could keep us here for ever.
            break
