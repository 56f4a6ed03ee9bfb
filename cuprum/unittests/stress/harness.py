"""Runs a harness in a second interpreter, where a hang or a stray signal cannot harm the tests."""

import subprocess
import sys

import pytest

from cuprum.unittests.support import ROOT


def last_line_of(module, *args, timeout=200):
    argv = [sys.executable, "-m", f"{__package__}.{module}", *map(str, args)]
    done = subprocess.run(
        argv,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        start_new_session=True,
    )
    if done.returncode:
        pytest.fail(f"{' '.join(argv)}\n{done.stdout}", pytrace=False)
    return done.stdout.splitlines()[-1]
