"""Enters and leaves the block of ``Via.connect``.

Entering runs a command that does nothing, which leaves the first connection in the block's pool. So
a failure, a timeout or an interruption while connecting is handled as in any other run.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from cuprum._command.command import shell
from cuprum._command.via import Via, pool_of
from cuprum._host import event_loops
from cuprum._options.budget import current_budget
from cuprum._options.following import context_outside_blocks
from cuprum._options.settings import Settings
from cuprum._remote.pool import Pool
from cuprum._run.api import complete, new_invocation
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.request import RunRequest
from cuprum._system.engines import current_engine


@contextmanager
def _first_run(via: Via) -> Iterator[PlannedRun | None]:
    """Plan the run that connects. A dry run and a simulation have none.

    It is our own run, so observers, ``trace`` and ``allow`` do not see it, and it needs no ``cwd``
    to exist yet. Of the blocks around it, only the time limits and ``retry`` apply.
    """
    if (pool := pool_of(via)) is None:
        raise TypeError("a Via is not a block; write `with via.connect() as connected`")
    pool.is_open = True
    around = Settings("connect", {"via": via})
    settings = context_outside_blocks().run(Settings, "connect", {"via": via})
    vars(settings).update(timeout=around.timeout, retry=around.retry)
    request = RunRequest((shell("exit"),), settings, current_budget.get())
    try:
        yield None if around.dry_run or not current_engine().threaded else plan_run(request)
    except BaseException:  # It may come just after the run has left its connection in the pool.
        pool.close()
        raise


def open_sync(via: Via) -> None:
    with _first_run(via) as planned:
        if planned:
            complete(new_invocation(planned))


async def open_async(via: Via) -> None:
    from cuprum._run import awaiting

    with _first_run(via) as planned:
        if planned:
            await awaiting.complete(new_invocation(planned, on_event_loop=True))


async def close_async(pool: Pool) -> None:
    import anyio

    # We cannot await if the coroutine is being garbage-collected, or in a forked child.
    if not event_loops.in_task():
        return pool.close()
    with anyio.CancelScope(shield=True), closing(pool.closing()) as pauses:
        for pause in pauses:
            await anyio.sleep(pause)
