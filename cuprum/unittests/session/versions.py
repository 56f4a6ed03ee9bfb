"""What the tests have to know about the bash that they run on. ``CUPRUM_TEST_BASH`` chooses it."""

import subprocess
from functools import cache


@cache
def bash_version():
    code = "echo ${BASH_VERSINFO[0]} ${BASH_VERSINFO[1]}"
    return tuple(map(int, subprocess.check_output(["bash", "-c", code]).split()))
