"""Submits a run that fills the disk of the given folder, and then another run."""

import errno
import os
import sys

from cuprum import shell, submit
from cuprum.unittests.in_program import prepare

prepare()
run = submit(shell("echo $$ >&2; exec yes"), sys.argv[1] + "/run", max_output=None, timeout=50)
try:
    run.wait_sync()
except OSError as error:
    print(errno.errorcode[error.errno], os.path.basename(error.filename))
result = run.poll()
print(result.outcome.name, result.truncated, result.stdout_bytes == run.read() != b"")
print(os.path.exists(f"/proc/{result.stages[0].pid}"))
try:
    submit(["touch", sys.argv[1] + "/ran"], sys.argv[1] + "/next").wait_sync()
except OSError as error:
    print(errno.errorcode[error.errno], os.listdir(sys.argv[1] + "/next"))
print(os.path.exists(sys.argv[1] + "/ran"))
