"""Keeps a fork in one thread from overlapping with a launch in another.

A *launch* is the opening of a run's pipes and the spawning of its stages. A forked child gets a
copy of every descriptor, and our fork hook closes those that we have on record. But during a launch
some pipes are not on record, ``Popen``'s own among them. If a forked child kept the write end of
such a pipe, its reader would not see the end of the file for as long as that child lived.

A lock would keep the two apart, but an exception from a signal handler, or the fork itself, could
leave the lock held for good. So each side first announces itself, and then looks for the other:

- A launch adds itself to ``_launches``, and then looks at ``_forks``.
- A fork adds itself to ``_forks``, and then looks at ``_launches``.

However the steps interleave, at least one side sees the other and waits. If either looked before it
announced, both could find nothing and go ahead. If both see each other, the launch withdraws its
announcement and the fork goes first. Neither waits more than a second for the other, so a side that
is stuck, or never says that it has finished, cannot hang the program.
"""

from collections.abc import Callable

from cuprum._host import native

_LONGEST_WAIT = 1.0

_launches: set[object] = set()
"""The launches that are under way, in any thread."""
_forks: dict[int, float] = {}
"""The threads that are about to fork, each with the time at which to stop waiting for it."""


class _ThisThread(native.thread._local):  # noqa: SLF001 (gevent patches threading.local.)
    """What each thread knows of its own launches and forks."""

    forking_pid: int | None = None
    """In a forked child's hook, the pid of the process that forked. ``getppid`` would give another
    if the parent had already exited. It is None if C code forked without running our hook first."""
    launches: frozenset[object] = frozenset()
    """These are kept apart from ``_launches`` so that a forked child can read them safely. Another
    thread may have been changing ``_launches`` at the moment of the fork."""


this_thread = _ThisThread()


def begin_launch(launch: object) -> None:
    """Wait until no other thread is about to fork, and hold forks off until ``end_launch``.

    ``launch`` is any object that identifies this launch.
    """
    # We must be in ``_launches`` each time that we look for forks. We must be out of it while we
    # sleep, or the fork would be waiting for us while we waited for it.
    _launches.add(launch)
    while _forks and _others_fork():
        _launches.discard(launch)
        native.time.sleep(0.0002)
        _launches.add(launch)
    this_thread.launches |= {launch}


def end_launch(launch: object) -> None:
    """Let forks go ahead again. It is harmless to call this twice, or without ``begin_launch``."""
    this_thread.launches -= {launch}
    _launches.discard(launch)


def is_launching() -> bool:
    """Whether this thread is in the middle of a launch.

    The fork hooks take that to mean that the fork is ``Popen``'s own, on its way to ``exec``.
    """
    return bool(this_thread.launches)


def begin_fork() -> None:
    """Announce that this thread is about to fork, and wait for the launches under way to end."""
    this_thread.forking_pid = native.os.getpid()
    _forks[native.thread.get_ident()] = native.time.monotonic() + _LONGEST_WAIT
    wait_briefly(lambda: not _launches)


def end_fork() -> None:
    """In the parent, after the fork: let launches go ahead again."""
    this_thread.forking_pid = None
    _forks.pop(native.thread.get_ident(), None)


def forget() -> None:
    """In a forked child, forget the parent's launches and forks, whose threads do not exist here.

    We make new containers rather than clear the old. In a Python without the GIL, each container
    has an internal lock, which one of those threads may have held at the moment of the fork.
    """
    global _launches, _forks
    _launches, _forks = set(), {}
    this_thread.launches = frozenset()
    this_thread.forking_pid = None


def wait_briefly(condition: Callable[[], object]) -> None:
    """Poll until ``condition`` is true, but give up silently after a second."""
    deadline = native.time.monotonic() + _LONGEST_WAIT
    while not condition() and native.time.monotonic() < deadline:
        native.time.sleep(0.0002)


def _others_fork() -> bool:
    me, now = native.thread.get_ident(), native.time.monotonic()
    return any(thread != me and now < until for thread, until in _forks.copy().items())
