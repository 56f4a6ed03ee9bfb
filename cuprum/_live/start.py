"""Starts live processes: for the length of a block, or detached."""

import atexit
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Unpack

from cuprum._command.command import Target, commands_of
from cuprum._host import event_loops
from cuprum._host.threads import start_thread
from cuprum._host.unskippable import unskippable
from cuprum._live import callbacks
from cuprum._live.live_run import LiveRun
from cuprum._live.process import Process
from cuprum._options.budget import Budget, innermost
from cuprum._options.options import BlockingOptions, Options
from cuprum._options.routing import route
from cuprum._options.settings import Settings
from cuprum._run.handle import RunHandle
from cuprum._run.tracing import is_skipped
from cuprum._run.waiting import Steps, drive, drive_to_the_end

if TYPE_CHECKING:
    from cuprum._run.awaiting import Task

_unfinished: set[RunHandle] = set()


def start(target: Target, /, **options: Unpack[Options]) -> "Starting":
    """Run for the length of a ``with`` or ``async with`` block, which gets a :class:`Process`.

    Leaving the block stops the tree (outcome ``STOPPED``, which is no error), and raises a failure
    or timeout that nobody has yet seen. A process that has had all its input first gets ``grace``
    to end by itself, and the block raises if stopping it loses a file.

    It takes the options of :func:`run`. Unless ``keep`` says otherwise, the result keeps the first
    and last 64 KiB of each stream, and up to 16 MiB that nobody has read.
    """
    return Starting(target, Settings("start", options))


def detach(target: Target, /, **options: Unpack[BlockingOptions]) -> Process:
    """Start a :class:`Process` that is tied to no block and no budget.

    Only its own limits, :meth:`Process.stop` and the interpreter's exit end it.
    """
    return Starting(target, Settings("detach", options))._enter(None, detached=True)


class Starting:
    """What :func:`start` returns. One thread or task enters it, once."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self._commands = commands_of(target)
        self._settings = settings
        self._routes = route(self._commands, settings, live=True)
        settings.refuse_for_live_run(is_skipped(self._commands, settings, self._routes))
        self._run: LiveRun | None = None
        self._exit: object = None
        self._callbacks: callbacks.CallbackThread | None = None
        self._feeding: threading.Thread | None = None
        self._tasks: list[Task] = []

    def __enter__(self) -> Process:
        return self._enter(innermost.get(), detached=False)

    @unskippable
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(error, is_clean=error is None)
        self._raise_unseen(error)

    async def __aenter__(self) -> Process:
        from cuprum._run import awaiting

        await awaiting.checkpoint_if_cancelled()
        process = self._create(innermost.get(), detached=False, on_event_loop=True)
        handle = process._run.handle
        try:
            await awaiting.drive_to_the_end(handle, process._run.begin())
            handle.home = threading.get_ident()
            self._tasks.append(awaiting.Task(partial(callbacks.serve_on_event_loop, handle)))
            if handle.feeder is not None and handle.feeder.is_async:
                self._tasks.append(awaiting.Task(handle.feeder.feed_in_this_task))
            return process
        except GeneratorExit:
            raise
        except BaseException as error:
            ending = process._run.ending(error)
            await awaiting.drive_to_the_end(handle, ending, self._tasks, shielded=True)
            raise

    @unskippable
    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        from cuprum._run import awaiting

        assert self._run is not None
        run = self._run

        def steps() -> Steps[None]:
            yield from self._ending(error, is_clean=error is None)
            self._raise_unseen(error)

        # Not a coroutine itself, so that all up to the driver's own ``try`` is guarded.
        try:
            tasks = self._tasks if event_loops.in_task() else ()
            self._exit = None
            return awaiting.drive_to_the_end(run.handle, steps(), tasks, shielded=True)
        except BaseException:
            self._back_out(error)
            raise

    @property
    def _is_entered(self) -> bool:
        return self._run is not None

    def _create(self, budget: Budget | None, *, detached: bool, on_event_loop: bool) -> Process:
        if self._run is not None:
            raise RuntimeError("what start() returns can be entered once; call start() again")
        run = self._commands, self._settings, self._routes, budget
        handle = RunHandle(*run, live=True, on_event_loop=on_event_loop)
        self._run = LiveRun(handle, detached)
        if handle.engine.threaded:
            handle.listeners.append(partial(_track, handle))
        in_main_thread = threading.current_thread() is threading.main_thread()
        handle.run.is_in_main_block = in_main_thread and not detached
        self._process = Process(self._run)
        return self._process

    def _ending(self, error: BaseException | None, is_clean: bool) -> Steps[None]:
        """A reader that is still open must not keep a process from winding down."""
        assert self._run is not None
        steps = self._run.ending(error, is_clean)
        if not is_clean:
            return steps
        return self._process._streams.while_not_reading((threading.get_ident(), None), True, steps)

    def _enter(self, budget: Budget | None, *, detached: bool) -> Process:
        self._settings.refuse_async_input()
        process = self._create(budget, detached=detached, on_event_loop=False)
        handle = process._run.handle
        try:
            feeder = handle.feeder
            if handle.engine.threaded:
                # An iterable may block, and the caller may be the very one that it waits for.
                handle.feeder = None
            drive_to_the_end(handle, process._run.begin())
            if handle.engine.threaded and feeder is not None:
                self._feeding = start_thread("cuprum-input", feeder.feed_in_this_thread)
            if handle.engine.threaded and handle.needs_a_home:
                self._callbacks = callbacks.CallbackThread(handle)
                self._callbacks.start()
            elif detached or not handle.engine.threaded:
                handle.conclude_later()
            return process
        except BaseException as error:
            self._back_out(error)
            raise

    def _back_out(self, error: BaseException | None) -> None:
        """The caller will never get this process, or never stop it."""
        if self._callbacks is not None:
            self._callbacks.move_in(threading.get_ident())
        if self._run is not None:
            self._leave(error)

    def _leave(self, error: BaseException | None, is_clean: bool = False) -> None:
        assert self._run is not None
        handle = self._run.handle
        drive_to_the_end(handle, self._ending(error, is_clean))
        self._exit = None
        for task in self._tasks:
            task.cancel()
        threads = {self._callbacks and self._callbacks.thread: 1, self._feeding: 0.1}
        for thread, patience in threads.items():
            if thread and handle.result is not None and thread.ident != threading.get_ident():
                thread.join(patience)

    def _raise_unseen(self, error: BaseException | None) -> None:
        assert self._run is not None
        handle = self._run.handle
        if self._run.error_seen or handle.result is None:
            return
        if (unseen := handle.error() or (handle.lost_output() if error is None else None)) is None:
            return
        if error is None:
            raise unseen
        error.add_note(f"Meanwhile: {unseen}")


def _track(handle: RunHandle) -> None:
    """A listener, so it is first called as the run starts, and last when it has its result."""
    _unfinished.add(handle)
    if handle.result is not None:
        _unfinished.discard(handle)


@atexit.register
def _stop_unfinished() -> None:
    """Gracefully and all together, before they would be killed."""
    handles = [each for each in _unfinished.copy() if not each.handover.is_inherited]
    for handle in handles:
        handle.leave(None)
    for handle in handles:
        if handle.is_on_event_loop:
            handle.home = None  # Its loop will not run again.
        with suppress(Exception):
            drive(handle, handle.conclusion())
