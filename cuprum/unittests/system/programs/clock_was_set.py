"""Without Linux's features, starts a stage after the clock has been set by an hour."""

import sys
from types import SimpleNamespace

import psutil

from cuprum import start
from cuprum._run.run import active_runs
from cuprum.unittests import portable
from cuprum.unittests.in_program import prepare

prepare()


def remove(owner, name, raising):
    if hasattr(owner, name):
        delattr(owner, name)


# This stands in for pytest's ``MonkeyPatch``, which is slow to import.
portable.switch_off(SimpleNamespace(setattr=setattr, delattr=remove))
real = psutil.Process.create_time
psutil.Process.create_time = lambda process: real(process) - 3600
with start(["sleep", 30]) as process:
    (run,) = active_runs()
    print(process.pid, run.tree.native.children[0].spawned_at, flush=True)
    sys.stdin.read()
