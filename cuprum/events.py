"""The events that cuprum passes to the function in ``scope(observe=...)``.

Events are immutable. ``run_id`` is the same in all the events of one run, ``time`` is in seconds on
the monotonic clock, and ``stage`` is an index into the result's ``stages``.
"""

from cuprum._public import set_public_module as _claim_names
from cuprum._results.events import Event, Exited, Finished, Signalled, Started

__all__ = ["Event", "Exited", "Finished", "Signalled", "Started"]

_claim_names(globals())
