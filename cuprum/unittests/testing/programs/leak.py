"""Leaks the given kind of thing, and prints the kind that the check for leaks reports."""

import os
import subprocess
import sys
import threading
import time

from cuprum.testing._leaks import no_leaks
from cuprum.unittests.in_program import prepare

prepare()
LEAKS = {
    "process": lambda: subprocess.run("sleep 5 >/dev/null 2>&1 &", shell=True),
    "zombie": lambda: subprocess.Popen("true"),
    "descriptor": os.pipe,
    "thread": lambda: threading.Thread(target=time.sleep, args=(5,), daemon=True).start(),
}
try:
    with no_leaks(timeout=0.1):
        held = LEAKS[sys.argv[1]]()
except AssertionError as error:
    what, number = str(error).split()[2:4]
    print(what)
    if what == "process":
        os.kill(int(number), 9)
