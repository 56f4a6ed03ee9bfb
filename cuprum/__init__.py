"""Run commands and pipelines under a timeout that holds.

PYTEST_DONT_REWRITE: this word tells pytest not to rewrite the module's assertions. Without it,
pytest warns if cuprum was imported before pytest started.
"""

from typing import TYPE_CHECKING

from cuprum._command.command import Command as Command
from cuprum._command.command import FileArgument as FileArgument
from cuprum._command.command import Pipeline as Pipeline
from cuprum._command.command import Target as Target
from cuprum._command.command import cmd as cmd
from cuprum._command.command import shell as shell
from cuprum._command.composition import as_file as as_file
from cuprum._command.composition import transform as transform
from cuprum._command.secrets import Secret as Secret
from cuprum._command.via import Via as Via
from cuprum._core.state import Outcome as Outcome
from cuprum._options.budget import Budget as Budget
from cuprum._options.budget import budget as budget
from cuprum._options.budget import remaining as remaining
from cuprum._options.options import Options as Options
from cuprum._options.settings import scope as scope
from cuprum._options.values import CAPTURE as CAPTURE
from cuprum._options.values import DEVNULL as DEVNULL
from cuprum._options.values import INHERIT as INHERIT
from cuprum._options.values import PIPE as PIPE
from cuprum._options.values import STDOUT as STDOUT
from cuprum._options.values import File as File
from cuprum._options.values import Keep as Keep
from cuprum._options.values import Limits as Limits
from cuprum._options.values import Line as Line
from cuprum._options.values import Pty as Pty
from cuprum._options.values import Retry as Retry
from cuprum._public import import_on_first_use as _import_on_first_use
from cuprum._results.errors import BatchFailed as BatchFailed
from cuprum._results.errors import CommandFailed as CommandFailed
from cuprum._results.errors import ConnectionFailed as ConnectionFailed
from cuprum._results.errors import CuprumError as CuprumError
from cuprum._results.errors import Desynchronized as Desynchronized
from cuprum._results.errors import Interrupted as Interrupted
from cuprum._results.errors import LimitExceeded as LimitExceeded
from cuprum._results.errors import OutputLimitExceeded as OutputLimitExceeded
from cuprum._results.errors import ProgramNotAllowed as ProgramNotAllowed
from cuprum._results.errors import ProgramNotExecutable as ProgramNotExecutable
from cuprum._results.errors import ProgramNotFound as ProgramNotFound
from cuprum._results.errors import RunExists as RunExists
from cuprum._results.errors import RunLost as RunLost
from cuprum._results.errors import RunNotFound as RunNotFound
from cuprum._results.errors import SpawnError as SpawnError
from cuprum._results.errors import TimeoutExpired as TimeoutExpired
from cuprum._results.result import Batch as Batch
from cuprum._results.result import ProcessInfo as ProcessInfo
from cuprum._results.result import Result as Result
from cuprum._results.result import StageResult as StageResult
from cuprum._results.result import Usage as Usage
from cuprum._run.api import run as run
from cuprum._run.api import run_sync as run_sync

if TYPE_CHECKING:
    from cuprum._batch.job import Job as Job
    from cuprum._batch.runner import run_many as run_many
    from cuprum._batch.runner import run_many_sync as run_many_sync
    from cuprum._core.prompts import SettleReason as SettleReason
    from cuprum._durable.handle import DurableRun as DurableRun
    from cuprum._durable.handle import attach as attach
    from cuprum._durable.submit import submit as submit
    from cuprum._io.frames import EOF as EOF
    from cuprum._io.frames import Found as Found
    from cuprum._live.iterating import iter_bytes as iter_bytes
    from cuprum._live.iterating import iter_lines as iter_lines
    from cuprum._live.process import Process as Process
    from cuprum._live.reader import Reader as Reader
    from cuprum._live.settling import Settled as Settled
    from cuprum._live.start import Starting as Starting
    from cuprum._live.start import detach as detach
    from cuprum._live.start import start as start
    from cuprum._run.signals import handle_signals as handle_signals
    from cuprum._session.session import ShellSession as ShellSession
    from cuprum._session.session import shell_session as shell_session


if not TYPE_CHECKING:
    # Each ``X as X`` above tells type checkers that X is public, and this call makes ``__all__``.
    # These modules are imported only when one of their names is first used, so that a script that
    # runs one command starts quickly. Type checkers see the ordinary imports above instead.
    __getattr__, __dir__ = _import_on_first_use(
        globals(),
        {
            "cuprum._batch.runner": ["Job", "run_many", "run_many_sync"],
            "cuprum._io.frames": ["EOF", "Found"],
            "cuprum._durable.handle": ["DurableRun", "attach"],
            "cuprum._durable.submit": ["submit"],
            "cuprum._core.prompts": ["SettleReason"],
            "cuprum._live.settling": ["Settled"],
            "cuprum._live.start": ["Process", "Starting", "detach", "start"],
            "cuprum._live.iterating": ["Reader", "iter_bytes", "iter_lines"],
            "cuprum._run.signals": ["handle_signals"],
            "cuprum._session.session": ["ShellSession", "shell_session"],
        },
    )
