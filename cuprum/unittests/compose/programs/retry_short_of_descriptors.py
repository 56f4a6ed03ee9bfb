"""Uses up its descriptors between two attempts of a job in a batch."""

import contextlib
import os
import resource

from cuprum import Job, Retry, cmd, run_many_sync
from cuprum.unittests.in_program import prepare

prepare()
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
held = []


def use_up_descriptors(result):
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(12):  # Enough for the run in flight to end, but not for six stages.
        os.close(held.pop())
    return True


def give_them_back(index, result):
    while held:
        os.close(held.pop())


cat = cmd("cat")
flaky = cmd("false") | cat | cat | cat | cat | cat | cat
jobs = [["sleep", 1], Job(flaky, retry=Retry(2, backoff=0, when=use_up_descriptors))]
options = {"limit": 2, "check": False, "stop_on_failure": False, "on_result": give_them_back}
retried = run_many_sync(jobs, **options).results[1]
print(retried.outcome.name, len(retried.earlier))
