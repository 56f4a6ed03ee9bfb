"""Combines commands, options and the context into what the engine is asked for."""

import os
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from cuprum._command import arguments
from cuprum._command.command import Command
from cuprum._command.environment import inherited, laid_over
from cuprum._command.secrets import NO_SECRETS, reveal, secrets_among
from cuprum._core.idle import watch_from
from cuprum._core.state import Policy, State, initial
from cuprum._core.timeouts import Clock, Limit
from cuprum._engine.plan import MARK_VARIABLE, Plan, StagePlan, sources_of
from cuprum._options.options import Settings
from cuprum._options.routing import Routes
from cuprum._options.scope import Scope

if TYPE_CHECKING:
    from cuprum._options.budget import Budget

LIVE_KEEP = (64 << 10, 64 << 10)

_TOKEN = os.urandom(4).hex()
_serial = count(1)
_ok_codes_of = attrgetter("_ok_codes")
_TIMEOUT = Clock.TIMEOUT


def secrets_of(commands: tuple[Command, ...], settings: Settings, scope: Scope) -> frozenset[str]:
    overlay = scope.env + settings.env
    secrets = secrets_among([value for _, value in overlay]) if overlay else NO_SECRETS
    for command in commands:
        secrets |= command._secrets
    return secrets


def make_plan(
    commands: tuple[Command, ...],
    settings: Settings,
    routes: Routes,
    scope: Scope,
    secrets: frozenset[str],
    budget: "Budget | None",
    *,
    live: bool,
    observed: bool,
) -> Plan:
    run_id = f"{_TOKEN}-{os.getpid()}-{next(_serial)}"  # The pid, as a fork copies the rest.
    parent = inherited()
    marks = f"{parent.get(MARK_VARIABLE, '')} {run_id}".lstrip()
    base = laid_over(parent if settings.inherit_env else {}, scope.env + settings.env)
    usual_cwd = scope.cwd if settings.cwd is None else settings.cwd
    stages = []
    for command in commands:
        env = laid_over(base, command._env)
        cwd = usual_cwd if command._cwd is None else command._cwd
        cwd = None if cwd is None else arguments.absolute(cwd)
        argv: Any = command._argv
        shown = argv
        if secrets:
            argv, shown = tuple(map(reveal, argv)), command._shown(secrets)
        stages.append(StagePlan(argv, shown, cwd, env, marks, command._shell))
    keep = None if settings.keep is None else (settings.keep.head, settings.keep.tail)
    fed, reads_stdout, reads_stderr = routes.ours
    return Plan(
        run_id,
        tuple(stages),
        routes.stdin,
        routes.stdout,
        routes.stderr,
        scope.allowed,
        settings.max_output,
        LIVE_KEEP if live and "keep" not in vars(settings) else keep,
        settings.terminal,
        live,
        observed,
        None if budget is None else budget._limit,
        fed,
        sources_of(len(stages), reads_stdout, reads_stderr),
    )


def first_state(commands: tuple[Command, ...], settings: Settings, plan: Plan, now: int) -> State:
    policy = Policy(
        tuple(map(_ok_codes_of, commands)),
        len(plan.sources),
        plan.fed,
        settings.fail_fast,
        settings.grace,
        settings.drain,
        settings.stop_signal,
        settings.leftovers,
    )
    length, window = settings.timeout, settings.idle_timeout
    timeout = None if length is None else Limit(_TIMEOUT, length, now + length)
    idle = None if window is None else watch_from(window, settings.idle_on == "work", now)
    return initial(policy, timeout, idle)
