"""Starts two remote runs, gives one of them half its input, forks, and waits to be killed."""

import os
import pickle
import sys
import time

from cuprum import PIPE, scope, shell, start
from cuprum.unittests.in_program import prepare

prepare()
via, is_kept, tree, commit = pickle.loads(bytes.fromhex(sys.argv[1]))
if is_kept:
    via = via.connect().__enter__()
with scope(via=via, grace=0.5), start(shell(tree), cwd=sys.argv[2]) as first:
    with start(shell(commit), cwd=sys.argv[3], stdin=PIPE) as second:
        second.send_sync("half\n")
        if child := os.fork():  # It must not keep the connections open.
            print(child, flush=True)
        time.sleep(40)
        os._exit(0)
