"""The ``trace`` and ``dry_run`` options, which print a command before it starts or in its place.

``trace_line`` writes a run as a line of bash. ``DryRun`` is the call that prints that line and
starts nothing.
"""

import os
import shlex

from cuprum._command.command import (
    Command,
    as_pasted,
    spec_of,
    with_spec,
)
from cuprum._command.composition import Transform
from cuprum._command.display import one_line
from cuprum._command.secrets import mask
from cuprum._engine.plan import NULL_DEVICE, FilePlan
from cuprum._io.delivery import FULL_SINK_RETRY, traced
from cuprum._io.sinks import Sink
from cuprum._options.routing import OutputRoute, output_route
from cuprum._options.settings import Settings
from cuprum._remote.planning import remote_directory_of, via_of
from cuprum._run.invocation import Invocation
from cuprum._run.planning import PlannedRun, directory_of
from cuprum._run.recording import skipped
from cuprum._system.engines import current_engine


def trace_line(planned: PlannedRun) -> str:
    """The line to print for a run: the bash command that would do the same, with secrets masked.

    It includes what the run's options and scopes add, such as a directory or a redirection.
    """
    commands, settings, routes = planned.request.commands, planned.request.settings, planned.routes
    secrets = frozenset(planned.secrets)
    stages = [as_pasted(_with_run_options(command, settings), secrets) for command in commands]
    if isinstance(routes.stdin, FilePlan):
        stages[0] += f" < {_quoted(routes.stdin, secrets)}"
    output = _redirection("", routes.stdout, secrets)
    errors = _redirection("2", routes.stderr, secrets) if "stderr" in settings.given else ""
    # The run's stderr is that of every stage, so a pipeline that redirects it goes in braces.
    is_braced = bool(errors) and len(stages) > 1
    stages[-1] += "" if is_braced else output + errors
    for index, command in enumerate(commands):
        if (own := spec_of(command).stderr) is not None:
            stages[index] += _redirection("2", output_route("stderr", own, settings), secrets)
    text = " | ".join(stages)
    return f"+ {one_line(f'{{ {text}; }}{output}{errors}' if is_braced else text)}\n"


def _with_run_options(command: Command, settings: Settings) -> Command:
    """A copy of the command that also carries what the run's options and scopes set for it."""
    if isinstance(command, Transform):
        return command
    spec, via = spec_of(command), via_of(command, settings)
    cwd = (directory_of if via is None else remote_directory_of)(command, settings)
    env = tuple(dict(settings.scope.env + settings.env + spec.env).items())
    unset = [name for name in ("user", "group", "umask") if getattr(spec, name) is None]
    the_runs = {name: getattr(settings, name) for name in unset}
    return with_spec(command, via=via, cwd=cwd, env=env, **the_runs)


def _redirection(number: str, output: OutputRoute | None, secrets: frozenset[str]) -> str:
    """The bash redirection for one output. ``number`` is ``""`` for stdout and ``"2"`` for stderr.

    It is empty for a destination that a shell cannot express, such as a capture or a Python sink.
    """
    if output is None:
        return " 2>&1"
    if output.direct == NULL_DEVICE:
        return f" {number}> {os.devnull}"
    files = [each for each in (output.direct, *output.writers) if isinstance(each, FilePlan)]
    if not files:
        return ""
    *copies, last = files
    target = f"{'>>' if last.append else '>'} {_quoted(last, secrets)}"
    if not copies:
        return f" {number}{target}"
    tees = " | ".join(f"tee{' -a' * file.append} {_quoted(file, secrets)}" for file in copies)
    return f" {number}> >({tees} {target})"


def _quoted(file: FilePlan, secrets: frozenset[str]) -> str:
    return shlex.quote(mask(file.path, secrets))


class DryRun(Invocation):
    """A call that prints its command, starts nothing, and ends with a ``SKIPPED`` result.

    It has to wait only if the program's stderr is too full to take the line.
    """

    def __init__(self, planned: PlannedRun) -> None:
        self.engine, self.listeners = current_engine(), []
        self._planned = planned
        self._stalled: Sink | None = None
        """The sink that holds the rest of the line, if stderr did not take all of it at once."""

    def begin(self) -> None:
        self._stalled = traced(trace_line(self._planned), self._planned.request.settings)

    def poll(self) -> int | None:
        if self._stalled is not None and not self._stalled.push():
            return self.engine.now() + FULL_SINK_RETRY
        self.result = self.result or skipped(self._planned, self.engine.now())
        return None

    def interrupt(self, interruption: BaseException) -> None:
        if self._stalled is not None:
            self._stalled.close()
