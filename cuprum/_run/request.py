"""What an entry point asks the planner for."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cuprum._command.command import Command
from cuprum._io.delivery import OutputLog
from cuprum._io.sinks import SharedOutput
from cuprum._options.budget import BudgetClock
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings
from cuprum._results.result import Result


class RunRequest(NamedTuple):
    """What the caller asks for. The fields after ``settings`` are for our own entry points."""

    commands: tuple[Command, ...]
    settings: Settings
    budget: BudgetClock | None = None
    shared_output: SharedOutput | None = None
    """What keeps the output of a batch's overlapping runs from mixing. They all share one."""
    routes: Routes | None = None
    """Where the streams go, if that is not to be worked out from ``settings``.
    ``cuprum.subprocess`` routes them by the rules of ``Popen``, and a retry keeps the first
    attempt's routes."""
    live: bool = False
    """Whether the caller gets a ``Process``."""
    outer_run: str | None = None
    """For a shell session's script, the id of the run that adopts its background jobs."""
    secrets: set[str] | None = None
    """A shell session's set of secrets, which all its scripts share and add to."""
    session_payload: bytes | None = None
    """The state that a remote shell session sends to its script. See ``RemotePlan.given``."""
    amend: Callable[[Result, bytes], Result] | None = None
    """A function that may replace the result before anyone sees it, through which a shell session
    collects a script's state. Its second argument is what a remote script has saved."""
    popen: Mapping[str, Any] | None = None
    """For a call of ``cuprum.subprocess``, the arguments that go straight to ``Popen``."""
    log: OutputLog | None = None
    """For a durable run, the log that stores the output in place of the capture."""
