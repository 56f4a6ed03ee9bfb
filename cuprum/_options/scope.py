"""Defaults for the runs in a block."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Unpack

from cuprum._command import arguments
from cuprum._command.arguments import Env, PathArg
from cuprum._command.command import program_name
from cuprum._command.environment import revealed
from cuprum._command.via import refuse_nesting
from cuprum._engine.plan import Allowed, Environment
from cuprum._options.checks import callback
from cuprum._options.options import Defaults
from cuprum._options.settings import Scope, checked, current_scope
from cuprum._results.events import Event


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

    If the main thread enters it outside any task, threads that start in the block follow it too.

    ``allow`` lists the programs that may start, compared by the path that the look-up gives. An
    inner scope can only narrow it. It guards against mistakes, and is no sandbox.

    ``observe`` gets the events of :mod:`cuprum.events`, as do the observers of outer scopes. Its
    exceptions are logged, and harm no run.

    ``options`` may be ``timeout``, ``idle_timeout``, ``idle_on``, ``limits``, ``grace``, ``drain``,
    ``max_output``, ``echo``, ``mask_output``, ``retry``, ``trace``, ``dry_run`` and ``via``. A
    run's own option wins.
    """
    inner = current_scope.get(to_extend=True)
    outer_via = inner.options.get("via")
    inner = inner._replace(options={**inner.options, **checked("scope", options)})
    if others := sorted(options.keys() - Defaults.__optional_keys__):
        raise TypeError(f"scope() cannot set {others[0]!r}; give it to each run")
    refuse_nesting(options.get("via"), outer_via)
    if cwd is not None:
        given = arguments.path("cwd", cwd)
        joined = arguments.absolute(os.path.join(inner.cwd or "", given))
        remote_cwd = os.path.join(inner.remote_cwd or "", given)
        inner = inner._replace(cwd=joined, given_cwd=given, remote_cwd=remote_cwd)
    inner = inner._replace(env=inner.env + arguments.overlay("env", env))
    if allow is not None:
        inner = inner._replace(allowed=(*inner.allowed, _allowed(allow, inner)))
    if observe is not None:
        callback("observe", observe)
        inner = inner._replace(observers=(*inner.observers, observe))
    with current_scope.set_to(inner):
        yield


def _allowed(allow: object, scope: Scope) -> Allowed:
    if isinstance(allow, str | bytes) or not isinstance(allow, Iterable):
        raise TypeError("allow must be a collection of programs, such as ['git']")
    names = [program_name("a program in allow", program) for program in allow]
    here = scope.cwd or ""
    paths = [arguments.absolute(os.path.join(here, n)) if os.path.dirname(n) else n for n in names]
    return Allowed(
        tuple(paths), Environment(False, Environment(True, revealed(scope.env)).as_dict())
    )
