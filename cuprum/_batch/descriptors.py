"""Whether the process has enough descriptors left for one more run."""

import os
import sys

from cuprum._host.system_errors import suppress_system_errors

if sys.platform != "win32":
    import resource

_KEPT_FREE = 24  # For the supervisor, its searches, and the host's own callbacks.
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
        if self._free < needed + _KEPT_FREE:
            return False
        self._free -= needed
        return True


def _free_descriptors() -> int:
    if sys.platform != "win32" and os.access("/dev/fd", os.R_OK):
        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            # The listing itself needs a descriptor, so it fails if none is free.
            with suppress_system_errors():
                return limit - len(os.listdir("/dev/fd"))
            return 0
    return sys.maxsize
