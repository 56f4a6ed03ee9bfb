"""Starts a child that has a job, prints their pids, does what its argument names, and exits."""

import os
import sys
import types

ending = sys.argv[1]
if ending == "early module":
    import subprocess  # noqa: F401

    # At shutdown, Python empties the modules that are still in use, from the newest to the oldest.
    # So this one, which is made before cuprum is imported, outlasts all of cuprum's.
    early = sys.modules["early"] = types.ModuleType("early")

from cuprum.subprocess import DEVNULL, PIPE, Popen  # noqa: E402
from cuprum.unittests.in_program import prepare  # noqa: E402


class Owner:
    def __init__(self, process):
        self.process = process

    def __del__(self):
        self.process.terminate()


prepare()
process = Popen("sleep 30 & echo $!; wait", shell=True, stdout=PIPE, stderr=DEVNULL)
job = int(process.stdout.readline())
print(process.pid, job, flush=True)

if ending == "fork":
    if not (pid := os.fork()):
        process.kill()
        os._exit(0)
    os.waitpid(pid, 0)
elif ending == "owner":
    owner = Owner(process)
elif ending == "Popen.owner":
    Popen.owner = Owner(process)
elif ending == "early module":
    early.owner = Owner(process)
    sys.kept = list(sys.modules.values())
else:
    assert ending == "nothing"
