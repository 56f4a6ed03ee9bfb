"""Run commands and pipelines under a timeout that holds.

PYTEST_DONT_REWRITE: this word tells pytest not to rewrite the module's assertions. Without it,
pytest warns if cuprum was imported before pytest started.
"""

from typing import TYPE_CHECKING

from cuprum._command.command import Command, Pipeline, cmd, shell
from cuprum._command.composition import as_file, transform
from cuprum._command.secrets import Secret
from cuprum._command.via import Via
from cuprum._core.state import Outcome
from cuprum._options.budget import Budget, budget, remaining
from cuprum._options.settings import scope
from cuprum._options.values import (
    CAPTURE,
    DEVNULL,
    INHERIT,
    PIPE,
    STDOUT,
    File,
    Keep,
    Limits,
    Line,
    Pty,
    Retry,
)
from cuprum._public import import_on_first_use as _import_on_first_use
from cuprum._public import set_public_module as _claim_names
from cuprum._results.errors import (
    BatchFailed,
    CommandFailed,
    ConnectionFailed,
    CuprumError,
    Desynchronized,
    Interrupted,
    LimitExceeded,
    OutputLimitExceeded,
    ProgramNotAllowed,
    ProgramNotExecutable,
    ProgramNotFound,
    RunExists,
    RunLost,
    RunNotFound,
    SpawnError,
    TimeoutExpired,
)
from cuprum._results.result import Batch, ProcessInfo, Result, StageResult, Usage
from cuprum._run.api import run, run_sync

if TYPE_CHECKING:
    from cuprum._batch.job import Job
    from cuprum._batch.runner import run_many, run_many_sync
    from cuprum._core.prompts import SettleReason
    from cuprum._durable.handle import DurableRun, attach
    from cuprum._durable.submit import submit
    from cuprum._io.frames import EOF
    from cuprum._live.process import Process
    from cuprum._live.settling import Settled
    from cuprum._live.start import detach, start
    from cuprum._run.signals import handle_signals
    from cuprum._session.session import ShellSession, shell_session

__all__ = [
    "CAPTURE",
    "DEVNULL",
    "EOF",
    "INHERIT",
    "PIPE",
    "STDOUT",
    "Batch",
    "BatchFailed",
    "Budget",
    "Command",
    "CommandFailed",
    "ConnectionFailed",
    "CuprumError",
    "Desynchronized",
    "DurableRun",
    "File",
    "Interrupted",
    "Job",
    "Keep",
    "LimitExceeded",
    "Limits",
    "Line",
    "Outcome",
    "OutputLimitExceeded",
    "Pipeline",
    "Process",
    "ProcessInfo",
    "ProgramNotAllowed",
    "ProgramNotExecutable",
    "ProgramNotFound",
    "Pty",
    "Result",
    "Retry",
    "RunExists",
    "RunLost",
    "RunNotFound",
    "Secret",
    "SettleReason",
    "Settled",
    "ShellSession",
    "SpawnError",
    "StageResult",
    "TimeoutExpired",
    "Usage",
    "Via",
    "as_file",
    "attach",
    "budget",
    "cmd",
    "detach",
    "handle_signals",
    "remaining",
    "run",
    "run_many",
    "run_many_sync",
    "run_sync",
    "scope",
    "shell",
    "shell_session",
    "start",
    "submit",
    "transform",
]

_claim_names(globals())

if not TYPE_CHECKING:
    # These modules are imported only when one of their names is first used, so that a script that
    # runs one command starts quickly. Type checkers see the ordinary imports above instead.
    __getattr__, __dir__ = _import_on_first_use(
        globals(),
        {
            "cuprum._batch.runner": ["Job", "run_many", "run_many_sync"],
            "cuprum._io.frames": ["EOF"],
            "cuprum._durable.handle": ["DurableRun", "attach"],
            "cuprum._durable.submit": ["submit"],
            "cuprum._core.prompts": ["SettleReason"],
            "cuprum._live.settling": ["Settled"],
            "cuprum._live.start": ["Process", "detach", "start"],
            "cuprum._run.signals": ["handle_signals"],
            "cuprum._session.session": ["ShellSession", "shell_session"],
        },
    )
