"""Test code that runs commands, with no real process and no real waiting."""

# A guide to the files, from the outside in:
#
# - _every_fault.py tries a scenario under each of the faults of _faults.py.
# - _world.py has ``simulate`` and the ``World``, and _script.py has the ``Script``.
# - _event_loops.py is ``World.run``, and _standard.py patches the ``subprocess`` module.
# - _dispatch.py decides what each command does: the script that _matching.py chooses, or the real
#   program (_real.py), as changed by a fault.
# - _virtual.py stands in for the supervisor thread, and moves the virtual clock.
# - _system.py stands in for the operating system, with the processes of _simulated.py and the pipes
#   of _ends.py.
# - _actor.py acts a script out in a real process, and _leaks.py is the pytest plugin's leak check.

from cuprum._public import set_public_module as _claim_names
from cuprum.testing._every_fault import every_fault
from cuprum.testing._faults import Fault
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._world import World, simulate

__all__ = ["Call", "Fault", "Script", "World", "every_fault", "simulate"]

_claim_names(globals())
