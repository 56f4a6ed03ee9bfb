"""Run commands and pipelines under a timeout that holds."""

from cuprum._api.batches import Batch, run_many, run_many_sync
from cuprum._api.budgets import Budget, budget, remaining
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
from cuprum._api.process import Process
from cuprum._api.results import Result, StageResult
from cuprum._api.run import run, run_sync
from cuprum._api.scopes import scope
from cuprum._api.secrets import Secret
from cuprum._api.start import detach, start
from cuprum._api.streams import CAPTURE, DEVNULL, INHERIT, PIPE, STDOUT, File, Keep
from cuprum._core.state import Outcome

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
