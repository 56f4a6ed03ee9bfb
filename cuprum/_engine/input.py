"""Our write ends: the feed of the first stage, and the joints that we hold open."""

from collections.abc import Callable

from cuprum._core import events
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import System


class WriteEnds:
    def __init__(
        self,
        system: System,
        job: SharedRun,
        ends: dict[int, int],
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._system = system
        self._job = job
        self._ends = dict(ends)
        self._emit = emit
        self._fail = fail
        self._watched = False

    def open_indices(self) -> list[int]:
        return list(self._ends)

    def close(self, index: int) -> None:
        end = self._ends.pop(index)
        try:
            if index == 0 and self._job.feed is not None:
                self._job.feed.close()
                self._job.notify()
                self._unwatch(end)
        finally:
            self._system.close_end(end)

    def feed(self) -> None:
        feed = self._job.feed
        if feed is None or 0 not in self._ends:
            return
        end = self._ends[0]
        try:
            if (piece := feed.next_piece()) is not None:
                feed.consume(self._system.write(end, piece))
                if feed.has_room and (self._job.plan.live or not feed.ended):
                    self._job.notify()
            # In this order: the caller's side puts its last piece, and then ends the feed.
            if feed.ended and feed.next_piece() is None:
                self._emit(events.InputEnded(self._system.now()))
            elif feed.park():
                self._unwatch(end)
            elif not self._watched:
                self._system.watch(end, self.feed, True)
                self._watched = True
        except BrokenPipeError:
            self._emit(events.InputEnded(self._system.now()))
        except Exception as error:
            self._fail(error)

    def _unwatch(self, end: int) -> None:
        if self._watched:
            self._watched = False
            self._system.unwatch(end)
