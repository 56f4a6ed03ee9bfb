"""How much work some processes have done."""

from collections.abc import Iterable
from contextlib import suppress

import psutil

from cuprum._core.idle import Work


def measure(processes: Iterable[psutil.Process]) -> Work:
    """The totals include children that they have reaped, such as a build's compilers."""
    seconds, written = 0.0, 0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
            if hasattr(process, "io_counters"):  # macOS has none.
                counters = process.io_counters()
                written += getattr(counters, "write_chars", counters.write_bytes)
    return Work(round(seconds * 1e9), written)
