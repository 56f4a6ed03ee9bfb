"""``iter_lines`` and ``iter_bytes``: a ``Reader`` that owns its run.

It does what a generator would do around ``with start(...)``. But it is no generator, since it has
to work both ways, and an async generator that is dropped cannot be relied on to clean up.
"""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TypeVar, Unpack

from cuprum._command.command import Target, commands_of
from cuprum._io.lines import LineStyle, take_lines
from cuprum._live.reader import Reader, Take, take_chunk
from cuprum._live.reading import this_thread
from cuprum._live.start import LiveRun, plan_live_run
from cuprum._options.budget import current_budget
from cuprum._options.checks import flag
from cuprum._options.options import Options
from cuprum._options.routing import routes_for
from cuprum._options.settings import Settings
from cuprum._run.planning import PlannedRun
from cuprum._run.request import RunRequest
from cuprum._run.run import Run
from cuprum._run.waiting import drive_to_the_end

_T = TypeVar("_T")


def iter_lines(
    target: Target, /, *, keepends: bool = False, **options: Unpack[Options]
) -> Reader[str]:
    """Iterate over the lines of a command's stdout as they come, with ``for`` or ``async for``.

    The command starts when you ask for the first line, and is made to wait if you read slowly. If
    the run fails, the iterator raises the run's error instead of ending. cuprum stops the command
    and its descendants if you close the iterator, drop it, or cancel the task that is waiting on
    it.

    Lines come without their line endings, unless you pass ``keepends=True``. The options are those
    of :func:`start`.
    """
    take = partial(take_lines, LineStyle(keepends=flag("keepends", keepends)))
    return _OwningReader("iter_lines", target, options, take)


def iter_bytes(target: Target, /, **options: Unpack[Options]) -> Reader[bytes]:
    """Like :func:`iter_lines`, but yield the exact bytes of stdout, in chunks as they arrive."""
    return _OwningReader("iter_bytes", target, options, take_chunk)


class _OwningReader(Reader[_T]):
    """It becomes an ordinary ``Reader`` at the first fetch, when there is a run to read."""

    _live: LiveRun | None = None
    _planned: PlannedRun | None = None
    """The run to start at the first fetch. It is None once we have started it, or been closed."""

    def __init__(
        self, caller: str, target: Target, options: Mapping[str, object], take: Take[_T]
    ) -> None:
        settings = Settings(caller, options)
        # The routes are those of an ordinary run, which refuse ``stdin=PIPE``: nobody could send.
        routes, budget = routes_for(settings), current_budget.get()
        if routes.stdout.direct is not None:
            raise ValueError(f"{caller}() reads stdout; to save it too, use stdout=[path, CAPTURE]")
        request = RunRequest(commands_of(target), settings, budget, routes=routes)
        self._planned, self._take = plan_live_run(request), take

    def close(self) -> None:
        self._planned = None
        super().close()
        if (live := self._live) is None or live.run.result is not None:
            return
        # We must not block an event loop. The run's own task there sees it to its end.
        (live.run if live.run.on_event_loop else live).leave(GeneratorExit())

    async def aclose(self) -> None:
        self._planned = None
        super().close()
        if self._live is not None:
            await self._live.leave_async(GeneratorExit())

    # ``drive_to_the_end`` stops the tree if the wait for a batch is interrupted.

    def _fetch(self) -> Iterator[_T] | None:
        if self._planned is not None:
            self._create_run(self._planned, on_event_loop=False).begin()
        if self._live is None:
            return None
        return drive_to_the_end(self._run, self._next_batch(this_thread()))

    async def _fetch_async(self) -> Iterator[_T] | None:
        from cuprum._run import awaiting

        if self._planned is not None:
            await awaiting.wait_for_turn(self._planned.request.settings.timeout)
        if self._planned is not None:  # We may have been closed meanwhile.
            await self._create_run(self._planned, on_event_loop=True).begin_async()
        if self._live is None:
            return None
        return await awaiting.drive_to_the_end(self._run, self._next_batch(awaiting.identity()))

    def _create_run(self, planned: PlannedRun, *, on_event_loop: bool) -> LiveRun:
        planned = planned.under(planned.request.budget or current_budget.get())
        run = Run(planned, on_event_loop=on_event_loop)
        self._live = live = LiveRun(run)
        self._planned = None
        stdout = live.streams.select("stdout")
        super().__init__(run, live.streams, stdout, self._take)
        # Nobody can read stderr, so none of it need wait. The result still keeps its two ends.
        for pipe in set(live.streams.pipes) - set(stdout):
            pipe.source.skip_to(sys.maxsize)
        if run.input.takes_sends:  # It is a pseudo-terminal that nobody can type into.
            run.input.end()
        return live
