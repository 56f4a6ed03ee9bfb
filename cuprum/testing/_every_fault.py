"""``every_fault``, which tries a scenario under each fault in turn and reports what broke."""

import inspect
import subprocess as standard
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from cuprum._command.display import describe
from cuprum._results.errors import CuprumError
from cuprum.testing._faults import ALL, KINDS, Fault
from cuprum.testing._world import World, simulate


def every_fault(
    scenario: Callable[[World], Any],
    *,
    kinds: Iterable[str] = ALL,
    subprocess: bool = False,
    backend: str = "asyncio",
) -> None:
    """Test how your code copes when each of its commands goes wrong in each possible way.

    This calls ``scenario(world)`` once with no fault, and then once for each command and each of
    the ``kinds`` of :ref:`fault <faults>`. Every call gets a new :class:`World`. An async scenario
    is run by :meth:`World.run`, on the ``backend`` that you give. ``subprocess`` means the same as
    for :func:`simulate`.

    The scenario may raise the error that the fault causes. The test fails for a failed assertion, a
    wait that can never end, or any other exception. One ``AssertionError`` then lists all the
    failures, each with the :class:`Fault` that repeats it.
    """

    def play(*faults: Fault) -> tuple[World, BaseException | None]:
        try:
            with simulate(subprocess=subprocess, faults=faults) as world:
                if inspect.isawaitable(started := scenario(world)):
                    world.run(lambda: started, backend=backend)
        except KeyboardInterrupt:  # This one is real, since a world ends its own.
            raise
        except BaseException as error:
            return world, error
        return world, None

    wanted = [Fault(0, kind).kind for kind in kinds]
    happy, error = play()
    if isinstance(error, Exception | SystemExit):
        raise AssertionError(f"fails with no fault: {_in_words(error)}") from error
    if error is not None:  # A test runner raises such an error to skip a test.
        raise error
    dispatcher = happy._dispatcher  # noqa: SLF001 (users must not see it.)
    if not dispatcher.asked:
        raise AssertionError("the scenario ran no simulated command; does it need subprocess=True?")
    asked = sorted(dispatcher.asked.items())
    faults = [Fault(n, k) for n, stage in asked for k in dispatcher.kinds_for(stage) if k in wanted]
    if not faults:
        raise AssertionError(f"none of the kinds {wanted} applies to the scenario's commands")
    findings: dict[str, BaseException] = {}
    for fault in faults:
        world, error = play(fault)
        # Threads may start their commands in another order than they did without the fault.
        if (struck := world._dispatcher.asked.get(fault.call)) is None:  # noqa: SLF001
            raise AssertionError(f"{fault} never struck; is the scenario repeatable?")
        if error is not None and not _is_expected(error, fault.kind, struck.argv[0]):
            what = f"call {fault.call}, {describe([struck.shown])}, {KINDS[fault.kind]}"
            findings[f"fails when {what}: {_in_words(error)}  [{fault}]"] = error
    if findings:
        raise AssertionError("\n".join(findings)) from next(iter(findings.values()))


def _is_expected(error: BaseException, kind: str, program: str) -> bool:
    """Whether an error only passes on the news of the fault."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_expected(each, kind, program) for each in error.exceptions)
    if isinstance(error, SystemExit):
        return bool(error.code)
    if isinstance(error, FileNotFoundError) and (kind, error.filename) == ("missing", program):
        return True
    too_slow = getattr(sys.modules.get("trio"), "TooSlowError", TimeoutError)
    timeouts = (TimeoutError, too_slow) if kind == "hang" else ()
    if isinstance(error, (CuprumError, standard.SubprocessError, *timeouts)):
        return True
    cause = None if isinstance(error, AssertionError) else error.__cause__
    return cause is not None and _is_expected(cause, kind, program)


def _in_words(error: BaseException) -> str:
    """One line about an error. For a bare ``assert`` that is its source, and not pytest's account
    of the values, which may hold a temporary path that differs from one time to the next."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error).partition("\n")[0]
    if not isinstance(error, AssertionError):
        return f"{type(error).__name__}: {text}"
    source = traceback.extract_tb(error.__traceback__)[-1].line or "an assertion failed"
    return text if text and not text.startswith("assert ") else source
