"""Asks for a password six times, and discards its input just after each prompt."""

import os
import select
import termios
import time

for _ in range(6):
    os.write(1, b"Password: ")
    began = time.monotonic()
    time.sleep(0.01)
    termios.tcflush(0, termios.TCIFLUSH)
    was_prompt = time.monotonic() - began < 0.045  # A busy machine may make it later.
    arrived = select.select([0], [], [], 5 if was_prompt else 0.2)[0] and input()
    print("lost" if was_prompt and not arrived else "fine")
