"""Defaults for the runs in a block."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Unpack

from cuprum._command import arguments
from cuprum._command.arguments import Env, Overlay, PathArg
from cuprum._command.command import program_name
from cuprum._command.environment import inherited, laid_over
from cuprum._engine.plan import Allowed
from cuprum._options.checks import callback
from cuprum._options.options import Defaults
from cuprum._options.settings import checked, scope_defaults
from cuprum._results.events import Event


class Scope(NamedTuple):
    """What the scopes around a run add up to. It is immutable, and follows the context."""

    cwd: str | None = None
    given_cwd: str | None = None
    """The innermost one as it was given, before it was joined to those around it."""
    env: Overlay = ()
    allowed: tuple[Allowed, ...] = ()
    observers: tuple[Callable[[Event], object], ...] = ()


_NO_SCOPE = Scope()
current_scope = ContextVar("cuprum_scope", default=_NO_SCOPE)


@contextmanager
def scope(
    *,
    cwd: PathArg | None = None,
    env: Env | None = None,
    allow: Iterable[PathArg] | None = None,
    observe: Callable[[Event], object] | None = None,
    **options: Unpack[Defaults],
) -> Iterator[None]:
    """Defaults for the runs in the block, and in tasks started from it.

    ``allow`` lists the programs that may start, compared by the path that the look-up gives. An
    inner scope can only narrow it. It guards against mistakes, and is no sandbox.

    ``observe`` gets the events of :mod:`cuprum.events`, as do the observers of outer scopes. Its
    exceptions are logged, and harm no run.

    ``options`` may be ``timeout``, ``idle_timeout``, ``idle_on``, ``limits``, ``grace``, ``drain``,
    ``max_output``, ``echo``, ``mask_output``, ``retry``, ``trace`` and ``dry_run``. A run's own
    option wins.
    """
    defaults = {**scope_defaults.get(), **checked("scope", options)}
    if others := sorted(options.keys() - Defaults.__optional_keys__):
        raise TypeError(f"scope() cannot set {others[0]!r}; give it to each run")
    inner = current_scope.get()
    if cwd is not None:
        given = arguments.path("cwd", cwd)
        joined = arguments.absolute(os.path.join(inner.cwd or "", given))
        inner = inner._replace(cwd=joined, given_cwd=given)
    inner = inner._replace(env=inner.env + arguments.overlay("env", env))
    if allow is not None:
        inner = inner._replace(allowed=(*inner.allowed, _allowed(allow, inner)))
    if observe is not None:
        callback("observe", observe)
        inner = inner._replace(observers=(*inner.observers, observe))
    tokens = current_scope.set(inner), scope_defaults.set(defaults)
    try:
        yield
    finally:
        current_scope.reset(tokens[0])
        scope_defaults.reset(tokens[1])


def _allowed(allow: object, scope: Scope) -> Allowed:
    if isinstance(allow, str | bytes) or not isinstance(allow, Iterable):
        raise TypeError("allow must be a collection of programs, such as ['git']")
    names = [program_name("a program in allow", program) for program in allow]
    here = scope.cwd or ""
    paths = [arguments.absolute(os.path.join(here, n)) if os.path.dirname(n) else n for n in names]
    return Allowed(tuple(paths), laid_over(inherited(), scope.env))
