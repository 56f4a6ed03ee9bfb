"""Forks while another thread runs a script, and has the child use the same session."""

import os
import signal
import sys
import threading

from cuprum import shell_session
from cuprum.unittests.in_program import GENEROUS, eventually, prepare

prepare()
os.chdir(sys.argv[1])
with shell_session() as session:
    script = "touch began; until [ -e done ]; do sleep .02; done"
    thread = threading.Thread(target=lambda: session.run_sync(script, timeout=40))
    thread.start()
    eventually(lambda: os.path.exists("began"))
    if not (child := os.fork()):
        signal.alarm(GENEROUS)
        os._exit(session.run_sync("exit 7", check=False).returncode)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    open("done", "w").close()
    thread.join()
