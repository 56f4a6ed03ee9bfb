"""What can be learnt of the host's processes: from /proc on Linux, and from psutil elsewhere."""

import sys

from cuprum._system.processes.table import ProcessTable

if sys.platform == "linux":
    from cuprum._system.processes.procfs import ProcTable as HostTable
else:
    from cuprum._system.processes.portable import PsutilTable as HostTable

host: ProcessTable = HostTable()
