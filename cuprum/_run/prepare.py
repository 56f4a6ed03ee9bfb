"""Combines commands, options and the context into what the engine is asked for."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import TypeVar

from cuprum._command import arguments, attributes
from cuprum._command.command import Command, FileArgument, FixedData, Pipeline
from cuprum._command.composition import Node, Transform, flatten
from cuprum._command.environment import inherited, laid_over, naming_directory
from cuprum._command.identity import ids_for, login_variables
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
from cuprum._io.transforming import apply
from cuprum._options.budget import Budget
from cuprum._options.routing import Routes
from cuprum._options.scope import current_scope
from cuprum._options.settings import Settings
from cuprum._run.observers import wants_notices
from cuprum._run.wiring import Wiring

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
    is_retry: bool,
) -> SharedRun:
    plan = _plan(commands, settings, routes, budget, live)._replace(is_retry=is_retry)
    length, window = settings.timeout, settings.idle_timeout
    timeout = None if length is None else Limit(Clock.TIMEOUT, length, now + length)
    idle = None if window is None else watch_from(window, settings.idle_on == "work", now)
    state = initial(plan.policy, timeout, idle)
    return SharedRun(plan, state._replace(budget=budget._limit()) if budget else state, now, live)


def secrets_of(commands: tuple[Command, ...], settings: Settings) -> frozenset[str]:
    overlay = current_scope.get().env + settings.env
    in_commands = (command._secrets for command in commands)
    return secrets_among(value for _, value in overlay).union(settings.secrets, *in_commands)


def label_of(settings: Settings, secrets: frozenset[str]) -> str | None:
    return settings.label and mask(settings.label, secrets)


def directory_of(command: Command, settings: Settings) -> str | None:
    """As after a ``cd`` to that of the scope, then the run's, and then the command's own."""
    return arguments.within(arguments.within(current_scope.get().cwd, settings.cwd), command._cwd)


def _file_arguments(node: Node, settings: Settings) -> dict[int, tuple[str | bytes | int, ...]]:
    pipes = (producer + 1 for producer in node.producers)

    def planned(part: arguments.Word | FixedData | Pipeline) -> str | bytes | int:
        if isinstance(part, FixedData):
            return settings.encoder(set())(part.value)
        return next(pipes) if isinstance(part, Pipeline) else reveal(part)

    words = enumerate(node.command._argv)
    return {n: tuple(map(planned, w._parts)) for n, w in words if isinstance(w, FileArgument)}


def _plan(
    commands: tuple[Command, ...],
    settings: Settings,
    routes: Routes,
    budget: Budget | None,
    live: bool,
) -> Plan:
    run_id = f"{_TOKEN}-{os.getpid()}-{next(_serial)}"  # The pid, as a fork copies the rest.
    scope, parent, secrets = current_scope.get(), inherited(), secrets_of(commands, settings)
    marks = " ".join(filter(None, (parent.get(MARK_VARIABLE), settings.outer_run, run_id)))
    base = parent if settings.inherit_env else {}
    nodes = flatten(commands)
    wiring = Wiring(nodes, len(commands) - 1, settings, routes)
    stages = []
    for node, table in zip(nodes, wiring.tables, strict=True):
        command = node.command
        shown = command._shown(secrets)
        if isinstance(command, Transform):
            function = partial(apply, command, settings)
            stages.append(StagePlan(shown, shown, None, {}, False, table, function=function))
            continue
        cwd = directory_of(command, settings)
        cwd = None if cwd is None else arguments.absolute(cwd)
        pwd_applies = settings.inherit_env and not settings.standard
        pwd = naming_directory(cwd) if pwd_applies else ()
        login = login_variables(_own_or(command._user, settings.user)) if pwd_applies else ()
        overlay = (*pwd, *login, *scope.env, *settings.env, *command._env, (MARK_VARIABLE, marks))
        stages.append(
            StagePlan(
                argv=tuple("" if isinstance(w, FileArgument) else reveal(w) for w in command._argv),
                shown=shown,
                cwd=cwd,
                env=laid_over(base, overlay),
                shell=command._shell,
                descriptors=table | _passed(command, settings),
                popen=settings.standard or _attributes(command, settings),
                files=_file_arguments(node, settings),
                paths=tuple(
                    os.path.join(cwd or "", word)
                    for word in command._argv
                    if isinstance(word, arguments.PathWord)
                ),
                given_cwd=command._cwd or settings.cwd or scope.given_cwd,
                standard=bool(settings.standard),
            )
        )
    keeps_unread = live and "keep" not in vars(settings)
    keep = None if settings.keep is None else (settings.keep.head, settings.keep.tail)
    known = set() if settings.session_secrets is None else settings.session_secrets
    known |= secrets
    return Plan(
        run_id=run_id,
        stages=tuple(stages),
        policy=_policy(nodes, len(commands), settings, routes, wiring.outputs),
        files=tuple(wiring.files),
        umasks=tuple(wiring.umasks),
        outputs=tuple(wiring.outputs),
        allowed=scope.allowed,
        max_output=settings.max_output,
        keep=LIVE_KEEP if keeps_unread else keep,
        keeps_unread=keeps_unread,
        terminal=settings.terminal,
        spare=settings.spare,
        label=label_of(settings, secrets),
        outer_run=settings.outer_run,
        names_stop_signal="stop_signal" in vars(settings),
        pty=PtyPlan(**vars(settings.pty)) if settings.pty else None,
        observed=wants_notices(scope.observers),
        budget=None if budget is None else budget._limit,
        secrets=known,
        codec=(settings.encoding, settings.errors),
    )


def _policy(
    nodes: list[Node], main: int, settings: Settings, routes: Routes, outputs: Sequence[OutputPlan]
) -> Policy:
    atomic = [
        index
        for index, output in enumerate(outputs)
        if any(isinstance(each, FilePlan) and each.atomic for each in output.writers)
    ]
    return Policy(
        ok_codes=tuple(node.command._ok_codes for node in nodes),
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
        substituted=len(nodes) - main,
        waits_for_pipes=settings.standard is not None,
        functions=tuple(n for n, node in enumerate(nodes) if isinstance(node.command, Transform)),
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
