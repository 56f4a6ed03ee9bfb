"""Test code that runs commands, with no real process and no real waiting."""

# A guide to the files, from the outside in:
#
# - _world.py has ``simulate`` and the ``World``, and _script.py has the ``Script``.
# - _matching.py chooses the script for each command.
# - _virtual.py stands in for the supervisor thread, and moves the virtual clock.
# - _system.py stands in for the operating system, with the processes of _simulated.py and the pipes
#   of _ends.py.
# - _actor.py acts a script out in a real process, and _leaks.py is the pytest plugin's leak check.

from cuprum._public import set_public_module as _claim_names
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._world import World, simulate

__all__ = ["Call", "Script", "World", "simulate"]

_claim_names(globals())
