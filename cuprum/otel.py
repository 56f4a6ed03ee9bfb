"""OpenTelemetry spans for runs, by the semantic conventions for CLI programs."""

import os
import time

from cuprum._core.state import Outcome
from cuprum._results.events import Event, Exited, Finished, Signalled, Started
from cuprum._results.result import Result
from cuprum._system.engines import current_engine

try:
    from opentelemetry import trace
except ImportError:
    raise ImportError("cuprum.otel needs OpenTelemetry: pip install opentelemetry-api") from None

__all__ = ["SpanObserver"]


class SpanObserver:
    """An observer that records an OpenTelemetry client span for each stage.

    Pass one to :func:`~cuprum.scope` as ``observe``. A command's arguments may hold a password that
    nobody wrapped in a :class:`~cuprum.Secret`, so they are recorded only with
    ``record_args=True``.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, record_args: bool = False
    ) -> None:
        self._tracer = trace.get_tracer("cuprum", tracer_provider=tracer_provider)
        self._record_args = record_args
        self._spans: dict[tuple[str, int | None], trace.Span] = {}
        """The open spans, by run id and stage. Runs on different threads may share an observer
        without a lock, since each run touches only the keys that have its own id."""
        self._exits: dict[tuple[str, int], float] = {}
        """When each stage exited, which becomes the end time of its span once the run finishes."""

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            span = self._start(event.run_id, event.argv, event.time)
            span.set_attribute("process.pid", event.pid)
            self._spans[event.run_id, event.stage] = span
        elif isinstance(event, Signalled):
            if signalled := self._spans.get((event.run_id, event.stage)):
                signalled.add_event("signal", {"cuprum.signal": event.signal}, _wall(event.time))
        elif isinstance(event, Exited):
            self._exits[event.run_id, event.stage] = event.time
        else:
            self._finish(event)

    def _start(self, run_id: str, argv: tuple[str, ...], at: float) -> trace.Span:
        # Attributes travel as UTF-8, which a file name need not be.
        words = [os.fsencode(word).decode(errors="replace") for word in argv]
        name = os.path.basename(words[0])
        span = self._tracer.start_span(
            name,
            kind=trace.SpanKind.CLIENT,
            attributes={"process.executable.name": name, "cuprum.run_id": run_id},
            start_time=_wall(at),
        )
        if self._record_args:
            span.set_attribute("process.command_args", words)
        return span

    def _finish(self, event: Finished) -> None:
        """End the spans of all the run's stages.

        That cannot be done as each stage exits, since a span records the run's outcome. A stage
        that exits with 0 may yet belong to a run that times out.
        """
        result = event.result
        vias = [stage["via"] for stage in result.to_dict()["stages"]]
        for index, stage in enumerate(result.stages):
            span = self._spans.pop((event.run_id, index), None)
            # A stage that never started has no span. We make one for the stage to blame, or else
            # for the first stage, so that a run that could not start still shows in the trace. No
            # event tells of a remote stage, so its span covers the whole run.
            if span is None and index != (result.failed_stage or 0) and vias[index] is None:
                continue
            span = span or self._start(event.run_id, stage.argv, result.started_at)
            span.set_attribute("cuprum.outcome", result.outcome.value)
            span.set_attribute("cuprum.late", result.late)
            for name, text in (("cuprum.label", result.label), ("cuprum.via", vias[index])):
                if text is not None:
                    span.set_attribute(name, text.encode(errors="replace").decode())
            if stage.returncode is not None:
                span.set_attribute("process.exit.code", stage.returncode)
            for name, figure in vars(stage.usage).items():
                if figure is not None:
                    span.set_attribute(f"cuprum.{name}", figure)
            if error_type := _error_type(result, index):
                span.set_attribute("error.type", error_type)
                span.set_status(trace.StatusCode.ERROR)
            span.end(_wall(self._exits.pop((event.run_id, index), event.time)))


def _error_type(result: Result, index: int) -> str | None:
    """The ``error.type`` attribute for a stage's span, or None if the span is not an error.

    A stage of a failed run is not an error if it exited with 0 by itself, and another is to blame.
    """
    if result.outcome in (Outcome.SUCCEEDED, Outcome.STOPPED):
        return None
    stage = result.stages[index]
    innocent = result.failed_stage not in (None, index) and stage.returncode == 0
    return None if innocent and not stage.terminated else result.outcome.value


def _wall(monotonic: float) -> int:
    """Convert an event's monotonic time to nanoseconds since the epoch, as OpenTelemetry wants."""
    return time.time_ns() - (current_engine().now() - round(monotonic * 1e9))
