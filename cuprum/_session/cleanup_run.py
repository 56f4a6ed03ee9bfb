"""Makes sure that the background jobs of a session's scripts end when the session does.

A job may outlive the script that started it, so that script's run cannot clean it up. The session
therefore starts one extra run, a bash that only waits on its stdin. Every script carries that run's
mark in its environment, as well as its own. When the extra run is stopped, the usual search by mark
finds every job that the scripts have left. If the host dies, the watcher finds them the same way.
As it ends, it removes the file in which the statuses of those jobs are noted.
"""

from typing import Any

from cuprum._command.command import cmd
from cuprum._core.state import RunPhase
from cuprum._engine.plan import remote_mark
from cuprum._live.start import begin_detached, plan_live_run
from cuprum._options.following import context_outside_blocks
from cuprum._options.settings import Settings
from cuprum._options.values import DEVNULL, PIPE
from cuprum._run.planning import RunRequest
from cuprum._run.run import Run

_SHARED_OPTIONS = ("grace", "drain", "stop_signal", "spare", "via")
_WAIT = """trap '[[ ! -e $1 ]] || { trap "" TERM; command -p rm -f -- "$1"; }' EXIT; read line"""


class CleanupRun:
    """A session's extra run, which is started when the first script needs it."""

    def __init__(self, bash: str, jobs_file: str, options: dict[str, Any]) -> None:
        self.runs: list[Run] = []
        """The last is the current run. There are earlier ones only if a script has killed them."""
        self._command = cmd(bash, "-c", _WAIT, "cuprum-session", jobs_file, cwd="/")
        self._options = {name: options[name] for name in _SHARED_OPTIONS if name in options}

    def mark(self, in_main_block: bool) -> str:
        """The mark for the next script to carry. This starts the run if it is not running."""
        if not self.runs or self.runs[-1].state.phase is not RunPhase.RUNNING:
            # Start it in an empty context, so that the caller's scopes and observers ignore it.
            context_outside_blocks().run(self._start, in_main_block)
        plan = self.runs[-1].plan
        return remote_mark(plan.run_id, 0) if plan.policy.remote else plan.run_id

    def _start(self, in_main_block: bool) -> None:
        streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
        is_remote = self._options.get("via") is not None  # Then bash is found in the remote PATH.
        options = {**self._options, **streams, "leftovers": "all", "inherit_env": is_remote}
        planned = plan_live_run(RunRequest((self._command,), Settings("shell_session", options)))
        self.runs.append(Run(planned, in_main_block=in_main_block))
        begin_detached(self.runs[-1])
