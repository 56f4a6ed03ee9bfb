"""Runs a batch that has too few descriptors to start all its jobs at once."""

import resource

from cuprum import cmd, run_many_sync
from cuprum.unittests.in_program import prepare

prepare()
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
targets = [["sleep", 0.3], cmd("sleep", 0.3) | cmd("cat") | cmd("cat")] * 30
results = run_many_sync(targets, limit=60).results
overlapping = sum(each.started_at < results[0].exited_at for each in results)
print(len(results), overlapping > 1)
