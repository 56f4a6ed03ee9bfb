"""The ``retry`` option."""

from collections.abc import Callable
from dataclasses import dataclass

from cuprum._options.checks import callback, count
from cuprum._options.durations import Duration, non_negative
from cuprum._results.result import Result


@dataclass(frozen=True)
class Retry:
    """Run again after a failure or the run's own timeout, if ``when(result)`` allows.

    ``attempts`` counts the first. The wait before the second is ``backoff``, and then it doubles.
    """

    attempts: int
    backoff: Duration = 1
    when: Callable[[Result], object] | None = None

    def __post_init__(self) -> None:
        count("attempts", self.attempts, 1)
        if non_negative("backoff", self.backoff) is None:
            raise ValueError("backoff must be finite; 0 tries again at once")
        if self.when is not None:
            callback("when", self.when)
