"""Makes two calls with the root logger at DEBUG, and cuprum's logger set up as it is told."""

import logging
import sys

from cuprum import scope, subprocess
from cuprum.unittests.in_program import prepare

prepare()
logging.basicConfig(level=logging.DEBUG, stream=sys.stdout)
ours = logging.getLogger("cuprum")
if sys.argv[1] == "level":
    ours.setLevel(10)
elif sys.argv[1] == "handler":
    ours.addHandler(logging.Handler(99))
subprocess.call(["true"])
try:
    with scope(grace=0):
        subprocess.call(["sleep", "30"], timeout=0.1)
except subprocess.TimeoutExpired:
    pass
