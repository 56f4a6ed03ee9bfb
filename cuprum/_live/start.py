"""Starts and ends live processes: ``start`` for the length of a block, and ``detach``.

A run that someone waits for has its sinks, callbacks and input iterable *served* by that waiter.
The caller of a live run is busy with other things, so this module arranges for them to be served
meanwhile. For ``with start`` and ``detach``, the callbacks get one thread and the iterable gets
another. For ``async with start``, tasks on the caller's event loop do that work.
"""

import atexit
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Unpack

from cuprum._command.command import Target, commands_of
from cuprum._core import requests
from cuprum._core.requests import InputProgress
from cuprum._core.state import Outcome
from cuprum._host import event_loops
from cuprum._host.threads import AsyncWakeup, in_main_thread, new_wakeup, start_thread
from cuprum._live.process import Process
from cuprum._live.reading import Streams, Waiter, this_thread, this_waiter
from cuprum._options.budget import current_budget
from cuprum._options.options import Options
from cuprum._options.settings import Settings
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.request import RunRequest
from cuprum._run.run import Run, active_runs
from cuprum._run.waiting import Steps, drive, drive_to_the_end

if TYPE_CHECKING:
    from cuprum._run.awaiting import Task

# How many seconds the end of a block waits for each of the run's threads. We cannot wait without a
# limit, since an input iterable may be blocked for good.
_CALLBACK_THREAD_EXIT, _INPUT_THREAD_EXIT = 1.0, 0.1


def start(target: Target, /, **options: Unpack[Options]) -> "Starting":
    """Start a command, and use it as a :class:`Process` inside a ``with`` or ``async with`` block.

    Leaving the block stops the process and everything that it started. The outcome is then
    ``STOPPED``, which is not an error. If the run had already failed or timed out, the block raises
    that error, unless you have already seen it.

    A process that has all its input is given time to finish. If you have closed its input, the
    block waits for it to exit. If its input came from ``input`` or from a file, the block waits for
    ``grace``, and raises an error if it then has to stop the process.

    ``start`` takes the options of :func:`run`. Unless you pass ``keep``, the result keeps the first
    and the last 64 KiB of each stream, and up to 16 MiB that nobody has read.
    """
    return Starting(plan_live_run(RunRequest(commands_of(target), Settings("start", options))))


def detach(target: Target, /, **options: Unpack[Options]) -> Process:
    """Start a :class:`Process` that belongs to no ``with`` block, and ignores any :func:`budget`.

    It runs until it finishes, it reaches its own timeout or another of its limits, you call
    :meth:`Process.stop`, or your program exits.
    """
    planned = plan_live_run(RunRequest(commands_of(target), Settings("detach", options)))
    return begin_detached(Run(planned))


def plan_live_run(request: RunRequest) -> PlannedRun:
    """Plan a live run, and refuse the options that cannot work with a ``Process``.

    A ``retry`` from an enclosing scope is ignored, and only one given in the call is an error. A
    ``dry_run`` is an error wherever it comes from, since ignoring it would start a real process.
    """
    planned = plan_run(request._replace(live=True))
    if planned.is_skipped or request.settings.given.get("retry"):
        name = "dry_run" if planned.is_skipped else "retry"
        raise ValueError(f"{name} does not work with start(), detach() or an iterator of output")
    return planned


def is_leaving_time_limited(run: Run, error: BaseException | None) -> bool:
    """Whether leaving the run's block takes a limited time. ``error`` is what ended the block.

    It does not if the caller has closed the input and left normally, since we then wait for as long
    as the process takes. Nor does it if we may have to wait for an async sink. Those waits have to
    be open to cancellation, whereas a clean-up is shielded.
    """
    waits = run.input.progress is InputProgress.CLOSED or run.user_code.may_await_output
    return error is not None or not waits


def begin_detached(run: Run, streams: Streams | None = None) -> Process:
    """Spawn a run that belongs to no block, and return its ``Process``."""
    live = LiveRun(run, streams)
    process = Process(run, live.streams, is_detached=True)
    live.begin(is_detached=True)
    return process


class LiveRun:
    """A live run, with the threads or the task that serve it while its owner is busy.

    The owner is a ``start`` block or an iterator. It calls ``begin``, and in the end ``leave``.
    """

    def __init__(self, run: Run, streams: Streams | None = None) -> None:
        self.run, self.streams = run, streams or Streams(run)
        self._threads: list[tuple[threading.Thread, float]] = []
        """Each thread, with how many seconds to wait for it at the end."""
        self._tasks: list[Task] = []

    # If the start is interrupted, the caller never gets the process, and so cannot stop it.
    # ``drive_to_the_end`` does that.

    def begin(self, *, is_detached: bool = False) -> None:
        drive_to_the_end(self.run, self._start_with_threads(is_detached))

    async def begin_async(self) -> None:
        from cuprum._run import awaiting

        def steps() -> Steps[None]:
            yield from self.run.until_spawned()
            # From here on, only the event loop's thread may run the callbacks.
            self.run.user_code.thread = threading.get_ident()
            self._tasks.append(awaiting.Task(partial(serve_on_event_loop, self.run)))

        await awaiting.drive_to_the_end(self.run, steps())

    def _start_with_threads(self, is_detached: bool) -> Steps[None]:
        run, is_real = self.run, self.run.engine.threaded
        yield from run.until_spawned()
        # The input iterable gets a thread of its own. It may block, and may be waiting for
        # something that the caller has yet to do.
        if is_real and (thread := run.user_code.feed_in_a_thread()):
            self._threads.append((thread, _INPUT_THREAD_EXIT))
        if is_real and run.user_code.is_needed_unattended:
            self._threads.append((start_callback_thread(run), _CALLBACK_THREAD_EXIT))
        elif is_detached or not is_real:
            run.conclude_later()

    def leave(self, error: BaseException | None) -> None:
        drive_to_the_end(self.run, _leave_block(self.run, self.streams, error, this_thread()))
        for thread, longest in self._threads if self.run.result is not None else ():
            # A thread cannot join itself.
            if thread.ident != threading.get_ident():
                thread.join(longest)

    async def leave_async(self, error: BaseException | None) -> None:
        from cuprum._run import awaiting

        run, tasks = self.run, self._tasks if event_loops.in_task() else ()
        steps = _leave_block(run, self.streams, error, this_waiter())
        is_limited = is_leaving_time_limited(run, error)
        await awaiting.drive_to_the_end(run, steps, tasks, shielded=is_limited)


def _leave_block(
    run: Run, streams: Streams, error: BaseException | None, leaver: Waiter
) -> Steps[None]:
    """End the run as its ``start`` block is left, and wait until its processes have gone.

    ``error`` is the exception that ended the block, if any. Without one,
    ``requests.for_end_of_block`` decides whether the process is stopped or may finish.
    """
    streams.note_end_of_block(leaver)
    if error is not None:
        run.leave(error)
        return (yield from run.until_left(error))
    # A process that was read through ``reader()`` may get a moment to finish, but is stopped at
    # once if much of its output is left unread. That rule must not apply if the output also goes to
    # a file or a sink, which wants all of it.
    is_read_as_file = streams.unread_by_file() is not None and not any(run.planned.writers)
    run.end_block(is_read_as_file=is_read_as_file and run.settings.grace is not None)

    def stop_if_unwanted() -> requests.Request | None:
        return requests.for_unread_file(run.engine.now(), streams.unread_by_file() or 0)

    # A reader that is still open must not keep the process from finishing.
    with streams.waiting_for_child(leaver, True):
        if is_read_as_file and run.input.progress is not requests.InputProgress.CLOSED:
            yield from run.until(stop_if_unwanted)
            if request := stop_if_unwanted():
                run.stop_requests.tell(request)
        yield from run.until_left(None)


class Starting:
    """The context manager that :func:`start` returns. One thread or task enters it, once."""

    _live: LiveRun

    def __init__(self, planned: PlannedRun) -> None:
        self._planned: PlannedRun | None = planned

    def __enter__(self) -> Process:
        process = self._create_run(on_event_loop=False)
        self._live.begin()
        return process

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._live.leave(error)
        self._raise_unseen(error)

    async def __aenter__(self) -> Process:
        from cuprum._run import awaiting

        planned = self._planned
        await awaiting.wait_for_turn(planned.request.settings.timeout if planned else None)
        process = self._create_run(on_event_loop=True)
        await self._live.begin_async()
        return process

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._live.leave_async(error)
        self._raise_unseen(error)

    def _create_run(self, *, on_event_loop: bool) -> Process:
        planned, self._planned = self._planned, None
        if planned is None:
            raise RuntimeError("what start() returns can be entered once; call start() again")
        # The budget that counts is the one around the block, which may be entered later.
        planned = planned.under(current_budget.get())
        run = Run(planned, on_event_loop=on_event_loop, in_main_block=in_main_thread())
        self._live = LiveRun(run)
        return Process(run, self._live.streams, is_detached=False)

    def _raise_unseen(self, error: BaseException | None) -> None:
        """Raise the run's error, if it has one that no call has yet given to the caller.

        If the block is already raising ``error``, we only add the run's error to that as a note.
        """
        run = self._live.run
        if run.is_error_seen or run.result is None or (unseen := run.error()) is None:
            return
        if error is None:
            raise unseen
        if run.result.outcome is not Outcome.STOPPED:
            error.add_note(f"Meanwhile: {unseen}")


@atexit.register
def _stop_unfinished() -> None:
    """At the interpreter's exit, stop the live runs that are left, each with its grace period.

    We ask all of them to stop before we wait for any, so that their grace periods overlap.
    """
    runs = [run for run in active_runs() if run.planned.request.live]
    for run in runs:
        # An event loop will not run again, so we must not wait for an async sink.
        run.leave(SystemExit() if run.user_code.is_awaiting else None)
    for run in runs:
        if run.on_event_loop:
            # Its event loop will not run again, so let this thread call its callbacks.
            run.user_code.thread = None
        with suppress(Exception):
            drive(run, run.until_stopped())


_HEAD_START = 100_000_000
"""The longest that the callback thread waits for the caller to get its ``Process``."""
_NO_THREAD_YET = -1
"""A value for ``UserCode.thread`` that is no thread's id, so that no thread runs the callbacks."""


def start_callback_thread(run: Run) -> threading.Thread:
    """Start the thread that runs a live run's sinks, callbacks and observers.

    The new thread races with us, since a signal handler may raise here after the thread has
    started. So we first set ``user_code.thread`` to ``_NO_THREAD_YET``, and the thread waits until
    we replace that: by its id if all went well, or by None if we were interrupted. On None the
    thread exits, and whoever waits for the run serves it. Without that wait, both could serve it at
    once.
    """
    run.user_code.thread = _NO_THREAD_YET
    try:
        thread = start_thread("cuprum-callbacks", partial(_serve_in_thread, run))
        run.user_code.thread = thread.ident
    except BaseException:  # The thread may never run, so whoever waits has to do its work.
        run.user_code.thread = None
        raise
    run.notify()
    return thread


def _serve_in_thread(run: Run) -> None:
    # We wait for ``start_callback_thread`` to confirm that this thread is wanted. Also, a callback
    # may use the variable that is about to be given the ``Process``. So we hold back until the
    # caller first waits on the process, or for ``_HEAD_START`` at most.
    wakeup, until = new_wakeup(), run.engine.now() + _HEAD_START
    while run.user_code.thread == _NO_THREAD_YET or (
        not run.is_waited_for and run.engine.now() < until
    ):
        wakeup.wait(0.001)
    # If our start was interrupted, the caller serves the run. Two threads would reorder its events.
    if run.user_code.thread is not None:
        drive(run, run.until_result())


async def serve_on_event_loop(run: Run, wakeup: AsyncWakeup) -> None:
    """The task that runs the callbacks of an ``async with`` block, until the run has its result.

    It waits on the wakeup directly, and so in real time. In a simulation, the engine's own waits
    would advance the simulated clock while the caller is busy.
    """
    run.listeners.append(wakeup.notify)
    try:
        while True:
            again = run.poll()
            if run.result is not None:
                return
            await wakeup.wait(None if again is None else (again - run.engine.now()) / 1e9)
    finally:
        if run.result is None:  # The event loop is shutting down.
            run.conclude_later()
