"""Writes to the stdin of a live process, for ``send``, ``request`` and ``close_stdin``.

Input reaches the child in one of two ways. A short piece is written directly by the calling thread,
if nothing is queued ahead of it. Anything else is queued in the run's inbox, and the supervisor
writes it while the caller waits.

Several threads may send at once, with no lock. Each piece is either one atomic write or one message
in the inbox, so the bytes of two pieces never mix. A direct write could overtake queued input, or
race with the supervisor's closing of the pipe. ``RunInput.write_now`` refuses it in both cases.
"""

from collections.abc import Callable
from typing import NoReturn

from cuprum._host.threads import Callback, do_nothing
from cuprum._io.lines import Lines, next_lines
from cuprum._live import failed_waits
from cuprum._live.reading import Streams, Waiter, skip_lines
from cuprum._options.checks import Duration, nanoseconds, of_type
from cuprum._results import errors
from cuprum._results.messages import command_of, message
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, Turns, drive

_DYING_TIME = 100_000_000
"""How long we wait for a child that has closed its stdin to exit, before we report the closing."""


class Exchange:
    """The stdin of one live run. Any thread or task may use it.

    Requests take turns, first come first served, so that each caller gets its own reply.
    """

    def __init__(self, run: Run, streams: Streams) -> None:
        self._run = run
        self._streams = streams
        self._stdout: Lines | None = None
        self._encode = run.settings.encoder(run.secrets)
        self.may_write_directly = True
        """Whether a short piece may be written directly by the calling thread. Such a write could
        overtake a signal that is still in the inbox, so ``Process.signal`` turns this off for good.
        So does making a ``writer()``, whose writes all go through the inbox."""
        self.may_be_half_written = False
        """True if the latest write to the ``writer()`` came while an exception was being handled.
        The input may then look complete although it is not. See ``InputFile``."""
        self._turns = Turns(run.engine, run.listeners)
        self._is_reply_owed = False
        """True from the start of a request until its reply has been read. If the next request finds
        it set, the earlier one was cut short, and the next line of output may be its reply."""
        self.printed_before_send = run.output.sizes()
        """How many bytes had come from each pipe at the latest ``send``. ``settle`` looks for a
        prompt only after those, since an earlier prompt has been answered."""
        self._has_had_file = False

    def close(self) -> None:
        """End the input. If it may be incomplete, stop the run and raise instead."""
        self.require_pipe("close_stdin")
        if self._run.tree.is_inherited or self._run.input.is_ended:
            return
        if self.may_be_half_written:
            self._run.input.abandon()
            drive(self._run, self.raise_closed(None))
        self._run.input.end()

    def send(
        self, data: object, timeout: Duration, who: Callable[[], Waiter]
    ) -> Steps[None] | None:
        """Write the data. If that takes a wait, return its steps. ``who`` says who is waiting."""
        self.require_pipe("send")
        length, encoded = nanoseconds("timeout", timeout), self._encode(data)
        self.printed_before_send = self._run.output.sizes()
        return None if self._write_now(encoded) else self._send(encoded, length, who())

    def _send(self, data: bytes, timeout: int | None, by: Waiter) -> Steps[None]:
        with self._streams.not_reading(by, timeout is None):
            if not (yield from self._write(data, self._run.deadline(timeout))):
                raise failed_waits.timed_out(self._run, "did not take its input", timeout)

    def request(self, line: str, duration: Duration, by: Waiter) -> Steps[str]:
        """Wait for our turn, send the line, and return the next line of stdout."""
        if "\n" in (line := of_type("line", line, str, "str").removesuffix("\n")):
            raise ValueError("line holds a line break, so it would get more than one reply")
        self.require_pipe("request")
        run, streams, timeout = self._run, self._streams, nanoseconds("timeout", duration)
        deadline = run.deadline(timeout)
        stdout = self._stdout = self._stdout or self._streams.select("stdout")[0]
        with self._turns.place() as is_my_turn:
            while not is_my_turn():
                if deadline is not None and run.engine.now() >= deadline:
                    what = "was busy with another request, and did not reply"
                    raise failed_waits.timed_out(run, what, timeout)
                yield deadline
            if self._is_reply_owed:
                raise errors.Desynchronized(
                    f"{command_of(run.view)} still owes the reply to an earlier request, which "
                    "timed out or was cancelled; start a new process"
                )
            with streams.not_reading(by, False, [stdout]), streams.only_read([stdout]):
                reply = yield from self._exchange(stdout, line, deadline)
            if reply is None:
                raise failed_waits.timed_out(run, "did not reply", timeout)
            self._is_reply_owed = False
            return reply

    def begin_writing_file(self) -> None:
        """Note that ``writer()`` is making its file, or raise if this process cannot have one."""
        self.require_pipe("writer")
        if self._has_had_file:
            raise ValueError(
                "this process has already given a writer, whose closing ends its input"
            )
        self._has_had_file, self.may_write_directly = True, False

    def require_pipe(self, operation: str) -> None:
        if not self._run.input.takes_sends:
            needed = "a process started with stdin=PIPE or pty, and no input"
            raise ValueError(f"{operation} needs {needed}")

    def _write_now(self, data: bytes) -> bool:
        return self.may_write_directly and self._run.input.write_now(data)

    def _write(
        self, data: bytes, deadline: int | None, meanwhile: Callback = do_nothing
    ) -> Steps[bool]:
        """Queue the data for the supervisor, and wait until the pipe has taken it.

        Return False if the deadline comes first, and raise if the input is closed. ``meanwhile`` is
        called each time that we wake.
        """
        run, input = self._run, self._run.input

        def is_over() -> bool:
            meanwhile()
            return input.is_closed or input.unwritten <= 0

        if input.is_ended:
            yield from self.raise_closed(deadline)
        # What an earlier send left goes first, so that the queue cannot grow without bound.
        if (yield from run.until(is_over, deadline)) and not input.is_closed:
            # Other threads may queue more after us. So we wait for the count of written bytes to
            # pass the end of our own data, and need not wait for the queue to be empty.
            end = input.queue(data)
            yield from run.until(lambda: is_over() or input.written >= end, deadline)
            if input.written >= end:
                return True
        if not input.is_closed and not run.is_done:
            return False
        return (yield from self.raise_closed(deadline))

    def raise_closed(self, deadline: int | None) -> Steps[NoReturn]:
        """Raise the error that best explains why the child takes no more input."""
        run = self._run
        if run.input.is_ended:
            raise errors.InputClosed(f"{command_of(run.view)} has had its stdin closed")
        result = yield from failed_waits.result_if_dying(run, _DYING_TIME, deadline)
        raise errors.InputClosed(message(run.view, "no longer reads its input"), result=result)

    def _exchange(self, stdout: Lines, line: str, deadline: int | None) -> Steps[str | None]:
        """Send one line and read the reply. Return None if the deadline comes first."""

        def replied() -> object:
            return next_lines([stdout]) or stdout.overflowed

        run, self._is_reply_owed = self._run, True
        skip_lines(stdout)  # What came before the question is not its answer.
        question = self._encode(line + "\n")
        # We read while we write, since a child that echoes a long line would block otherwise.
        if not (self._write_now(question) or (yield from self._write(question, deadline, replied))):
            return None
        source = stdout.source
        yield from run.until(lambda: source.buffer.end > source.place.byte, deadline)
        if (reply := stdout.take_short_line()) is not None:
            return reply
        yield from run.until(replied, deadline)
        lines = next_lines([stdout])
        if lines and not stdout.is_unterminated():
            return next(lines)
        # No whole line has come. The reply is too long, or the time is up, or stdout has ended.
        if stdout.overflowed:
            yield from failed_waits.end_for_a_long_line(run)
        if (result := (yield from run.until_result(deadline))) is None:
            return None
        # A last line with no ending is a reply only if the run succeeded. Otherwise it may be cut.
        if lines and result.ok:
            return next(lines)
        failed_waits.raise_ended(run, "replied")
