"""Keeps a fork and a launch in different threads from overlapping.

A launch holds pipes that are not yet on record, ``Popen``'s own among them. A forked child that
kept a copy of one would keep it from ever ending. Each side announces itself and then waits for the
other, for a second at most, so there is no lock that an exception or a fork could leave held.
"""

from collections.abc import Callable

from cuprum._host import native

_LONGEST_WAIT = 1.0

_launches: set[object] = set()
"""The launches that are under way, in any thread."""
_forks: dict[int, float] = {}
"""The threads that are about to fork, each with the time at which to stop waiting for it."""
_this_thread = native.thread._local()  # noqa: SLF001 (gevent patches threading.local.)


def begin_launch(launch: object) -> None:
    me = native.thread.get_ident()
    # We announce the launch and then look for forks, and ``begin_fork`` does the reverse, so at
    # least one sees the other. If both do, the launch steps back and the fork goes first.
    _launches.add(launch)
    while _others_fork(me):
        _launches.discard(launch)
        native.time.sleep(0.0002)
        _launches.add(launch)
    _own_launches().add(launch)


def end_launch(launch: object) -> None:
    _own_launches().discard(launch)
    _launches.discard(launch)


def is_launching() -> bool:
    """Whether a fork in this thread is ``Popen``'s own, on its way to ``exec``."""
    return bool(_own_launches())


def forking_pid() -> int | None:
    """In a child's fork hook, its parent's pid. ``getppid`` loses that if the parent exits at once.

    None if the fork was made from C, without the hook that comes before it.
    """
    pid: int | None = getattr(_this_thread, "forking_pid", None)
    return pid


def begin_fork() -> None:
    _this_thread.forking_pid = native.os.getpid()
    _forks[native.thread.get_ident()] = native.time.monotonic() + _LONGEST_WAIT
    wait_briefly(lambda: not _launches)


def end_fork() -> None:
    _this_thread.forking_pid = None
    _forks.pop(native.thread.get_ident(), None)


def forget() -> None:
    """In a forked child, which has none of the other threads.

    Without the GIL, one of those may have been left holding the lock of either container.
    """
    global _launches, _forks
    _launches, _forks = set(), {}
    _own_launches().clear()
    _this_thread.forking_pid = None


def wait_briefly(condition: Callable[[], object]) -> None:
    deadline = native.time.monotonic() + _LONGEST_WAIT
    while not condition() and native.time.monotonic() < deadline:
        native.time.sleep(0.0002)


def _others_fork(me: int) -> bool:
    now = native.time.monotonic()
    return any(thread != me and now < until for thread, until in _forks.copy().items())


def _own_launches() -> set[object]:
    """This thread's launches. A forked child can read these safely, whereas another thread may have
    been changing ``_launches`` at the moment of the fork."""
    launches: set[object] = vars(_this_thread).setdefault("launches", set())
    return launches
