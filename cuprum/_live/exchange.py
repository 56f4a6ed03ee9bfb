"""Writing to a live process, and pairing requests with replies."""

from typing import NoReturn

from cuprum._core.state import RunPhase
from cuprum._host.threads import Callback, do_nothing
from cuprum._io.lines import Lines, next_lines
from cuprum._live import failed_waits
from cuprum._live.reading import Streams, Waiter, skip_lines
from cuprum._results import errors
from cuprum._results.messages import command_of, message
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, Turns, drive

_DYING_TIME = 100_000_000


class Exchange:
    """The stdin of one live run. Any thread or task may use it, and requests take turns."""

    def __init__(self, run: Run, streams: Streams) -> None:
        self._run = run
        self._streams = streams
        self._stdout: Lines | None = None
        self._encode = run.settings.encoder(run.secrets)
        self.writes_itself = True
        """Whether the caller's thread may write, and so get ahead of the supervisor."""
        self.may_be_half_written = False
        """Whether the latest input went to a ``writer`` during an exception. See ``InputFile``."""
        self._turns = Turns(run.engine, run.listeners)
        self._is_reply_owed = False
        self.printed_before_send = run.output.sizes()
        """How much each pipe had brought at the latest ``send``."""
        self._has_had_file = False

    def close(self) -> None:
        self.require_pipe("close_stdin")
        if self._run.tree.is_inherited or self._run.input.is_ended:
            return
        if self.may_be_half_written:
            self._run.input.abandon()
            drive(self._run, self.raise_closed(None))
        self._run.input.end()

    def send(self, data: object, timeout: int | None, by: Waiter) -> Steps[None]:
        self.require_pipe("send")
        encoded, deadline = self._encode(data), self._run.deadline(timeout)
        self.printed_before_send = self._run.output.sizes()
        if self._write_now(encoded):
            return
        steps = self._write(encoded, deadline)
        if not (yield from self._streams.while_not_reading(by, timeout is None, steps)):
            raise failed_waits.timed_out(self._run, "did not take its input", timeout)

    def request(self, line: str, timeout: int | None, by: Waiter) -> Steps[str]:
        self.require_pipe("request")
        run, deadline = self._run, self._run.deadline(timeout)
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
            steps = self._streams.alone([stdout], self._exchange(stdout, line, deadline))
            reply = yield from self._streams.while_not_reading(by, False, steps, [stdout])
            if reply is None:
                raise failed_waits.timed_out(run, "did not reply", timeout)
            self._is_reply_owed = False
            return reply

    def begin_writing_file(self) -> None:
        self.require_pipe("writer")
        if self._has_had_file:
            raise ValueError(
                "this process has already given a writer, whose closing ends its input"
            )
        self._has_had_file, self.writes_itself = True, False

    def require_pipe(self, operation: str) -> None:
        if not self._run.input.takes_sends:
            raise ValueError(
                f"{operation} needs a process started with stdin=PIPE or pty, and no input"
            )

    def _write_now(self, data: bytes) -> bool:
        return self.writes_itself and self._run.input.write_now(data)

    def _write(
        self, data: bytes, deadline: int | None, meanwhile: Callback = do_nothing
    ) -> Steps[bool]:
        """Have the supervisor write it. False if the deadline came first."""
        run, input = self._run, self._run.input

        def is_over() -> bool:
            meanwhile()
            return input.is_closed or input.unwritten <= 0

        if input.is_ended:
            yield from self.raise_closed(deadline)
        # What an earlier send left goes first, so that the queue cannot grow without bound.
        if (yield from run.until(is_over, deadline)) and not input.is_closed:
            end = input.queue(data)
            yield from run.until(lambda: is_over() or input.written >= end, deadline)
            if input.written >= end:
                return True
        if not input.is_closed and not run.is_done:
            return False
        return (yield from self.raise_closed(deadline))

    def raise_closed(self, deadline: int | None) -> Steps[NoReturn]:
        run = self._run
        if run.input.is_ended:
            raise errors.InputClosed(f"{command_of(run.view)} has had its stdin closed")
        # A child that closes its input is usually dying, and that is the better thing to report.
        yield from run.until_result(run.deadline(_DYING_TIME))
        if run.state.phase is not RunPhase.RUNNING:
            yield from run.until_result(deadline)
        if run.result is not None:
            run.checked_result()
        raise errors.InputClosed(message(run.view, "no longer reads its input"), result=run.result)

    def _exchange(self, stdout: Lines, line: str, deadline: int | None) -> Steps[str | None]:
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
        if stdout.overflowed:
            yield from failed_waits.end_for_a_long_line(run)
        if (result := (yield from run.until_result(deadline))) is None:
            return None
        if lines and result.ok:
            return next(lines)
        failed_waits.raise_ended(run, "replied")
