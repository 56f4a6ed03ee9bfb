"""Whether the process has enough descriptors left for one more run."""

import os
import sys

from cuprum._host.system_errors import suppress_system_errors

if sys.platform != "win32":
    import resource

_RESERVE = 24  # For the supervisor, its searches, and the host's own callbacks.
_PER_STAGE, _PER_RUN = 5, 10


class DescriptorCounter:
    """For one batch's caller. Counting descriptors is slow, so between counts it keeps a tally."""

    def __init__(self) -> None:
        self._counted = self._left = 0

    def take(self, stages: int) -> bool:
        """Set aside the most that the run could need to start. False if that is too many."""
        needed = _PER_STAGE * stages + _PER_RUN
        if self._left < max(needed + _RESERVE, self._counted // 2):
            self._counted = self._left = _free_descriptors()
        if self._left < needed + _RESERVE:
            return False
        self._left -= needed
        return True


def _free_descriptors() -> int:
    if sys.platform != "win32" and os.access("/dev/fd", os.R_OK):
        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            with suppress_system_errors():  # Listing them takes one.
                return limit - len(os.listdir("/dev/fd"))
            return 0
    return sys.maxsize
