"""Notes each signal of the given number in the given file, and exits after the last."""

import _signal  # The module ``signal`` is much slower to import.
import sys

number, path = int(sys.argv[1]), sys.argv[2]
_signal.pthread_sigmask(_signal.SIG_BLOCK, [number])
with open(path, "w", buffering=1) as file:
    print("up", file=file)
    wait = 40
    while _signal.sigtimedwait([number], wait):
        print("signalled", file=file)
        wait = 0.25
    print("done", file=file)
