"""Forks inside a pause, and has the child check that the budget stands still."""

import os
import time

from cuprum import budget
from cuprum.unittests.in_program import prepare

prepare()
with budget(600) as clock, clock.paused():
    before = clock.remaining
    if (child := os.fork()) == 0:
        time.sleep(0.002)
        os._exit(0 if clock.remaining == before else 1)
print(os.waitpid(child, 0)[1])
