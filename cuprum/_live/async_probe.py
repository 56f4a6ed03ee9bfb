"""The async ``Process.ready``, which awaits its ``probe`` if need be.

This module needs anyio, which blocking programs should not have to load. So it is imported only by
the first async call of ``ready``.
"""

import re
from contextlib import suppress
from inspect import isawaitable

from cuprum._host import event_loops
from cuprum._live.readiness import Readiness
from cuprum._run.awaiting import drive, identity, move_on_after


async def until_ready(readiness: Readiness) -> re.Match[str] | None:
    with readiness.streams.waiting_for_child(identity(), readiness.deadline is None):
        match = await drive(readiness.run, readiness.begin())
        while not await _passes_probe(readiness):
            await drive(readiness.run, readiness.pause())
    return match


async def _passes_probe(readiness: Readiness) -> bool:
    """Try the probe once. If it hangs, it is cancelled at the deadline, or when the run ends."""
    run, deadline, schedule = readiness.run, readiness.deadline, event_loops.scheduler()

    def cancel_if_over() -> None:
        """The supervisor's thread calls this, so it has to ask the event loop to do the cancel."""
        if run.is_done:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                schedule(scope.cancel)

    with move_on_after(None if deadline is None else (deadline - run.engine.now()) / 1e9) as scope:
        run.listeners.append(cancel_if_over)
        try:
            # This races with the supervisor, which marks the run as done and then calls the
            # listeners. We listen first and then check, so at least one of us sees the other. In
            # the other order, the run could end in between, and the probe would go on.
            cancel_if_over()
            with readiness.excusing_refusals():
                return bool(await answer if isawaitable(answer := readiness.probe()) else answer)
        finally:
            run.listeners.remove(cancel_if_over)
    return False
