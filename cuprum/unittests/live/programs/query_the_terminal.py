"""Writes queries to its terminal, and copies the answer to stderr."""

import os
import select
import sys
import time
import tty

patience, mode, *parts = sys.argv[1:]
if mode == "raw":
    tty.setraw(0)
for part in parts:
    os.write(1, part.encode())
    time.sleep(0.02)
is_answered = select.select([0], [], [], float(patience))[0]
os.write(2, os.read(0, 99) if is_answered else b"none")
