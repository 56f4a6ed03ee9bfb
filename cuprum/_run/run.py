"""Run a command or a pipeline to its end."""

from typing import Unpack

from cuprum._command.command import Target, commands_of
from cuprum._options.budget import innermost
from cuprum._options.options import BlockingOptions, Options
from cuprum._options.routing import route
from cuprum._options.settings import Settings
from cuprum._results.result import Result
from cuprum._run.attempts import Attempts
from cuprum._run.waiting import drive_to_the_end


async def run(target: Target, /, **options: Unpack[Options]) -> Result:
    """Run a command, a pipeline or a list of arguments, on asyncio, uvloop or trio.

    It returns by ``timeout + grace + drain``, whatever the children do. If the task is cancelled,
    the tree is dead and reaped before the cancellation propagates.
    """
    from cuprum._run import awaiting

    commands, settings = commands_of(target), Settings("run", options)
    routes = route(commands, settings, live=False)
    await awaiting.checkpoint_if_cancelled()
    return await finish(Attempts(commands, settings, routes, innermost.get(), on_event_loop=True))


async def finish(attempts: Attempts) -> Result:
    from cuprum._run import awaiting

    tasks, feeder = [], None if attempts.handle is None else attempts.handle.feeder
    try:
        if feeder is not None and feeder.is_async:
            tasks.append(awaiting.Task(feeder.feed_in_this_task))
        await awaiting.drive_to_the_end(attempts, attempts.whole_run(), tasks)
    finally:
        for task in tasks:
            task.cancel()
    return attempts.checked_result()


def run_sync(target: Target, /, **options: Unpack[BlockingOptions]) -> Result:
    """:func:`run`, blocking. It works in any thread, and inside a running event loop."""
    commands, settings = commands_of(target), Settings("run_sync", options)
    settings.refuse_async_input()
    attempts = Attempts(commands, settings, route(commands, settings, live=False), innermost.get())
    drive_to_the_end(attempts, attempts.whole_run())
    return attempts.checked_result()
