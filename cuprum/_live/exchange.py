"""Writing to a live process, and pairing requests with replies."""

from cuprum._core.state import RunPhase
from cuprum._engine.system import Callback
from cuprum._io import input
from cuprum._io.framing import Lines, next_lines
from cuprum._live.live_run import LiveRun
from cuprum._live.reading import Streams, skip_lines
from cuprum._results import errors
from cuprum._results.messages import command_of, message
from cuprum._run.waiting import Steps

_DYING_TIME = 100_000_000


class Exchange:
    """The stdin of one live run. Any thread or task may use it, and requests take turns."""

    def __init__(self, run: LiveRun, streams: Streams) -> None:
        self._run = run
        self._streams = streams
        self._feed = run.shared.feed
        self._stdout: Lines | None = None
        self._until = run.handle.until
        self._encode = run.handle.settings.encoder(run.shared.plan.secrets)
        self.writes_itself = True
        """Whether the caller's thread may write, and so get ahead of the supervisor."""
        self._turns: list[object] = []
        self._desynchronized = False

    def close(self) -> None:
        self._require_pipe("close_stdin")
        input.end(self._run.handle.handover)

    def send(self, data: object, timeout: int | None) -> Steps[None]:
        self._require_pipe("send")
        encoded, deadline = self._encode(data), self._run.deadline(timeout)
        if not self._write_now(encoded) and not (yield from self._write(encoded, deadline)):
            raise self._run.timed_out("did not take its input", timeout)

    def request(self, line: str, timeout: int | None) -> Steps[str]:
        self._require_pipe("request")
        run, deadline, turn = self._run, self._run.deadline(timeout), object()
        stdout = self._stdout = self._stdout or self._streams.select("stdout")[0]
        try:
            self._turns.append(turn)
            while self._turns[0] is not turn:
                if deadline is not None and run.now() >= deadline:
                    raise run.timed_out("was busy with another request, and did not reply", timeout)
                yield deadline
            if self._desynchronized:
                raise errors.Desynchronized(
                    f"{command_of(run.shared.plan)} still owes the reply to an earlier "
                    "request, which timed out or was cancelled; start a new process"
                )
            steps = self._exchange(stdout, line, deadline)
            if (reply := (yield from self._streams.alone([stdout], steps))) is None:
                raise run.timed_out("did not reply", timeout)
            self._desynchronized = False
            return reply
        finally:
            if turn in self._turns:
                self._turns.remove(turn)
            if self._turns:
                run.shared.notify()

    def _require_pipe(self, operation: str) -> None:
        settings, fed = self._run.handle.settings, self._run.shared.state.policy.fed
        if not fed or settings.stdin is None or settings.input is not None:
            raise ValueError(f"{operation} needs a process started with stdin=PIPE, and no input")

    def _write_now(self, data: bytes) -> bool:
        return self.writes_itself and input.write_now(self._run.handle.handover, data)

    def _write(self, data: bytes, deadline: int | None, meanwhile: Callback = bool) -> Steps[bool]:
        run, feed = self._run, self._feed

        def is_over() -> bool:
            meanwhile()
            return feed.closed or feed.is_flushed

        if feed.ended:
            raise errors.InputClosed(f"{command_of(run.shared.plan)} has had its stdin closed")
        # What an earlier send left goes first, so that the queue cannot grow without bound.
        if (yield from self._until(is_over, deadline)) and not feed.closed:
            input.put(run.handle.handover, data)
            yield from self._until(is_over, deadline)
            if feed.is_flushed:
                return True
        if not feed.closed and not run.shared.done:
            return False
        # A child that closes its input is usually dying, and that is the better thing to report.
        yield from self._until(bool, run.deadline(_DYING_TIME))
        if run.shared.state.phase is not RunPhase.RUNNING:
            yield from self._until(bool, deadline)
        if run.handle.result is not None:
            run.checked_result()
        what = message(run.shared, "no longer reads its input")
        raise errors.InputClosed(what, result=run.handle.result)

    def _exchange(self, stdout: Lines, line: str, deadline: int | None) -> Steps[str | None]:
        def replied() -> object:
            return next_lines([stdout], False) or stdout.overflowed

        run, self._desynchronized = self._run, True
        if (start := stdout.clean_end()) is None:
            skip_lines(stdout, False)  # What came before the question is not its answer.
        if not self._write_now(question := self._encode(line + "\n")):
            # Read while writing: a child that echoes a long line would block otherwise.
            if not (yield from self._write(question, deadline, replied)):
                return None
        elif start is not None:
            buffer = stdout.source.buffer
            yield from self._until(lambda: buffer.end > start, deadline)
            if (reply := stdout.take_line_at(start)) is not None:
                return reply
        yield from self._until(replied, deadline)
        lines = next_lines([stdout], False)
        if lines and not stdout.is_unterminated():
            return next(lines)
        if stdout.overflowed:
            yield from run.line_too_long()
        yield from self._until(bool, deadline)
        if run.handle.result is None:
            return None
        if lines and run.handle.result.ok:
            return next(lines)
        run.ended("replied")
