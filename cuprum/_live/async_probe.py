"""Awaits a probe of ``ready``. It needs anyio, so the first async call imports it."""

from contextlib import suppress
from inspect import isawaitable

from cuprum._host import event_loops
from cuprum._live.readiness import Readiness
from cuprum._run.awaiting import move_on_after


async def passes_probe(readiness: Readiness) -> bool:
    """A probe that hangs is cancelled at the deadline, or when the run ends."""
    if not isawaitable(answer := readiness.try_probe()):
        return bool(answer)
    run, deadline, schedule = readiness.run, readiness.deadline, event_loops.scheduler()

    def cancel_if_over() -> None:
        if run.is_done:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                schedule(scope.cancel)

    with move_on_after(None if deadline is None else (deadline - run.engine.now()) / 1e9) as scope:
        try:
            run.listeners.append(cancel_if_over)
            cancel_if_over()
            return bool(await answer)
        except OSError as error:
            readiness.note_refusal(error)
        finally:
            if cancel_if_over in run.listeners:
                run.listeners.remove(cancel_if_over)
    return False
