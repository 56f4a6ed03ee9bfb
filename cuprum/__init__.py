"""Run commands and pipelines under a timeout that holds."""

from typing import TYPE_CHECKING

from cuprum._api.commands import Command, Pipeline, cmd, shell
from cuprum._api.errors import (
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
from cuprum._api.results import Result, StageResult
from cuprum._api.run import run, run_sync
from cuprum._api.scopes import scope
from cuprum._api.secrets import Secret
from cuprum._api.streams import CAPTURE, DEVNULL, INHERIT, PIPE, STDOUT, File, Keep
from cuprum._core.state import Outcome

if TYPE_CHECKING:
    from cuprum._api.batches import Batch, run_many, run_many_sync
    from cuprum._api.budgets import Budget, budget, remaining
    from cuprum._api.process import Process
    from cuprum._api.start import detach, start
else:
    # Most scripts never use these, so they do not pay for importing them.
    _LAZY = {
        "Batch": "batches",
        "run_many": "batches",
        "run_many_sync": "batches",
        "Budget": "budgets",
        "budget": "budgets",
        "remaining": "budgets",
        "Process": "process",
        "detach": "start",
        "start": "start",
    }

    def __getattr__(name):
        from importlib import import_module

        if name not in _LAZY:
            raise AttributeError(f"module 'cuprum' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"cuprum._api.{_LAZY[name]}"), name)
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
