"""``Process.ready``: waits for a process to print a line, listen on a port, or pass a probe.

A *probe* is a function of the user's, which we call again and again until it returns true.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isawaitable, iscoroutine
from typing import Any, NoReturn

from cuprum._command.escape_sequences import without_escapes
from cuprum._core.deadlines import soonest
from cuprum._core.state import RunPhase
from cuprum._io.frames import LOOK_BACK
from cuprum._io.lines import Lines, LineStyle, any_overflowed, next_lines
from cuprum._io.subscription import TextAhead
from cuprum._live import failed_waits
from cuprum._live.reading import Streams
from cuprum._options.checks import Duration, awaitable_callback, count, flag, nanoseconds
from cuprum._results.errors import CuprumError
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

_PROMPT_PAUSE = 100_000_000
"""How long an unfinished line has to stay unchanged before we search it, as a possible prompt."""
# The pause between two tries of a port or a probe grows from the first of these to the second.
_SHORTEST_PROBE_GAP = 2_000_000
_LONGEST_PROBE_GAP = 100_000_000


def _no_probe() -> bool:
    return True


@dataclass
class Readiness:
    """One call of ``ready``. Only the thread or task that made the call uses it.

    The caller first drives ``begin``. It then tries the probe, and drives ``pause`` after each
    failure. That loop is left to the caller because the probe may have to be awaited.
    """

    run: Run
    streams: Streams
    line: str | re.Pattern[str] | None
    port: int | None
    probe: Any
    own: bool
    duration: Duration

    def __post_init__(self) -> None:
        line, port, probe = self.line, self.port, self.probe
        if line is None and port is None and probe is None:
            raise TypeError("ready() needs line or port, or a probe")
        if port is not None:
            count("port", port, 1, 65535)
        if port is not None and any(stage.via for stage in self.run.plan.stages):
            raise ValueError("port cannot be used with via; wait for a line, or give a probe")
        if flag("own", self.own) and port is None:
            raise ValueError("own means nothing without port")
        self._pattern = None if line is None else re.compile(line)
        self.probe = _no_probe if probe is None else awaitable_callback("probe", probe)
        self.timeout = nanoseconds("timeout", self.duration)
        self.deadline = self.run.deadline(self.timeout)
        self._gap = _SHORTEST_PROBE_GAP
        self._refusal: Exception | None = None
        """The latest ``OSError`` from the probe. If we time out, it becomes the error's cause."""

    def begin(self) -> Steps[re.Match[str] | None]:
        """Wait for the line and then for the port, where given. Return the line's match."""
        match = None
        if self._pattern is not None:
            # We read through copies, so that the user's readers still get every line.
            copies = [pipe.copy() for pipe in self.streams.select("both")]
            try:
                for copy in copies:
                    copy.source.cursor.readers.add("ready")
                    copy.source.open()
                match = yield from self._line_seen(copies)
            finally:
                for copy in copies:
                    copy.source.close()
            if match is None:
                shown = failed_waits.shown(self.run, self._pattern.pattern)
                yield from self._give_up(f"printed no line matching {shown}")
        while self.port is not None and not self._is_listening(self.port):
            yield from self.pause(f"did not listen on port {self.port}")
        self._gap = _SHORTEST_PROBE_GAP
        return match

    def pause(self, what: str = "did not pass its probe") -> Steps[None]:
        """Wait until the next try, or raise if the time is up or the run has ended.

        ``what`` says, for the error message, what the process has failed to do.
        """
        run, deadline = self.run, self.deadline
        if self._is_running and (deadline is None or run.engine.now() < deadline):
            yield from run.until_result(soonest(run.deadline(self._gap), deadline))
            self._gap = min(self._gap + self._gap // 4, _LONGEST_PROBE_GAP)
            if self._is_running:
                return
        yield from self._give_up(what)

    def passes_blocking_probe(self) -> bool:
        with self.excusing_refusals():
            if not isawaitable(answer := self.probe()):
                return bool(answer)
            if iscoroutine(answer):
                answer.close()
            raise TypeError("an async probe needs `await ready`, not ready_sync")
        return False

    @contextmanager
    def excusing_refusals(self) -> Iterator[None]:
        """Treat an ``OSError`` from the probe as "not yet", unless it is one of our own errors.

        A server that is not up yet refuses connections, so that is no reason to stop trying.
        """
        try:
            yield
        except OSError as error:
            # Without a probe of the user's, the error can only be a signal handler's.
            if isinstance(error, CuprumError) or self.probe is _no_probe:
                raise
            self._refusal = error

    @property
    def _is_running(self) -> bool:
        return self.run.state.phase is RunPhase.RUNNING and not self.run.is_done

    def _line_seen(self, pipes: list[Lines]) -> Steps[re.Match[str] | None]:
        """Wait for a line that matches. Return None if the deadline or the end comes first."""

        def has_more() -> bool:
            return any(pipe.next_order() is not None or pipe.source.missed for pipe in pipes)

        run, deadline = self.run, self.deadline
        # For each pipe, the unfinished line that we last searched, and how long it was then.
        searched: dict[Lines, tuple[TextAhead, int]] = {}
        while deadline is None or run.engine.now() <= deadline:
            for pipe in pipes:
                # Output that was dropped before this call is no error here. We search what is left.
                if pipe.source.missed:
                    pipe.consume_taken()
                    pipe.source.skip_to(pipe.source.buffer.start)
            if lines := next_lines(pipes, LineStyle(cr=True)):
                if match := next(filter(None, map(self._search, lines)), None):
                    return match
                # Let other tasks run, in case the child prints without pause.
                yield run.engine.now()
                continue
            if any_overflowed(pipes):
                yield from failed_waits.end_for_a_long_line(run)
            # A prompt has no line ending, so we search unfinished lines too. But we first wait a
            # moment for more, or a pattern for a number could match just its first digits.
            if any(pipe.unfinished.length for pipe in pipes):
                pause = soonest(run.deadline(_PROMPT_PAUSE), deadline)
                if (yield from run.until(has_more, pause)):
                    continue
                for pipe in pipes:
                    line, length = searched.get(pipe, (None, 0))
                    length = length if line is pipe.unfinished else 0
                    if match := self._search_unfinished(pipe.unfinished, length):
                        return match
                    searched[pipe] = pipe.unfinished, pipe.unfinished.length
            if not (yield from run.until(has_more, deadline)):
                break
        return None

    def _search_unfinished(self, line: TextAhead, searched: int) -> re.Match[str] | None:
        """Search a line that has no ending yet, of which ``searched`` characters were searched.

        We go back only ``LOOK_BACK`` characters, or a growing line would take quadratic time.
        """
        start = max(searched - LOOK_BACK, 0)
        text = line.between(start, line.length)
        # If we have cut the line, we search from the second character, so that ``^`` does not match
        # at the cut.
        return self._search(text, int(start > 0)) if text else None

    def _search(self, line: str, start: int = 0) -> re.Match[str] | None:
        assert self._pattern is not None
        # The plain text goes first, or ``\d+`` would find the number in a colour code.
        if "\x1b" in line and (match := self._pattern.search(without_escapes(line), start)):
            return match
        return self._pattern.search(line, start)

    def _is_listening(self, port: int) -> bool:
        return self._is_running and self.run.tree.is_listening(port, must_be_ours=self.own)

    def _give_up(self, what: str) -> Steps[NoReturn]:
        """Raise a timeout if the run is still going, and otherwise the error for its early end."""
        if self._is_running:
            what = f"is not ready: it {what}"
            error = failed_waits.timed_out(self.run, what, self.timeout, quote_stdout=True)
            error.__cause__ = self._refusal
            raise error
        yield from self.run.until_result()
        failed_waits.raise_ended(self.run, "was ready")
