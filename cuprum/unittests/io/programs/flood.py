"""Takes in two floods of output, and prints what was dropped and its own peak of memory."""

import resource

from cuprum import Keep, run_sync, start
from cuprum.unittests.in_program import prepare

prepare()
flood = ["head", "-c", 1_000_000_000, "/dev/zero"]
print(run_sync(flood, keep=Keep(10, 10)).dropped)
with start(flood) as unread:
    print(unread.wait_sync().dropped > 980_000_000)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
