"""Prints its parent's pid, waits for interrupts, and prints how many came."""

import os
import signal

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(f"wrapper={os.getppid()}.", flush=True)
count = 0
while signal.sigtimedwait([signal.SIGINT], 0.8 if count else 30):
    count += 1
print(f"count={count}.")
