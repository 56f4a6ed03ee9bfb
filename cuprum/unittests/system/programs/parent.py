"""Runs the line or two of Python in its argument, which may use the functions here."""

import os
import subprocess
import sys
import time  # noqa: F401  The argument uses it.


def spawn(code="import time; time.sleep(30)", detached=False):
    apart = {"creationflags": 0x208} if os.name == "nt" else {"start_new_session": True}
    argv = [sys.executable, "-S", "-c", code]
    return subprocess.Popen(argv, stdout=1, **(apart if detached else {}))


def spawn_parent(code):
    return subprocess.Popen([sys.executable, "-S", __file__, code], stdout=1)


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


exec(sys.argv[1])
