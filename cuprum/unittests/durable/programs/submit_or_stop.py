"""After a line of input, submits a run and waits, or stops it if another was first."""

import os
import sys
import time

from cuprum import RunExists, attach, shell, submit
from cuprum.unittests.in_program import prepare

prepare()
print(flush=True)
sys.stdin.readline()
try:
    run, role = submit(shell('echo $$ >>"$1"; exec sleep 40', sys.argv[2]), sys.argv[1]), 1
except RunExists:
    run, role = attach(sys.argv[1]), 0
while not os.path.exists(sys.argv[2]) or not os.path.getsize(sys.argv[2]):
    time.sleep(0.01)
result = run.wait_sync() if role else run.stop_sync()
print(role, result.outcome.name, result.stages[0].pid)
