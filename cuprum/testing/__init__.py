"""Test code that runs commands, with no real process and no real waiting."""

from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._world import World, simulate

__all__ = ["Call", "Script", "World", "simulate"]
