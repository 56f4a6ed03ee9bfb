"""The engine that new runs go to: this process's supervisor, unless a simulation stands in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cuprum._engine.supervisor import Supervisor
from cuprum._system import host_system

if TYPE_CHECKING:
    from cuprum._engine.engine import Engine

_supervisor = Supervisor(host_system())
_stand_ins: "list[Engine]" = []


def current_engine() -> "Engine":
    return _stand_ins[-1] if _stand_ins else _supervisor


@contextmanager
def standing_in(engine: "Engine") -> Iterator[None]:
    """For every thread: code under test must not reach real processes by way of a thread pool."""
    _stand_ins.append(engine)
    try:
        yield
    finally:
        _stand_ins.remove(engine)


def rest() -> None:
    """Have an idle supervisor give up its threads and descriptors now, not in a moment."""
    _supervisor.suspend()
    _supervisor.resume()


def _after_fork_in_child() -> None:
    global _supervisor
    _supervisor.after_fork_in_child()
    if _supervisor.orphaned:
        _supervisor = Supervisor(host_system())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _supervisor.suspend(),
        after_in_parent=lambda: _supervisor.resume(),
        after_in_child=_after_fork_in_child,
    )
