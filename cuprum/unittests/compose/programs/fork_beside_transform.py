"""Ends the input of a Python stage while a forked child is alive."""

import os

from cuprum import PIPE, cmd, detach, transform
from cuprum.unittests.in_program import GENEROUS, prepare

prepare()
job = detach(transform(lambda lines: lines) | cmd("cat"), stdin=PIPE)
wait, release = os.pipe()
if (forked := os.fork()) == 0:
    os.close(release)
    os.read(wait, 1)
    os._exit(0)
job.close_stdin()
print(job.wait_sync(GENEROUS).ok)
os.close(release)
os.waitpid(forked, 0)
