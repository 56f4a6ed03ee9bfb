"""A live run's beginning, reading and end, as steps that block or await alike."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

from cuprum._core import events
from cuprum._core.state import Outcome
from cuprum._io.subscription import Backlog, any_overflowed, next_chunk, next_lines
from cuprum._options.durations import spell
from cuprum._results import errors
from cuprum._results.messages import ending
from cuprum._results.result import Result
from cuprum._run.handle import RunHandle
from cuprum._run.waiting import Steps, guarded


class LiveRun:
    def __init__(self, handle: RunHandle, detached: bool) -> None:
        self.handle = handle
        self.job = job = handle.job
        self.error_seen = False
        self.backlogs = [
            Backlog(name, queue, handle.settings)
            for name, queue in zip(("stdout", "stderr"), job.backlogs, strict=True)
            if queue is not None
        ]
        self._detached = detached
        self._now = handle.engine.now

    # Beginning and ending

    def begin(self) -> Steps[None]:
        handle, job = self.handle, self.job

        def work() -> "Steps[None]":
            handle.submit()
            # No polling yet: a callback may want the Process, which its caller has not yet got.
            while job.state.stages[-1].pid is None and not job.done:
                yield None
            if job.state.stages[-1].pid is None:
                yield from handle.conclusion()

        yield from guarded(work(), handle.interrupt, handle.conclusion)
        if job.state.stages[0].pid is None or job.state.cause is Outcome.SPAWN_FAILED:
            self.checked_result()

    def wait(self, timeout: int | None) -> Steps[Result | None]:
        handle = self.handle
        try:
            yield from handle.until(lambda: False, self.deadline(timeout))
        finally:
            if self._detached and handle.result is None:
                handle.executor.request(events.WaiterLeft)
        return None if handle.result is None else self.checked_result()

    def stop(self) -> Steps[Result]:
        yield from self.end(None)
        self.error_seen = True
        assert self.handle.result is not None
        return self.handle.result

    def end(self, interruption: BaseException | None) -> Steps[None]:
        handle = self.handle

        def work() -> "Steps[None]":
            if interruption is None:
                handle.executor.request(events.Stopped)
            else:
                handle.interrupt(interruption)
            yield from handle.conclusion()

        return guarded(work(), handle.interrupt, handle.conclusion)

    def checked_result(self) -> Result:
        self.error_seen = True
        return self.handle.checked_result()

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
                    f"{self.handle.narrator.command} wrote {backlog.missed} bytes to "
                    f"{backlog.name} that were dropped because nobody was reading; "
                    "begin sooner, or pass from_now=True",
                    result=self.handle.result,
                )

    def lines(self, backlogs: Sequence[Backlog], cr: bool) -> Steps[Iterator[str] | None]:
        yield from self.handle.until(lambda: next_lines(backlogs, cr) or any_overflowed(backlogs))
        if lines := next_lines(backlogs, cr):
            return lines
        if any_overflowed(backlogs):
            yield from self.line_too_long()
        self.checked_result()
        return None

    def chunks(self, backlogs: Sequence[Backlog]) -> Steps[Iterator[bytes] | None]:
        while (yield from self.handle.until(lambda: any(each.queue for each in backlogs))):
            if (found := next_chunk(backlogs)) and found[1].data:
                return iter([found[1].data])
        self.checked_result()
        return None

    def line_too_long(self) -> Steps[NoReturn]:
        self.handle.abort(Outcome.OUTPUT_LIMIT)
        yield from self.handle.conclusion()
        assert self.handle.result is not None
        self.error_seen = True
        raise self.handle.narrator.too_much_output(self.handle.result)

    # Errors

    def ended(self, before: str) -> NoReturn:
        result = self.checked_result()
        what = f"{ending(result.returncode)} before it {before}"
        raise errors.CuprumError(self.handle.narrator.tell(what, result), result=result)

    def timed_out(self, what: str, timeout: int | None) -> errors.WaitTimedOut:
        message = f"{what} within {spell(timeout or 0)}, and is still running"
        return errors.WaitTimedOut(self.handle.narrator.tell(message))

    def deadline(self, timeout: int | None) -> int | None:
        return None if timeout is None else self._now() + timeout
