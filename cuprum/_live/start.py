"""Starts live processes: for the length of a block, or detached."""

import atexit
import threading
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Unpack

from cuprum._command.command import Target, commands_of
from cuprum._core import events
from cuprum._live import callbacks
from cuprum._live.live_run import LiveRun
from cuprum._live.process import Process
from cuprum._options.budget import Budget
from cuprum._options.options import BlockingOptions, Options, Settings
from cuprum._options.routing import route
from cuprum._options.scope import innermost
from cuprum._run.handle import RunHandle
from cuprum._run.run import refuse_async_input
from cuprum._run.waiting import Steps, not_if_cancelled

_unfinished: set[Process] = set()


def start(target: Target, /, **options: Unpack[Options]) -> "Starting":
    """Run for the length of a ``with`` or ``async with`` block, which gets a :class:`Process`.

    Leaving the block stops the tree (outcome ``STOPPED``, which is no error), and raises a failure
    or timeout that nobody has yet seen. It takes the options of :func:`run`; the result keeps the
    first and last 64 KiB of each stream unless ``keep`` says otherwise.
    """
    return Starting(target, Settings("start", options))


def detach(target: Target, /, **options: Unpack[BlockingOptions]) -> Process:
    """Start a :class:`Process` that is tied to no block and no budget.

    Only its own limits, :meth:`Process.stop` and the interpreter's exit end it.
    """
    return Starting(target, Settings("detach", options))._begin_blocking(None, detached=True)


class Starting:
    def __init__(self, target: Target, settings: Settings) -> None:
        self._commands = commands_of(target)
        self._settings = settings
        self._routes = route(settings, live=True)
        self._used = False
        self._callback_thread: callbacks.CallbackThread | None = None
        self._feeding: threading.Thread | None = None

    def __enter__(self) -> Process:
        return self._begin_blocking(innermost.get(), detached=False)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._process._block(self._leave(error))

    async def __aenter__(self) -> Process:
        await not_if_cancelled()
        process = self._create(innermost.get(), detached=False, on_event_loop=True)
        handle = process._run.handle
        try:
            await process._await(process._run.begin())
            callbacks.serve_on_event_loop(handle)
            self._feeder = handle.feeder
            if self._feeder is not None:
                await self._feeder.start_task()
        except GeneratorExit:
            raise
        except BaseException as error:
            await process._await(self._back_out(error), shielded=True)
            raise
        return process

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await self._process._await(self._leave(error), shielded=True)
        finally:
            if self._feeder is not None:
                await self._feeder.stop_task()

    def _create(self, budget: Budget | None, *, detached: bool, on_event_loop: bool) -> Process:
        if self._used:
            raise RuntimeError("what start() returns can be entered once; call start() again")
        self._used = True
        handle = RunHandle(
            self._commands,
            self._settings,
            self._routes,
            budget,
            live=True,
            on_event_loop=on_event_loop,
        )
        self._process = process = Process(LiveRun(handle, detached))
        if handle.engine.threaded:
            _unfinished.add(process)
            handle.job.listeners.append(partial(_forget_if_finished, process))
        return process

    def _begin_blocking(self, budget: Budget | None, *, detached: bool) -> Process:
        refuse_async_input(self._settings)
        process = self._create(budget, detached=detached, on_event_loop=False)
        try:
            self._begin_with_callbacks(process, detached)
        except BaseException as error:
            process._block(self._back_out(error))
            raise
        return process

    def _begin_with_callbacks(self, process: Process, detached: bool) -> None:
        handle = process._run.handle
        if not handle.engine.threaded:
            process._block(process._run.begin())
            callbacks.serve_in_simulation(handle)
            return
        # An iterable may block, and the caller may be the very one that it is waiting for.
        feeder, handle.feeder = handle.feeder, None
        process._block(process._run.begin())
        if feeder is not None:
            self._feeding = callbacks.start_thread("cuprum-input", feeder.feed_in_this_thread)
        if handle.delivery is not None or handle.job.plan.observed:
            self._callback_thread = callbacks.CallbackThread(
                handle, None if detached else process._presence
            )
        elif detached:
            callbacks.conclude_when_done(handle)

    def _back_out(self, error: BaseException) -> Steps[None]:
        """The caller will never get this process, so nobody else would stop it."""
        if self._process._run.handle.result is None:
            yield from self._leave(error)

    def _leave(self, error: BaseException | None) -> Steps[None]:
        run = self._process._run
        if run.handle.engine.orphaned:
            return
        ordinary = error is None or isinstance(error, Exception | GeneratorExit | SystemExit)
        try:
            yield from run.end(None if ordinary else error)
        finally:
            if self._callback_thread is not None:
                self._callback_thread.join()
            if self._feeding is not None:
                self._feeding.join(0.1)
        if run.error_seen or (unseen := run.handle.error()) is None:
            return
        if error is None:
            raise unseen
        error.add_note(f"Meanwhile: {unseen}")


def _forget_if_finished(process: Process) -> None:
    if process._run.handle.result is not None:
        _unfinished.discard(process)


@atexit.register
def _stop_unfinished() -> None:
    """Gracefully and all together, before the kernel would kill them."""
    processes = [each for each in tuple(_unfinished) if not each._engine.orphaned]
    for process in processes:
        process._run.handle.executor.request(events.Stopped)
    for process in processes:
        with suppress(Exception):
            process.stop_sync()
