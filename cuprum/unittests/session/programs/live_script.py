"""Runs the given script in a session. If "stalled", it is held up just after the spawn."""

import sys
import time

from cuprum import DEVNULL, INHERIT, handle_signals, shell_session
from cuprum._system.posix.tree import PosixTree
from cuprum.unittests.in_program import prepare

prepare()
with handle_signals(), shell_session(grace=0.1, stderr=DEVNULL) as sh:
    sh.run_sync("true")
    if sys.argv[2] == "stalled":
        PosixTree.recover = lambda tree: time.sleep(30)
    sh.run_sync('sh -c "$1"', sys.argv[1], grace=20, stdout=INHERIT)
