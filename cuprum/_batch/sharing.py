"""Refuses what the runs of a batch cannot share without losing or mixing their data."""

import os
import stat

from cuprum._engine.plan import Connection, FilePlan, Route
from cuprum._options.destinations import (
    identity_of,
    is_fifo,
    is_overwritten,
    status_behind,
)
from cuprum._options.rewinding import rewinds_for
from cuprum._run.planning import PlannedRun


class Sharing:
    """The files and sinks that a batch's runs have named so far. For the batch's caller."""

    def __init__(self) -> None:
        self._claims: dict[object, tuple[object, bool]] = {}
        """Maps the identity of each place to the place, and to whether a run needs it alone.
        Holding the object stops Python from giving its ``id`` to another."""

    def admit(self, planned: PlannedRun) -> None:
        """Record the files and sinks of one more run, or raise if they clash with earlier ones."""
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
        if identity in self._claims and (needs_it_alone or self._claims[identity][1]):
            raise ValueError(problem)
        self._claims[identity] = place, needs_it_alone


def _is_used_up_by_reading(source: Connection | FilePlan | None) -> bool:
    if isinstance(source, FilePlan):
        return is_fifo(source)
    status = status_behind(source) if source and source.route is Route.DESCRIPTOR else None
    return status is not None and not stat.S_ISCHR(status.st_mode)  # A terminal, or /dev/null.
