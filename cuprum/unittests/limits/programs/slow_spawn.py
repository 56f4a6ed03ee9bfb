"""Holds 60 MB while a child waits between vfork and exec, on a FIFO at the given path."""

import os
import subprocess
import sys

os.mkfifo(fifo := sys.argv[1])
opener = subprocess.Popen(["sh", "-c", 'sleep 0.5; : >"$0"', fifo])
held = b"x" * 60_000_000
os.posix_spawnp("true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, fifo, 0, 0)])
opener.wait()
