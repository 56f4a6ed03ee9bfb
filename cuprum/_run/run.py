"""Run a command or a pipeline to its end."""

from collections.abc import AsyncIterable, Iterable
from typing import Unpack

from cuprum._command.command import Target, commands_of
from cuprum._options.options import BlockingOptions, Options, Settings
from cuprum._options.routing import route
from cuprum._options.scope import innermost
from cuprum._results.result import Result
from cuprum._run.handle import RunHandle
from cuprum._run.waiting import drive, drive_async, not_if_cancelled


async def run(target: Target, /, **options: Unpack[Options]) -> Result:
    """Run a command, a pipeline or a list of arguments, on asyncio, uvloop or trio.

    It returns by ``timeout + grace + drain``, whatever the children do. If the task is cancelled,
    the tree is dead and reaped before the cancellation propagates.
    """
    commands, settings = commands_of(target), Settings("run", options)
    routes = route(settings, live=False)
    await not_if_cancelled()
    handle = RunHandle(commands, settings, routes, innermost.get(), on_event_loop=True)
    feeder = handle.feeder
    if feeder is not None:
        await feeder.start_task()
    try:
        await drive_async(handle.engine, handle.job.listeners, handle.run())
    finally:
        if feeder is not None:
            await feeder.stop_task()
    return handle.checked_result()


def run_sync(target: Target, /, **options: Unpack[BlockingOptions]) -> Result:
    """:func:`run`, blocking. It works in any thread, and inside a running event loop."""
    commands, settings = commands_of(target), Settings("run_sync", options)
    refuse_async_input(settings)
    handle = RunHandle(commands, settings, route(settings, live=False), innermost.get())
    drive(handle.engine, handle.job.listeners, handle.run())
    return handle.checked_result()


def refuse_async_input(settings: Settings) -> None:
    source = settings.input
    if (
        source is not None
        and isinstance(source, AsyncIterable)
        and not isinstance(source, Iterable)
    ):
        raise TypeError("an async iterable as input needs `await run` or `async with start`")
