"""Keeps a fork and a launch in different threads from overlapping.

A launch holds pipes that are not yet on record, ``Popen``'s own among them. A forked child that
kept a copy of one would keep it from ever ending. Each side announces itself and then waits for the
other, for a second at most, so there is no lock that an exception or a fork could leave held.
"""

from collections.abc import Callable

from cuprum._host import native

_PATIENCE = 1.0

_launches: dict[object, int] = {}
"""Those under way, each with its thread."""
_forks: dict[int, float] = {}
"""The threads that are about to fork, each with the time at which to stop waiting for it."""


def begin_launch(launch: object) -> None:
    me = native.thread.get_ident()
    _launches[launch] = me
    while _others_fork(me):
        end_launch(launch)
        native.time.sleep(0.0002)
        _launches[launch] = me


def end_launch(launch: object) -> None:
    _launches.pop(launch, None)


def is_launching() -> bool:
    """Whether a fork in this thread is ``Popen``'s own, on its way to ``exec``."""
    return native.thread.get_ident() in _launches.copy().values()


def begin_fork() -> None:
    _forks[native.thread.get_ident()] = native.time.monotonic() + _PATIENCE
    wait_briefly(lambda: not _launches)


def end_fork() -> None:
    _forks.pop(native.thread.get_ident(), None)


def forget() -> None:
    """In a forked child, which has none of the other threads."""
    _launches.clear()
    _forks.clear()


def wait_briefly(condition: Callable[[], object]) -> None:
    deadline = native.time.monotonic() + _PATIENCE
    while not condition() and native.time.monotonic() < deadline:
        native.time.sleep(0.0002)


def _others_fork(me: int) -> bool:
    now = native.time.monotonic()
    return any(thread != me and now < until for thread, until in _forks.copy().items())
