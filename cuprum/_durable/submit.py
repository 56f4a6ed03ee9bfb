"""``submit``: checks a run in the user's program, and hands it to a new process, the *monitor*.

The monitor (``monitor.py``) is sent a :class:`Submission`, which holds the commands and their
checked settings. That goes through a pipe between two copies of the same code and is never stored,
so it can be a pickle and can hold secrets.

The monitor outlives the user's program, and cannot import its code. So any option that depends on
that program, such as a callback or an open file, is refused here with an error that names it.
"""

import copy
import io
import os
import pickle
import subprocess
import sys
from dataclasses import fields
from typing import Any, NamedTuple, Unpack

from cuprum._command.arguments import PathArg
from cuprum._command.command import (
    Command,
    Target,
    commands_of,
    spec_of,
)
from cuprum._command.composition import Transform, flatten
from cuprum._command.display import escape
from cuprum._command.secrets import mask
from cuprum._durable.directory import checked_path, refuse_where_unavailable
from cuprum._durable.handle import DurableRun
from cuprum._engine.plan import MARK_VARIABLE, Connection, FilePlan, Route
from cuprum._host import forks
from cuprum._options.options import Options
from cuprum._options.settings import Settings
from cuprum._options.values import File, Retry
from cuprum._results.errors import CuprumError
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.request import RunRequest
from cuprum._run.tracing import DryRun
from cuprum._run.waiting import drive_to_the_end

if sys.platform != "win32":
    from cuprum._system.posix.spawn import popen_class
    from cuprum._system.posix.watcher.process import find_python, import_paths

# The code that the new interpreter runs. It forks and the parent exits, so the monitor is not our
# child and we need not reap it.
#
# The user's program may itself be running under cuprum. That outer run finds its processes by
# ancestry, by session and by its *mark*, an environment variable. So the monitor also starts a new
# session, and ``_start_monitor`` leaves the mark out of its environment.
_START_MONITOR = """import os, sys
if os.fork(): os._exit(0)
os.setsid()
sys.path += sys.argv[2:]
from cuprum._durable.monitor import main
main()"""


def submit(target: Target, directory: PathArg, /, **options: Unpack[Options]) -> DurableRun:
    """Start a run that outlives your program, and return a :class:`DurableRun` once it has started.

    The run's logs and its result go into ``directory``, which has to be new or empty. Any program
    can later pass that directory to :func:`attach`. If the directory already holds a run,
    ``submit`` raises :class:`RunExists`.

    It takes the options of :func:`run`, but refuses those that need your program to keep running,
    such as callbacks. The run is not stopped by a budget, by :func:`handle_signals`, or by the end
    of a run that your program is itself a part of. POSIX only.
    """
    refuse_where_unavailable("submit")
    path = checked_path(directory)
    commands, settings = commands_of(target), Settings("submit", options)
    portable = settings_for_monitor(settings)
    # The monitor makes its own plan. This one lets us raise for any mistake before it starts.
    planned = plan_run(RunRequest(commands, portable))
    refuse_what_needs_this_process(planned)
    data = packed(Submission(path, commands, portable, os.environ.get("LC_CTYPE")))
    if settings.trace:
        tracing = DryRun(planned)
        drive_to_the_end(tracing, tracing.from_start_to_result())
    # ``starter`` exits as soon as it has forked, but the monitor inherits its pipes. So this
    # returns when the monitor has answered and closed them, or has died.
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
    """Start the interpreter that forks the monitor, and return its ``Popen``."""
    if sys.platform != "win32" and (python := find_python()) is not None:
        # Both processes have to turn text into the same bytes for a path or an argument.
        utf8 = f"utf8={int(sys.getfilesystemencoding() == 'utf-8')}"
        argv = [python, "-I", "-S", "-X", utf8, "-c", _START_MONITOR, "cuprum-monitor"]
        env = {name: value for name, value in os.environ.items() if name != MARK_VARIABLE}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # Keep other threads from forking meanwhile. A forked child would hold copies of the pipes,
        # and we would wait for their end in vain. See ``_host/forks.py``.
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


# What is sent to the monitor

_PATHS_OF_OWN_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/dev/tty", "/proc/self/")
"""Prefixes of the paths whose meaning depends on which process opens them."""
_PLAIN_KINDS: tuple[Any, ...] = (int, float, list, tuple)


class Submission(NamedTuple):
    """All that a monitor needs in order to carry out one durable run."""

    directory: str
    commands: tuple[Command, ...]
    settings: Settings
    lc_ctype: str | None
    """The value of ``LC_CTYPE`` in the user's program. Python may set that variable as the monitor
    starts, so the monitor puts this value back before the run can inherit the wrong one."""


def settings_for_monitor(settings: Settings) -> Settings:
    """A copy of the settings that can be sent to the monitor.

    Options that need this process are refused. But a scope's ``echo`` and observers only watch a
    run, so those are left out without an error. So is ``trace``, which ``submit`` handles itself.
    """
    for name in ("on_line", "echo", "terminal", "pass_fds"):
        if name in settings.given and getattr(settings, name):
            raise _refusal(name)
    if settings.retry is not None and settings.retry.when is not None:
        raise _refusal("retry with when")
    if not isinstance(settings.input, bytes | None):
        raise _refusal("input from an iterator", "give text, bytes, or a Path as stdin")
    if settings.given.get("mask_output") is False:
        raise ValueError(
            "mask_output=False does not work with submit(), whose logs are always masked; "
            "send exact output to a Path or a File"
        )
    portable = copy.copy(settings)
    vars(portable).update(echo=False, trace=False)
    # Planning still needs the scope's via, to refuse one that would take its place by mistake.
    options = {"via": settings.scope.options.get("via")}
    portable.scope = settings.scope._replace(options=options, observers=())
    # The values as they were given may be iterators that the checks have used up.
    portable.given = {name: getattr(portable, name) for name in settings.given}
    return portable


def refuse_what_needs_this_process(planned: PlannedRun) -> None:
    """Make the refusals that ``settings_for_monitor`` cannot, since they depend on the plan."""
    if planned.is_skipped:
        raise ValueError("dry_run does not work with submit(), which gives a DurableRun")
    for node in flatten(planned.request.commands):
        if isinstance(node.command, Transform):
            raise _refusal("transform")
        if spec_of(node.command).pass_fds:
            raise _refusal("pass_fds")
    places: list[tuple[str, object]] = [(file.stream, file) for file in planned.plan.files]
    for stage in planned.plan.stages:
        places += zip(("stdin", "stdout", "stderr"), stage.descriptors.values(), strict=False)
    for output, writers in zip(planned.plan.outputs, planned.writers, strict=True):
        places += [(output.stream, writer) for writer in writers]
    for stream, place in places:
        if _belongs_to_this_process(place):
            what = f"{stream} as INHERIT, an open file or a Python object"
            raise _refusal(what, "give a Path or DEVNULL, or leave it out")


def _belongs_to_this_process(place: object) -> bool:
    """Whether a stream's source or destination would be out of the monitor's reach."""
    if isinstance(place, FilePlan):
        return os.path.normpath(place.path).startswith(_PATHS_OF_OWN_DESCRIPTORS)
    return not isinstance(place, Connection) or place.route in (Route.INHERIT, Route.DESCRIPTOR)


def _refusal(what: str, advice: str = "") -> ValueError:
    """The error for something that a durable run cannot have, because it needs this process."""
    problem = f"{what} does not work with submit(), since the run outlives this process"
    return ValueError(f"{problem}; {advice}" if advice else problem)


def packed(submission: Submission) -> bytes:
    _Packer(buffer := io.BytesIO()).dump(submission)
    return buffer.getvalue()


class _Packer(pickle.Pickler):
    """A pickler that avoids the classes of the user's program, which the monitor cannot import.

    An instance of such a class, for example a ``StrEnum``, is sent as the plain value that it
    extends.
    """

    def reducer_override(self, value: Any) -> Any:
        module = type(value).__module__
        if module in ("builtins", "cuprum") or module.startswith("cuprum._"):
            return NotImplemented
        if isinstance(value, os.PathLike):
            from pathlib import PurePath

            return PurePath, (os.fsdecode(value),)
        if isinstance(value, str):
            return str, (str.__str__(value),)
        for ours in (File, Retry):
            if isinstance(value, ours):
                return ours, tuple(getattr(value, each.name) for each in fields(ours))
        for kind in _PLAIN_KINDS:
            if isinstance(value, kind):
                return kind, (kind(value),)
        return NotImplemented
