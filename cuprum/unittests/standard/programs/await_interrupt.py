"""Waits for an interrupt, and prints how many came."""

import signal
import time

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("waiting", flush=True)
count = bool(signal.sigwait([signal.SIGINT]))
time.sleep(0.2)
print("got", count + len(signal.sigpending()), flush=True)
