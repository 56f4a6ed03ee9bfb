"""The two checks that a run has to pass before a batch starts it.

``Sharing`` refuses a run that would lose or mix data by using the same file or stdin as another run
of the batch. ``DescriptorCounter`` tells whether this program has enough free file descriptors to
start a run now.
"""

import os
import stat
import sys

from cuprum._engine.plan import Connection, FilePlan, Route
from cuprum._host.signals import suppress_system_errors
from cuprum._options.destinations import (
    identity_of,
    is_fifo,
    is_overwritten,
    status_behind,
)
from cuprum._run.planning import PlannedRun
from cuprum._run.retrying import rewinds_for


class Sharing:
    """The output files and the stdin that a batch's runs have named so far.

    Only the thread or task that called ``run_many`` uses it.
    """

    def __init__(self) -> None:
        self._claims: dict[object, tuple[object, bool]] = {}
        """Maps the identity of each file or stdin to the object that named it, and to whether a run
        needs to be its only user. We hold the object so that Python cannot reuse its ``id``."""

    def admit(self, planned: PlannedRun) -> None:
        """Record the files and stdin of one more run, or raise if they clash with earlier ones."""
        settings, routes = planned.request.settings, planned.routes
        if settings.retry is not None:
            # We call this only so that it raises for what a retry could not rewind.
            rewinds_for(planned.plan, settings, routes)
        if "stdin" in settings.given and _is_used_up_by_reading(routes.stdin):
            # Compare the objects and not the files behind them: two open files on one path each
            # have their own position, so they do not clash.
            source = settings.stdin
            identity = "stdin", source if isinstance(source, int | os.PathLike) else id(source)
            self._claim(identity, source, True, "two runs would each get only a part of stdin")
        for output in routes.outputs.values():
            for each in output.destinations:
                if isinstance(each, FilePlan):
                    problem = f"two runs would overwrite {each.path!r}; use File(path, append=True)"
                    self._claim(identity_of(each), each, is_overwritten(each), problem)

    def _claim(self, identity: object, place: object, needs_it_alone: bool, problem: str) -> None:
        """Record that a run uses ``place``.

        Raise ``ValueError(problem)`` if an earlier run uses it too, and either run needs it alone.
        """
        if identity in self._claims and (needs_it_alone or self._claims[identity][1]):
            raise ValueError(problem)
        self._claims[identity] = place, needs_it_alone


def _is_used_up_by_reading(source: Connection | FilePlan | None) -> bool:
    """Whether what one run reads from this stdin would be lost to the next run.

    Each run opens a path anew, so a path is used up only if it is a FIFO. An open descriptor has a
    single read position, which all the runs would share.
    """
    if isinstance(source, FilePlan):
        return is_fifo(source)
    status = status_behind(source) if source and source.route is Route.DESCRIPTOR else None
    # A character device, such as a terminal or /dev/null, can be shared.
    return status is not None and not stat.S_ISCHR(status.st_mode)


if sys.platform != "win32":
    import resource

# We leave this many descriptors for the supervisor, its searches, and the user's callbacks.
_KEPT_FREE = 24
# The most descriptors that a run may need to start: some for each stage, and some for the whole.
_PER_STAGE, _PER_RUN = 5, 10


class DescriptorCounter:
    """Estimates how many descriptors are free. Only the batch's caller uses it.

    Counting them is slow. So we subtract what each run may need from the last count, and count
    again only when half of that is gone, or when the estimate is too low for the next run.
    """

    def __init__(self) -> None:
        self._last_count = self._free = 0

    def reserve(self, stages: int) -> bool:
        """Set aside the most that a run could need to start. Return False if too few are free."""
        needed = _PER_STAGE * stages + _PER_RUN
        if self._free < max(needed + _KEPT_FREE, self._last_count // 2):
            self._last_count = self._free = _free_descriptors()
        self._free -= needed
        return self._free >= _KEPT_FREE


def _free_descriptors() -> int:
    """How many more descriptors this process may open, or ``sys.maxsize`` if we cannot tell."""
    if sys.platform != "win32" and os.access("/dev/fd", os.R_OK):
        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            # The listing itself needs a descriptor, so it fails if none is free.
            with suppress_system_errors():
                return limit - len(os.listdir("/dev/fd"))
            return 0
    return sys.maxsize
