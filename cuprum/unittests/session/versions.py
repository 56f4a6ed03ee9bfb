"""What the tests have to know about their system, and their bash (see ``CUPRUM_TEST_BASH``)."""

import os
import subprocess
import sys
from functools import cache

import pytest

SHOWS_WAITS = os.path.exists("/proc/self/syscall")
needs_signal_keys = pytest.mark.skipif(
    sys.platform == "linux" and not os.path.exists("/proc/self/timerslack_ns"),
    reason="gVisor's terminals may ignore Ctrl-C and Ctrl-D",
)


@cache
def bash_version():
    code = "echo ${BASH_VERSINFO[0]} ${BASH_VERSINFO[1]}"
    return tuple(map(int, subprocess.check_output(["bash", "-c", code]).split()))
