"""What ``trace`` and ``dry_run`` print, and which runs a dry run leaves out."""

import os
import shlex
from dataclasses import replace

from cuprum._command.command import Command
from cuprum._command.composition import Transform, flatten
from cuprum._command.display import one_line
from cuprum._command.secrets import mask
from cuprum._engine.plan import Connection, FilePlan, Route
from cuprum._options.routing import OutputRoute, Routes, output_route
from cuprum._options.scope import current_scope
from cuprum._options.settings import Settings
from cuprum._run.prepare import directory_of, secrets_of


def is_skipped(commands: tuple[Command, ...], settings: Settings, routes: Routes) -> bool:
    """A dry run still runs what only reads: commands that say so, and that write no file for us."""
    if not settings.dry_run:
        return False
    programs = [node.command for node in flatten(commands) if type(node.command) is not Transform]
    outputs = [*routes.outputs.values(), *(_own_stderr(each, settings) for each in programs)]
    only_reads = bool(programs) and all(each._read_only for each in programs)
    return not only_reads or any(_files_of(output) for output in outputs if output)


def trace_line(commands: tuple[Command, ...], settings: Settings, routes: Routes) -> str:
    """The run as bash would have to be given it, with what its options and its scopes add."""
    secrets = secrets_of(commands, settings)
    stages = [_completed(command, settings)._pasted(secrets) for command in commands]
    if isinstance(routes.stdin, FilePlan):
        stages[0] += f" < {_quoted(routes.stdin, secrets)}"
    output = _redirection("", routes.stdout, secrets)
    errors = _redirection("2", routes.stderr, secrets) if "stderr" in settings.given else ""
    # The run's stderr is that of every stage, so a pipeline that redirects it goes in braces.
    is_braced = bool(errors) and len(stages) > 1
    stages[-1] += "" if is_braced else output + errors
    for index, command in enumerate(commands):
        if command._stderr is not None:
            stages[index] += _redirection("2", _own_stderr(command, settings), secrets)
    text = " | ".join(stages)
    return f"+ {one_line(f'{{ {text}; }}{output}{errors}' if is_braced else text)}\n"


def _completed(command: Command, settings: Settings) -> Command:
    if isinstance(command, Transform):
        return command
    return replace(
        command,
        _cwd=directory_of(command, settings),
        _env=tuple(dict(current_scope.get().env + settings.env + command._env).items()),
        _user=settings.user if command._user is None else command._user,
        _group=settings.group if command._group is None else command._group,
        _umask=settings.umask if command._umask is None else command._umask,
    )


def _own_stderr(command: Command, settings: Settings) -> OutputRoute | None:
    return None if command._stderr is None else output_route("stderr", command._stderr, settings)


def _redirection(number: str, output: OutputRoute | None, secrets: frozenset[str]) -> str:
    """Empty for what a shell has no words for, such as capturing or a Python sink."""
    if output is None:
        return " 2>&1"
    if output.direct == Connection(Route.DEVNULL):
        return f" {number}> {os.devnull}"
    files = _files_of(output)
    if not files:
        return ""
    *copies, last = files
    target = f"{'>>' if last.append else '>'} {_quoted(last, secrets)}"
    if not copies:
        return f" {number}{target}"
    tees = " | ".join(f"tee{' -a' * file.append} {_quoted(file, secrets)}" for file in copies)
    return f" {number}> >({tees} {target})"


def _files_of(output: OutputRoute) -> list[FilePlan]:
    return [each for each in (output.direct, *output.writers) if isinstance(each, FilePlan)]


def _quoted(file: FilePlan, secrets: frozenset[str]) -> str:
    return shlex.quote(mask(file.path, secrets))
