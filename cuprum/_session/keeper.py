"""Looks after the jobs that outlive a session's scripts, until the session ends.

It is a run of its own, which does nothing. Every script carries that run's mark as well as its own,
so the usual search, and the watcher, find whatever the scripts have left.
"""

from contextvars import Context
from functools import partial
from typing import Any

from cuprum._command.command import cmd
from cuprum._core.state import RunPhase
from cuprum._host import native
from cuprum._live.process import Process
from cuprum._live.start import detach
from cuprum._options.streams import DEVNULL, PIPE
from cuprum._run.handle import RunHandle

_SHARED_OPTIONS = ("grace", "drain", "stop_signal", "spare")


class Keeper:
    """For whichever caller has the session's turn."""

    def __init__(self, bash: str, options: dict[str, Any]) -> None:
        self.processes: list[Process] = []
        """The last is the current one. There are more only if a script has killed one."""
        self._command = cmd(bash, "-c", "read line", "cuprum-session", cwd="/")
        self._options = {name: options[name] for name in _SHARED_OPTIONS if name in options}

    def mark(self) -> str:
        if not self.processes or self._handle.run.state.phase is not RunPhase.RUNNING:
            streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
            options = {**self._options, **streams, "leftovers": "all", "inherit_env": False}
            # In an empty context, since no scope or observer of the caller's is meant for it.
            self.processes += native.opened(
                Context().run, partial(detach, self._command, **options)
            )
        return self._handle.run.plan.run_id

    @property
    def _handle(self) -> RunHandle:
        return self.processes[-1]._handle
