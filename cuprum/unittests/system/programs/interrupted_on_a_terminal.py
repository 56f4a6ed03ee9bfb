"""Runs the given command on its own terminal, and after Ctrl-C counts the signals it sent."""

import sys

from cuprum import scope
from cuprum.unittests.in_program import entry_point, prepare

prepare()
call = entry_point(sys.argv[1])
sent = []
try:
    with scope(observe=lambda event: sent.extend([event] * hasattr(event, "signal"))):
        call(sys.argv[2:], terminal=True, grace=20)
except KeyboardInterrupt:
    print("caller sent", len(sent))
