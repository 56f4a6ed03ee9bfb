"""Runs a call of ``cuprum.subprocess``, which is over only when its pipes are."""

from cuprum._core import events
from cuprum._core.state import PipePhase, RunPhase
from cuprum._engine.executor import Executor


class StandardExecutor(Executor):
    """Reports the stage's exit only once its pipes have ended. For the supervisor's thread.

    That is the order of ``Popen.communicate``. While a background job holds a pipe, the reducer
    still sees a running stage, so the call waits for the job, and a timeout ends the whole tree.
    The stage is reaped as usual, and so is never signalled after its exit.
    """

    _exit: events.Exited | None = None
    _exited_unsignalled = False

    def _emit(self, event: events.Event) -> None:
        if isinstance(event, events.Exited) and self._is_communicating():
            self._exit, self._exited_unsignalled = event, True
            return
        if isinstance(event, events.Searched) and event.found and self._exited_unsignalled:
            # No signal reached the stage's group, so each member needs one of its own.
            event = event._replace(found=tuple(each._replace(stage=None) for each in event.found))
        super()._emit(event)
        if self._exit is not None and not self._is_communicating():
            held, self._exit = self._exit, None
            super()._emit(held._replace(now=self.loop.system.now()))

    def _is_communicating(self) -> bool:
        state = self.run.state
        pipes = (*state.outputs, *state.write_ends)
        return state.phase is RunPhase.RUNNING and PipePhase.OPEN in pipes
