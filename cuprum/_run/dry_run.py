"""A call that a dry run leaves out. It prints its command, and starts nothing."""

from cuprum._io.delivery import FULL_SINK_RETRY, traced
from cuprum._io.sinks import Sink
from cuprum._run.call import Call
from cuprum._run.planning import PlannedRun
from cuprum._run.recording import skipped
from cuprum._run.tracing import trace_line
from cuprum._system.engines import current_engine


class DryRun(Call):
    """All that it can wait for is room in the host's stderr."""

    def __init__(self, planned: PlannedRun) -> None:
        self.engine, self.listeners = current_engine(), []
        self._planned = planned
        self._stalled: Sink | None = None

    def begin(self) -> None:
        self._stalled = traced(trace_line(self._planned), self._planned.request.settings)

    def poll(self) -> int | None:
        if self._stalled is not None and not self._stalled.push():
            return self.engine.now() + FULL_SINK_RETRY
        self.result = self.result or skipped(self._planned, self.engine.now())
        return None

    def interrupt(self, interruption: BaseException) -> None:
        if self._stalled is not None:
            self._stalled.close()
