"""Runs the command line, which gets SIGUSR1 before its spawn has returned."""

import os
import signal
import sys
import time

from cuprum._cli.wrapper import main
from cuprum._system.posix.spawn import Spawn
from cuprum.unittests.in_program import eventually, prepare

prepare()
os.chdir(sys.argv[1])


def slow_start(self, *ends, real=Spawn.start):
    real(self, *ends)
    eventually(lambda: os.path.exists("up"))
    signal.raise_signal(signal.SIGUSR1)
    time.sleep(0.3)  # The supervisor looks meanwhile, and finds no process.


Spawn.start = slow_start
print(main(["sh", "-c", "trap 'exit 7' USR1; sleep 10 & : >up; wait"]))
