"""``submit``: checks a run in the host, and hands it to a monitor."""

import os
import pickle
import subprocess
import sys
from typing import Any, Unpack

from cuprum._command.arguments import PathArg
from cuprum._command.command import Target, commands_of
from cuprum._command.display import escape
from cuprum._command.secrets import mask
from cuprum._durable.directory import checked_path, refuse_where_unavailable
from cuprum._durable.handle import DurableRun
from cuprum._durable.submission import (
    Submission,
    packed,
    refuse_what_needs_the_host,
    settings_for_monitor,
)
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host import forks
from cuprum._options.options import BlockingOptions
from cuprum._options.settings import Settings
from cuprum._results.errors import CuprumError
from cuprum._run.dry_run import DryRun
from cuprum._run.planning import RunRequest, plan_run
from cuprum._run.waiting import drive_to_the_end

if sys.platform != "win32":
    from cuprum._system.posix.spawn import popen_class
    from cuprum._system.posix.watcher.process import find_python, import_paths

# The fork leaves the monitor with no parent that would have to reap it, and the new session and the
# missing mark leave a run around the host no way to find it.
_START_MONITOR = """import os, sys
if os.fork(): os._exit(0)
os.setsid()
sys.path += sys.argv[2:]
from cuprum._durable.monitor import main
main()"""


def submit(target: Target, directory: PathArg, /, **options: Unpack[BlockingOptions]) -> DurableRun:
    """Start a run that outlives this process, and return once it has been spawned.

    Its logs and its result go into ``directory``, which has to be new or empty, and by which any
    process can :func:`attach` to it. If that already holds a run, :class:`RunExists` is raised.

    It takes the options of :func:`run`, and refuses those that need this process, such as
    callbacks. No budget, enclosing run or :func:`handle_signals` ends it. POSIX only.
    """
    refuse_where_unavailable("submit")
    path = checked_path(directory)
    commands, settings = commands_of(target), Settings("submit", options)
    portable = settings_for_monitor(settings)
    planned = plan_run(RunRequest(commands, portable))
    refuse_what_needs_the_host(planned)
    data = packed(Submission(path, commands, portable, os.environ.get("LC_CTYPE")))
    if settings.trace:
        tracing = DryRun(planned)
        drive_to_the_end(tracing, tracing.from_start_to_result())
    with _start_monitor() as starter:
        answer, complaints = starter.communicate(data)
    if not answer:
        last_line = os.fsdecode(complaints).strip().rpartition("\n")[2] or "it was killed"
        reason = escape(mask(last_line, planned.secrets))
        raise CuprumError(f"the monitor for {path!r} ended before it had answered: {reason}")
    if isinstance(reply := pickle.loads(answer), OSError):
        raise reply
    run_id, was_spawned = reply
    run = DurableRun(path, run_id)
    if not was_spawned:
        run.wait_sync()  # It is over already, and this raises its error.
    return run


def _start_monitor() -> Any:
    if sys.platform != "win32" and (python := find_python()) is not None:
        # Both processes have to turn text into the same bytes for a path or an argument.
        utf8 = f"utf8={int(sys.getfilesystemencoding() == 'utf-8')}"
        argv = [python, "-I", "-S", "-X", utf8, "-c", _START_MONITOR, "cuprum-monitor"]
        env = {name: value for name, value in os.environ.items() if name != MARK_VARIABLE}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        launch = object()
        try:
            forks.begin_launch(launch)
            return popen_class()([*argv, *import_paths()], **pipes, env=env, start_new_session=True)
        finally:
            forks.end_launch(launch)
    raise CuprumError(
        "submit needs a Python that can import cuprum, and there is none: this application is "
        "frozen, or its environment has been removed"
    )
