"""Looks after the jobs that outlive a session's scripts, until the session ends.

It is a run of its own, which does nothing. Every script carries that run's mark as well as its own,
so the usual search, and the watcher, find whatever the scripts have left.
"""

from contextvars import Context
from typing import Any

from cuprum._command.command import cmd
from cuprum._core.state import RunPhase
from cuprum._live.start import begin_detached, plan_live_run
from cuprum._options.settings import Settings
from cuprum._options.values import DEVNULL, PIPE
from cuprum._run.planning import RunRequest
from cuprum._run.run import Run

_SHARED_OPTIONS = ("grace", "drain", "stop_signal", "spare")


class CleanupRun:
    """For whichever caller has the session's turn."""

    def __init__(self, bash: str, options: dict[str, Any]) -> None:
        self.runs: list[Run] = []
        """The last is the current one. There are more only if a script has killed one."""
        self._command = cmd(bash, "-c", "read line", "cuprum-session", cwd="/")
        self._options = {name: options[name] for name in _SHARED_OPTIONS if name in options}

    def mark(self, in_main_block: bool) -> str:
        if not self.runs or self.runs[-1].state.phase is not RunPhase.RUNNING:
            # The context is empty, since no scope or observer of the caller's is meant for it.
            Context().run(self._start, in_main_block)
        return self.runs[-1].plan.run_id

    def _start(self, in_main_block: bool) -> None:
        streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
        options = {**self._options, **streams, "leftovers": "all", "inherit_env": False}
        planned = plan_live_run(RunRequest((self._command,), Settings("shell_session", options)))
        self.runs.append(Run(planned, in_main_block=in_main_block))
        begin_detached(self.runs[-1])
