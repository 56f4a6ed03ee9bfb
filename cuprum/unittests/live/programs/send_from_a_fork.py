"""A forked child sends to its parent's run, whose descriptor it has pointed at our stdout."""

import os

from cuprum import PIPE, start
from cuprum.unittests.in_program import prepare

prepare()

with start(["cat"], stdin=PIPE) as cat:
    end = cat._run._shared.launch.write_ends[0]
    if not os.fork():
        os.dup2(1, end)
        try:
            cat.send_sync("written ")
        except RuntimeError:
            os.write(1, b"refused ")
        os._exit(0)
    os.wait()
