"""Combines commands, options and the context into what the engine is asked for."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import TypeVar

from cuprum._command import arguments, attributes
from cuprum._command.command import Command
from cuprum._command.environment import inherited, laid_over, naming_directory
from cuprum._command.identity import ids_for
from cuprum._command.secrets import mask, reveal, secrets_among
from cuprum._core.idle import watch_from
from cuprum._core.state import Policy, initial
from cuprum._core.timeouts import Clock, Limit
from cuprum._engine.plan import (
    MARK_VARIABLE,
    Connection,
    FilePlan,
    OutputPlan,
    Plan,
    PtyPlan,
    Route,
    StagePlan,
)
from cuprum._engine.shared import SharedRun
from cuprum._options.budget import Budget
from cuprum._options.routing import Routes
from cuprum._options.scope import current_scope
from cuprum._options.settings import Settings
from cuprum._run.observers import wants_notices

T = TypeVar("T")

LIVE_KEEP = (64 << 10, 64 << 10)

_TOKEN = os.urandom(4).hex()
_serial = count(1)


def prepare(
    commands: tuple[Command, ...],
    settings: Settings,
    routes: Routes,
    budget: Budget | None,
    live: bool,
    now: int,
) -> SharedRun:
    plan = _plan(commands, settings, routes, budget, live)
    length, window = settings.timeout, settings.idle_timeout
    timeout = None if length is None else Limit(Clock.TIMEOUT, length, now + length)
    idle = None if window is None else watch_from(window, settings.idle_on == "work", now)
    state = initial(plan.policy, timeout, idle)
    return SharedRun(plan, state._replace(budget=budget._limit()) if budget else state, now, live)


def secrets_of(commands: tuple[Command, ...], settings: Settings) -> frozenset[str]:
    overlay = current_scope.get().env + settings.env
    in_commands = (command._secrets for command in commands)
    return secrets_among(value for _, value in overlay).union(settings.secrets, *in_commands)


def _plan(
    commands: tuple[Command, ...],
    settings: Settings,
    routes: Routes,
    budget: Budget | None,
    live: bool,
) -> Plan:
    run_id = f"{_TOKEN}-{os.getpid()}-{next(_serial)}"  # The pid, as a fork copies the rest.
    scope, parent, secrets = current_scope.get(), inherited(), secrets_of(commands, settings)
    settings.secrets.update(secrets)
    mark = (MARK_VARIABLE, f"{parent.get(MARK_VARIABLE, '')} {run_id}".lstrip())
    base = parent if settings.inherit_env else {}
    files, outputs, tables = _connect(len(commands), routes, bool(settings.pty))
    stages = []
    for command, table in zip(commands, tables, strict=True):
        cwd = next((c for c in (command._cwd, settings.cwd, scope.cwd) if c is not None), None)
        cwd = None if cwd is None else arguments.absolute(cwd)
        pwd = naming_directory(cwd) if settings.inherit_env and not settings.standard else ()
        stages.append(
            StagePlan(
                argv=tuple(map(reveal, command._argv)),
                shown=command._shown(secrets),
                cwd=cwd,
                env=laid_over(base, (*pwd, *scope.env, *settings.env, *command._env, mark)),
                shell=command._shell,
                descriptors=table | _passed(command, settings),
                mask=partial(mask, secrets=secrets),
                popen=settings.standard or _attributes(command, settings),
                standard=bool(settings.standard),
            )
        )
    keep = None if settings.keep is None else (settings.keep.head, settings.keep.tail)
    return Plan(
        run_id=run_id,
        stages=tuple(stages),
        policy=_policy(commands, settings, routes, outputs),
        files=files,
        outputs=outputs,
        allowed=scope.allowed,
        max_output=settings.max_output,
        keep=LIVE_KEEP if live and "keep" not in vars(settings) else keep,
        terminal=settings.terminal,
        spare=settings.spare,
        names_stop_signal="stop_signal" in vars(settings),
        pty=PtyPlan(**vars(settings.pty)) if settings.pty else None,
        observed=wants_notices(scope.observers),
        budget=None if budget is None else budget._limit,
        secrets=settings.secrets,
        codec=(settings.encoding, settings.errors),
    )


def _policy(
    commands: tuple[Command, ...], settings: Settings, routes: Routes, outputs: Sequence[OutputPlan]
) -> Policy:
    writers = [routes.outputs[output.stream].writer for output in outputs]
    atomic = [n for n, each in enumerate(writers) if isinstance(each, FilePlan) and each.atomic]
    return Policy(
        ok_codes=tuple(command._ok_codes for command in commands),
        outputs=len(outputs),
        fed=routes.stdin is None,
        fail_fast=settings.fail_fast,
        grace=settings.grace,
        drain=settings.drain,
        stop_signal=settings.stop_signal,
        leftovers=settings.leftovers,
        limits=settings.limits,
        stages_only=settings.stop_target == "stages",
        atomic_outputs=tuple(atomic),
    )


def _own_or(own: T | None, the_runs: T | None) -> T | None:
    return the_runs if own is None else own


def _attributes(command: Command, settings: Settings) -> dict[str, object]:
    ids = ids_for(
        _own_or(command._user, settings.user),
        _own_or(command._group, settings.group),
        _own_or(command._extra_groups, settings.extra_groups),
    )
    umask = _own_or(command._umask, settings.umask)
    return ids if umask is None else {**ids, "umask": umask}


def _passed(command: Command, settings: Settings) -> dict[int, Connection]:
    """Checked now, before a descriptor that the run opens can take a closed one's number."""
    numbers = attributes.open_descriptors("pass_fds", _own_or(command._pass_fds, settings.pass_fds))
    return {number: Connection(Route.DESCRIPTOR, number) for number in numbers or () if number > 2}


def _connect(
    stages: int, routes: Routes, pty: bool
) -> tuple[tuple[FilePlan, ...], tuple[OutputPlan, ...], list[dict[int, Connection]]]:
    """The files to open, the pipes to read, and each stage's table of descriptors."""
    places = [routes.stdin, *(each.direct or each.writer for each in routes.outputs.values())]
    files = tuple(place for place in places if isinstance(place, FilePlan))
    outputs: list[OutputPlan] = []

    def direct(place: Connection | FilePlan) -> Connection:
        return Connection(Route.FILE, files.index(place)) if isinstance(place, FilePlan) else place

    def output(stream: str, stage: int) -> Connection:
        route = routes.outputs[stream]
        if route.direct is not None:
            return direct(route.direct)
        outputs.append(OutputPlan(stream, stage, route.captured))
        on_pty = pty and stream == "stdout"
        return Connection(Route.PTY) if on_pty else Connection(Route.OUTPUT, len(outputs) - 1)

    fed = Connection(Route.PTY if pty else Route.FROM_PIPE)
    first, last = direct(routes.stdin or fed), output("stdout", stages - 1)
    tables = [
        {
            0: Connection(Route.FROM_PIPE, stage) if stage else first,
            1: Connection(Route.TO_PIPE, stage + 1) if stage + 1 < stages else last,
            2: output("stderr", stage) if routes.stderr else last,
        }
        for stage in range(stages)
    ]
    return files, tuple(outputs), tables
