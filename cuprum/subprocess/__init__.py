"""The standard ``subprocess``, with timeouts that end the whole tree.

``from cuprum import subprocess`` is the whole change. Six functions and ``Popen`` are ours, and
every other name is the standard module's own.
"""

import subprocess as _standard
import sys as _sys

from cuprum.subprocess._module import DropInModule as _DropInModule

__all__ = list(_standard.__all__)

_sys.modules[__name__].__class__ = _DropInModule
