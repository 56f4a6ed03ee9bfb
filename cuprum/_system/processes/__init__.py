"""Reads the machine's process table: from /proc on Linux, and through psutil on macOS and the BSDs.

``table.py`` defines the questions, and ``machine`` is the object that answers them on this machine.
``portable.py`` is the implementation on psutil. ``procfs.py`` is the one for Linux, and the other
modules are its parts.
"""

import sys

from cuprum._system.processes.table import ProcessTable

if sys.platform == "linux":
    from cuprum._system.processes.procfs import ProcTable as RealTable
else:
    from cuprum._system.processes.portable import PsutilTable as RealTable

machine: ProcessTable = RealTable()
