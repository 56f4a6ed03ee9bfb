"""The events that ``scope(observe=...)`` gets. They are frozen, and ``time`` is monotonic."""

from cuprum._public import set_public_module as _claim_names
from cuprum._results.events import Event, Exited, Finished, Signalled, Started

__all__ = ["Event", "Exited", "Finished", "Signalled", "Started"]

_claim_names(globals())
