"""Waits for interrupts, and prints how many came."""

import signal

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("up", flush=True)
count = 0
while signal.sigtimedwait([signal.SIGINT], 0.3 if count else 30):
    count += 1
print("interrupts:", count)
