"""Retries more jobs at once than there are descriptors for."""

import resource

from cuprum import Retry, run_many_sync, shell
from cuprum.unittests.in_program import prepare

prepare()
resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
jobs = [shell('test -e "$1" || { : > "$1"; exit 1; }; sleep 0.5', n) for n in range(45)]
run_many_sync(jobs, limit=45, retry=Retry(2, backoff=0.5))
