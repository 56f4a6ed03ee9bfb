"""Runs the given command with the option that its first argument names, until Ctrl-C."""

import sys

from cuprum import subprocess
from cuprum.unittests.in_program import prepare

prepare()
GROUPINGS = {"none": {}, "group": {"process_group": 0}, "session": {"start_new_session": True}}
try:
    subprocess.run(sys.argv[2:], timeout=30, **GROUPINGS[sys.argv[1]])
except KeyboardInterrupt:
    print("interrupted")
