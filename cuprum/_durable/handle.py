"""``attach`` and ``DurableRun``: how any process reads, waits for or stops a durable run.

A ``DurableRun`` holds only the directory's path and the run's id. Each operation opens the
directory afresh, and a wait polls it. ``directory.py`` has the rules that make this safe while the
run's monitor is writing there.
"""

import json
import math
from contextlib import suppress
from functools import partial
from typing import Literal

from cuprum._command.arguments import PathArg
from cuprum._command.display import escape
from cuprum._core.deadlines import soonest
from cuprum._durable.directory import (
    RESULT,
    View,
    checked_path,
    refuse_where_unavailable,
    viewing,
)
from cuprum._durable.logs import Piece, open_log, read_log, size_of
from cuprum._durable.stored_result import from_stored
from cuprum._host.threads import Callback
from cuprum._options.checks import Duration, count, nanoseconds, one_of
from cuprum._results.errors import OutputLimitExceeded, RunLost
from cuprum._results.result import Result
from cuprum._run.waiting import Steps, drive
from cuprum._system.engines import current_engine

_NO_RESULT = (
    "left no result: its monitor was killed or could not write one, the machine was restarted, or "
    "this directory is a copy, has lost files, or is seen from a sandbox that has its own locks"
)
_POLL_INTERVAL = 20_000_000
"""The nanoseconds between two checks for the result during a wait."""


class _Polling:
    """Takes the place of a ``Run`` in a call of ``drive``, which needs an engine and listeners.

    The monitor is another process and cannot wake us. So nobody calls the listeners, and a wait
    resumes only when its next poll is due.
    """

    def __init__(self) -> None:
        refuse_where_unavailable("waiting for a DurableRun")
        self.engine = current_engine()
        self.listeners: list[Callback] = []


def attach(directory: PathArg, /) -> "DurableRun":
    """Return the :class:`DurableRun` that :func:`submit` put in ``directory``, even if it has
    ended.

    If the directory holds no run, this raises :class:`RunNotFound`.
    """
    refuse_where_unavailable("attach")
    path = checked_path(directory)
    with viewing(path) as view:
        return DurableRun(path, view.header["id"])


class DurableRun:
    """A run that outlives the program that started it.

    You get one from :func:`submit` or :func:`attach`, and do not have to close it. Any number of
    threads and processes may use the same run at once. If the run ended without leaving a result,
    ``poll``, ``wait`` and ``stop`` raise :class:`RunLost`.
    """

    def __init__(self, directory: str, run_id: str) -> None:
        self._directory = directory
        self._id = run_id
        self._raises = False
        """Whether ``wait`` raises the result's error. That depends on the submitter's ``check``."""
        self._result: Result | None = None
        """Cached once the run has ended. Threads share it without a lock: two may both read
        ``result.json``, but each stores a complete and equal value, and nobody sets it back to
        None. ``_raises`` is set first."""

    @property
    def directory(self) -> str:
        """The absolute path of the run's directory."""
        return self._directory

    def read(
        self,
        offset: int = 0,
        stream: Literal["stdout", "stderr"] = "stdout",
        *,
        size: int | None = None,
    ) -> bytes:
        """Return the bytes of the log from ``offset`` on, without waiting.

        There may be none, and there are never more than ``size``. A negative ``offset`` counts from
        the end.

        With ``keep``, the log may have a gap where output was dropped, and a read stops at that
        gap. A read that begins in the gap raises :class:`OutputLimitExceeded`, whose ``offset``
        says where the log continues.
        """
        count("offset", offset, least=-math.inf)
        log = one_of("stream", stream, ("stdout", "stderr"))
        most = None if size is None else count("size", size)
        with viewing(self._directory, self._id) as view:
            return read_log(view.directory, log, offset, most)

    def poll(self) -> Result | None:
        """Return the result, or None if the run is still going.

        It never waits, and raises no error if the command has failed.
        """
        if self._result is None:
            with viewing(self._directory, self._id) as view:
                # Test the lock first, and look for the result second. The monitor stores the result
                # before it exits, so if the lock has gone, any result is already there. In the
                # other order, the monitor could store its result and exit between our two steps. We
                # would see neither, and report a finished run as lost.
                is_alive, stored = view.is_alive(), view.stored_result()
                if stored is not None:
                    self._raises, self._result = self._decode(view, stored)
                elif not is_alive:
                    raise self._lost(view, _NO_RESULT)
        return self._result

    async def wait(self, timeout: Duration = None) -> Result | None:
        """Wait for the run to end, and return its result.

        If the run failed or timed out, this raises the error that :func:`run` would. If the
        ``timeout`` that you give here passes first, it returns None, and the run keeps going.
        """
        from cuprum._run import awaiting

        return await awaiting.drive(_Polling(), self._wait(timeout))

    def wait_sync(self, timeout: Duration = None) -> Result | None:
        """The blocking form of :meth:`wait`."""
        return drive(_Polling(), self._wait(timeout))

    async def stop(self) -> Result:
        """Stop the command and everything that it started, and return the result.

        The run may already have ended, and no error is raised if the command has failed. Once the
        run has been asked to stop, it stops even if this call is cancelled.
        """
        from cuprum._run import awaiting

        return await awaiting.drive(_Polling(), self._stop())

    def stop_sync(self) -> Result:
        """The blocking form of :meth:`stop`."""
        return drive(_Polling(), self._stop())

    def __repr__(self) -> str:
        return f"<DurableRun {self._directory!r}>"

    def _wait(self, timeout: Duration) -> Steps[Result | None]:
        length, now = nanoseconds("timeout", timeout), current_engine().now
        deadline = None if length is None else now() + length
        while (result := self.poll()) is None:
            if deadline is not None and now() >= deadline:
                return None
            yield soonest(deadline, now() + _POLL_INTERVAL)
        if self._raises and (error := result.error) is not None:
            raise error
        return result

    def _stop(self) -> Steps[Result]:
        if self.poll() is None:
            with viewing(self._directory, self._id) as view:
                view.ask_to_stop()
        while (result := self.poll()) is None:
            yield current_engine().now() + _POLL_INTERVAL
        return result

    def _decode(self, view: View, data: bytes) -> tuple[bool, Result]:
        try:
            stored = json.loads(data)
            if stored["id"] != self._id:
                raise self._lost(view, f"has the {RESULT} of another run")
            find = partial(self._open_exactly, view, stored["result"]["outcome"])
            return stored["raises"], from_stored(stored["result"], find)
        except (ValueError, LookupError, TypeError) as error:
            raise self._lost(view, f"has a damaged {RESULT}") from error

    def _open_exactly(
        self, view: View, outcome: str, log: str, start: int, end: int
    ) -> list[Piece]:
        """Open the part of a log that the result refers to, or raise ``RunLost`` if any is gone."""
        with suppress(RunLost, OutputLimitExceeded):
            pieces = open_log(view.directory, log, start, end - start) if end > start else []
            if size_of(pieces) == end - start:
                return pieces
        what = f"has ended ({outcome}), but its {log}.log has since been deleted or cut short"
        raise self._lost(view, what)

    def _lost(self, view: View, what: str) -> RunLost:
        message = f"`{view.header['command']}` in {self._directory!r} {what}"
        return RunLost(escape(message), directory=self._directory)
