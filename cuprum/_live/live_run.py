"""A live run's beginning and end, as steps that block or await alike."""

import re
from itertools import chain, repeat
from typing import NoReturn

from cuprum._command.display import escape
from cuprum._command.secrets import mask
from cuprum._core import events, requests
from cuprum._core.state import Outcome
from cuprum._host import event_loops, native
from cuprum._host.wakeup import LockWakeup
from cuprum._results import errors
from cuprum._results.excerpt import Kept, excerpt
from cuprum._results.failures import too_much_output
from cuprum._results.messages import ending, message, seconds
from cuprum._results.result import Result
from cuprum._run.handle import RunHandle
from cuprum._run.waiting import Steps
from cuprum._system.engines import supervisor_threads

_QUOTED_CHARACTERS = 2000
_QUOTED_LINES = 10


class LiveRun:
    """What the parts of one ``Process`` share. Any thread or task may wait on it."""

    def __init__(self, handle: RunHandle, detached: bool) -> None:
        self.handle = handle
        self.shared = handle.run
        self.now = handle.engine.now
        self.error_seen = False
        """Whether the caller has had the run's error, so that leaving need not raise it."""
        self._detached = detached

    def begin(self) -> Steps[None]:
        """No callback runs yet: it may want the Process, which its caller has not yet got."""
        handle, run = self.handle, self.shared
        handle.submit()
        while run.state.stages[-1].pid is None and not run.done:
            yield None if run.launch.over else handle.handover.advance_launch()
        if run.state.stages[-1].pid is None:
            yield from handle.until(bool)
        if run.state.stages[0].pid is None or run.state.cause is Outcome.SPAWN_FAILED:
            self.checked_result()

    def wait(self, timeout: int | None) -> Steps[Result | None]:
        handle = self.handle
        try:
            yield from handle.until(bool, self.deadline(timeout))
        finally:
            if self._detached and handle.result is None and not self.shared.state.waiter_left:
                handle.handover.tell(events.WaiterLeft(self.now()))
        return None if handle.result is None else self.checked_result()

    def poll(self) -> Result | None:
        self.catch_up()
        self.handle.is_waited_for = True
        self.handle.poll()
        if (result := self.handle.result) is not None:
            self.error_seen = True
        return result

    def catch_up(self) -> None:
        """A simulated world moves only in a wait, so give it one that takes no time."""
        if not self.handle.engine.threaded:
            self.handle.engine.wait(LockWakeup(), self.now())

    def stop(self) -> Steps[Result]:
        self.handle.leave(None)
        yield from self.handle.until(bool)
        self.error_seen = True
        assert self.handle.result is not None
        return self.handle.result

    def ending(self, error: BaseException | None, is_clean: bool = False) -> Steps[None]:
        """The block that owns it is being left. Unlike ``stop``, it waits only if it can."""
        handle = self.handle
        handle.leave(error, is_clean)
        # In a finalizer, the supervisor must not wait, and a closing coroutine cannot.
        closing = handle.is_on_event_loop and isinstance(error, GeneratorExit)
        if native.thread.get_ident() in supervisor_threads() or (
            closing and not event_loops.in_task()
        ):
            handle.conclude_later()
        elif not handle.handover.is_inherited:
            yield from handle.conclusion()

    def lost_output(self) -> BaseException | None:
        return None if self.error_seen or self.handle.result is None else self.handle.lost_output()

    def checked_result(self) -> Result:
        self.error_seen = True
        return self.handle.checked_result()

    def deadline(self, timeout: int | None) -> int | None:
        return None if timeout is None else self.now() + timeout

    # Errors

    def line_too_long(self) -> Steps[NoReturn]:
        self.handle.handover.tell(requests.for_too_much_output(self.now()))
        yield from self.handle.until(bool)
        assert self.handle.result is not None
        self.error_seen = True
        raise too_much_output(self.shared, self.handle.result)

    def ended(self, before: str) -> NoReturn:
        result = self.checked_result()
        what = f"{ending(result.returncode)} before it {before}"
        raise errors.OutputEnded(message(self.shared, what, result), result=result)

    def timed_out(
        self, what: str, timeout: int | None, *, quote_stdout: bool = False
    ) -> errors.WaitTimedOut:
        what = f"{what} within {seconds(timeout or 0)}, and is still running"
        quote = self.quoted_stdout() if quote_stdout else ""
        return errors.WaitTimedOut(message(self.shared, what) + quote)

    def quoted_stdout(self) -> str:
        """Its last lines, unless stderr goes there too: a message then quotes them anyway.

        Escape sequences are spelt out, since they may be why a pattern did not match.
        """
        plan, pipes = self.shared.plan, []
        if plan.is_merged:
            return ""
        for output, capture in zip(plan.outputs, self.shared.captures, strict=True):
            if output.stream == "stdout":
                head, tail = capture.ends()
                pipes.append(Kept(head + tail, len(head), capture.dropped))
        text = excerpt(pipes, _QUOTED_CHARACTERS, plan.codec[0], frozenset(plan.secrets), clean=str)
        lines = text.removesuffix("\n").split("\n")[-_QUOTED_LINES:] if text else []
        labels = chain(["stdout"], repeat(""))
        return "".join(f"\n  {next(labels):6} | {escape(line)}" for line in lines)

    def shown(self, pattern: str | bytes | re.Pattern[str]) -> str:
        """What the caller was waiting for, safe to print."""
        secrets = frozenset(self.shared.plan.secrets)
        if isinstance(pattern, re.Pattern):
            return f"a match of {self.shown(pattern.pattern)}"
        if isinstance(pattern, bytes):
            text = pattern.decode(errors="surrogateescape")
            return repr(mask(text, secrets).encode(errors="surrogateescape"))
        return repr(mask(pattern, secrets))
