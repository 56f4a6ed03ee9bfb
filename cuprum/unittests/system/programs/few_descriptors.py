"""Tries a run with ever more descriptors to spare, and prints "refused" or "ran" for each."""

import os
import resource

from cuprum import SpawnError, run_sync
from cuprum._system.engines import retire_idle_supervisors
from cuprum.unittests.in_program import prepare

prepare()
run_sync(["true"])
retire_idle_supervisors()
before, hard = len(os.listdir("/dev/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
for room in range(3, 20):
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + room, hard))
    try:
        print(run_sync(["echo", "ran"]).stdout)
    except SpawnError:
        print("refused")
    retire_idle_supervisors()
