"""Keeps writing to the given kind of mapping, which is as large as the given file."""

import mmap
import os
import sys
import time

kind, path = sys.argv[1:]
file, size = os.open(path, os.O_RDWR), os.path.getsize(path)
MAPPINGS = {
    "dirty pages of a file": lambda: mmap.mmap(file, 0),
    "private copies of a file's pages": lambda: mmap.mmap(file, 0, access=mmap.ACCESS_COPY),
    "shared memory": lambda: mmap.mmap(-1, size),
    "anonymous memory": lambda: mmap.mmap(-1, size, mmap.MAP_PRIVATE),
}
pages = MAPPINGS[kind]()
for _ in range(300):  # Again and again, since the system may write a file's pages back.
    pages[::4096] = b"y" * len(range(0, size, 4096))
    time.sleep(0.1)
