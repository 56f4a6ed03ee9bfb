"""Writes a run's input to its first stage, without blocking."""

from collections.abc import Callable
from itertools import repeat, starmap

from cuprum._core import events
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Data, System

_MOST_PIECES = 8192


class Input:
    """Empties one run's feed into its pipe. For the supervisor's thread."""

    def __init__(
        self,
        system: System,
        run: SharedRun,
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._system = system
        self._run = run
        self._feed = run.feed
        self._end = run.launch.write_ends[0]
        self._emit = emit
        self._fail = fail
        self._unwritten: Data = b""
        self._watched = False

    def write(self) -> None:
        feed = self._feed
        if feed.closed:
            return
        try:
            if feed.pieces or self._unwritten:
                self._write_some()
            # The caller's side tells us of a piece only if it sees ``idle``, so set that first.
            # And it puts its last piece before it ends the feed, so read ``ended`` first.
            feed.idle, ended = not self._unwritten, feed.ended
            # A feeder adds pieces without a word until it hears from us, so look after telling it.
            if feed.has_room and (self._run.live or not ended):
                self._run.notify()
            if ended and feed.is_flushed:
                self._emit(events.InputEnded(self._system.now()))
            else:
                self._set_watched(not feed.is_flushed)
        except BrokenPipeError:
            self._emit(events.InputEnded(self._system.now()))
        except Exception as error:
            self._fail(error)

    def stop(self) -> None:
        self._feed.closed = True
        self._run.notify()
        self._set_watched(False)

    def _write_some(self) -> None:
        feed, pieces = self._feed, self._feed.pieces
        if not self._unwritten:
            # No Python code runs for each piece, and a lone one is not copied.
            calls = repeat((), min(len(pieces), _MOST_PIECES))
            if self._run.signals or self._run.terminal_sizes:
                return  # They may have been asked for before these pieces, so they go first.
            feed.idle = False
            self._unwritten = b"".join(starmap(pieces.popleft, calls))
        count = self._system.write(self._end, self._unwritten)
        self._unwritten = memoryview(self._unwritten)[count:]
        feed.written += count

    def _set_watched(self, wanted: bool) -> None:
        if wanted and not self._watched:
            self._system.watch(self._end, self.write, True)
            self._watched = True
        elif not wanted and self._watched:
            self._watched = False
            self._system.unwatch(self._end)
