"""Run commands and pipelines under a timeout that holds."""

from typing import TYPE_CHECKING

from cuprum._command.command import Command, Pipeline, cmd, shell
from cuprum._command.secrets import Secret
from cuprum._core.state import Outcome
from cuprum._options.scope import scope
from cuprum._options.streams import CAPTURE, DEVNULL, INHERIT, PIPE, STDOUT, File, Keep
from cuprum._results.errors import (
    BatchFailed,
    CommandFailed,
    CuprumError,
    Desynchronized,
    OutputLimitExceeded,
    ProgramNotAllowed,
    ProgramNotExecutable,
    ProgramNotFound,
    SpawnError,
    TimeoutExpired,
)
from cuprum._results.result import Result, StageResult
from cuprum._run.run import run, run_sync

if TYPE_CHECKING:
    from cuprum._batch import Batch, run_many, run_many_sync
    from cuprum._live.process import Process
    from cuprum._live.start import detach, start
    from cuprum._options.budget import Budget, budget, remaining
else:
    # Most scripts never use these, so they do not pay for importing them.
    _LAZY = {
        "Batch": "_batch",
        "run_many": "_batch",
        "run_many_sync": "_batch",
        "Budget": "_options.budget",
        "budget": "_options.budget",
        "remaining": "_options.budget",
        "Process": "_live.process",
        "detach": "_live.start",
        "start": "_live.start",
    }

    def __getattr__(name):
        from importlib import import_module

        if name not in _LAZY:
            raise AttributeError(f"module 'cuprum' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"cuprum.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LAZY})


__all__ = [
    "CAPTURE",
    "DEVNULL",
    "INHERIT",
    "PIPE",
    "STDOUT",
    "Batch",
    "BatchFailed",
    "Budget",
    "Command",
    "CommandFailed",
    "CuprumError",
    "Desynchronized",
    "File",
    "Keep",
    "Outcome",
    "OutputLimitExceeded",
    "Pipeline",
    "Process",
    "ProgramNotAllowed",
    "ProgramNotExecutable",
    "ProgramNotFound",
    "Result",
    "Secret",
    "SpawnError",
    "StageResult",
    "TimeoutExpired",
    "budget",
    "cmd",
    "detach",
    "remaining",
    "run",
    "run_many",
    "run_many_sync",
    "run_sync",
    "scope",
    "shell",
    "start",
]
