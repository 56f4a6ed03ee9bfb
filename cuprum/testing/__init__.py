"""Test code that runs commands, with no real process and no real waiting."""

from cuprum._public import claim_names as _claim_names
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._world import World, simulate

__all__ = ["Call", "Script", "World", "simulate"]

_claim_names(globals())
