"""Hypothesis strategies for faults, and for programs that misbehave."""

import sys
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from hypothesis import strategies as st

from cuprum._command.arguments import PathArg
from cuprum._command.command import Command, Pipeline
from cuprum.testing._faults import ALL, Fault
from cuprum.testing._script import Script

__all__ = ["faults", "pipelines", "scripts"]

_MOST_MEMORY = 32 << 20
_FATAL_SIGNALS = (9, 11, 6, 15)  # SIGKILL, SIGSEGV, SIGABRT and SIGTERM.


@st.composite
def scripts(
    draw: st.DrawFn,
    *,
    max_sleep: float = 3600,
    unkillable: bool = False,
    files: Sequence[PathArg] = (),
) -> Script:
    """Generate scripts for programs that misbehave.

    The scripts write output, sleep, take memory, wait for input, fail, crash, hang, ignore the stop
    signal and leave pipes open. They may also write any of the ``files``, which are real files.

    They shrink towards ``Script()``. Unless you pass ``unkillable=True``, a real process can act
    out any of them.
    """
    output = st.text(max_size=20) | st.binary(max_size=20)
    duration = st.floats(0, max_sleep)
    steps: list[st.SearchStrategy[Any]] = [
        st.tuples(st.sampled_from(["out", "err"]), output),
        st.tuples(st.just("sleep"), duration),
        st.tuples(st.just("hold_pipes"), st.none() | duration),
        st.tuples(st.sampled_from(["copy_stdin", "ignore_stop"] + ["unkillable"] * unkillable)),
        st.tuples(st.just("expect"), st.sampled_from(["\n", "y"]) | output),
        st.tuples(st.just("use_memory"), st.integers(0, _MOST_MEMORY)),
    ]
    if files:
        steps.append(st.tuples(st.just("write_file"), st.sampled_from(files), output))
    codes = st.just(0) | st.integers(0, 255)
    endings = [st.tuples(st.just("exit"), codes), st.tuples(st.just("hang"))]
    if sys.platform != "win32":
        endings.append(st.tuples(st.just("die"), st.sampled_from(_FATAL_SIGNALS)))
    script = Script()
    chosen: list[Any] = draw(st.lists(st.one_of(steps), max_size=6))
    for name, *args in chosen + draw(st.lists(st.one_of(endings), max_size=1)):
        script = getattr(script, name)(*args)
    return script


def pipelines(
    *, min_stages: int = 1, max_stages: int = 4, max_sleep: float = 3600
) -> st.SearchStrategy[Command | Pipeline]:
    """Generate commands and pipelines whose stages act out :func:`scripts`.

    They run inside ``simulate()`` with no need for ``world.on``.
    """
    commands = scripts(max_sleep=max_sleep).map(Script.command)
    stages = st.lists(commands, min_size=min_stages, max_size=max_stages)
    return stages.map(lambda each: reduce(or_, each))


def faults(*, kinds: Iterable[str] = ALL) -> st.SearchStrategy[list[Fault]]:
    """Generate lists of faults for ``simulate(faults=...)``. They shrink towards the empty list.

    A fault may hit any of the first 100 commands, but most hit the early ones.
    """
    calls = st.integers(0, 3) | st.integers(0, 15) | st.integers(0, 99)
    each = st.builds(Fault, calls, st.sampled_from(list(kinds)))
    return st.lists(each, unique_by=lambda fault: fault.call)
