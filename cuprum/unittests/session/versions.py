"""What the tests have to know about their system, and their bash (see ``CUPRUM_TEST_BASH``)."""

import os
import select
import subprocess
import sys
from functools import cache

import pytest

SHOWS_WAITS = os.path.exists("/proc/self/syscall")


def _terminals_end():
    ours, theirs = os.openpty()
    os.close(theirs)
    with open(ours, "rb") as terminal:
        return bool(select.select([terminal], [], [], 0)[0])


HAS_TERMINALS = sys.platform != "win32" and _terminals_end()
"""False under an older gVisor, whose terminals never end, and ignore Ctrl-C and Ctrl-D."""
needs_terminals = pytest.mark.skipif(not HAS_TERMINALS, reason="needs terminals that work in full")


@cache
def bash_version():
    code = "echo ${BASH_VERSINFO[0]} ${BASH_VERSINFO[1]}"
    return tuple(map(int, subprocess.check_output(["bash", "-c", code]).split()))
