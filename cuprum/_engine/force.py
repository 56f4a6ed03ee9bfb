"""The last resort when the engine itself has failed.

It does without the reducer, the timers and the workers, since any of them may be at fault.
"""

import time
from collections.abc import Sequence
from contextlib import suppress

from cuprum._core.state import Reach
from cuprum._engine.input import WriteEnds
from cuprum._engine.output import Readers
from cuprum._engine.system import Child, ProcessTree, Query, System

_PATIENCE = 0.5


def end_by_force(
    system: System,
    tree: ProcessTree | None,
    unreaped: Sequence[Child],
    children: Sequence[Child],
    pipes: Sequence[Readers | WriteEnds],
) -> None:
    for child in unreaped:
        with suppress(Exception):
            child.kill()
    if tree is not None:
        with suppress(Exception):
            for member in system.search([Query(tree, Reach.EVERYTHING)])[0].members:
                member.kill()
    deadline = time.monotonic() + _PATIENCE
    for child in children:
        with suppress(Exception):
            while child in unreaped and child.reap() is None and time.monotonic() < deadline:
                time.sleep(0.001)
        with suppress(Exception):
            child.release()
    for ends in pipes:
        for index in ends.open_indices():
            with suppress(Exception):
                ends.close(index)
