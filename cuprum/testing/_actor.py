"""The program that acts a ``Script`` out in a real process, for ``Script.command()``.

Its arguments, when joined, are the marshalled steps in hexadecimal. This file is run directly with
``python -I -S``, so it must import nothing from cuprum. The simulator imports from here, so that
the two agree.
"""

import marshal
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

Step = tuple[str, Any]
"""The name of a step, and its argument, which is bytes, a number or None. Durations are in
nanoseconds, and None means endless."""

PREFIX = (sys.executable, "-I", "-S", os.path.abspath(__file__))
_LONGEST_ARGUMENT = 16384
LONGEST_WAIT = 60.0
"""How many seconds an endless step lasts, so that a failed test leaves no process behind for
good."""

allocations: list[bytes] = []
"""Keeps the memory that ``use_memory`` steps have taken from being freed."""


def argv_for(steps: Iterable[Step]) -> list[str]:
    """The command that acts these steps out. Systems limit the length of a single argument."""
    text = marshal.dumps(tuple(steps), 2).hex()  # This version gives equal values equal bytes.
    starts = range(0, len(text), _LONGEST_ARGUMENT)
    return [*PREFIX, *(text[start : start + _LONGEST_ARGUMENT] for start in starts)]


def parse(arguments: Sequence[str]) -> tuple[Step, ...]:
    return tuple(marshal.loads(bytes.fromhex("".join(arguments))))


def write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def seconds(nanoseconds: int | None) -> float:
    return LONGEST_WAIT if nanoseconds is None else nanoseconds / 1e9


def ignore_stop() -> None:
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def hold_pipes(duration: int | None) -> None:
    """Start a background child that only sleeps, with our stdout and stderr open."""
    if sys.platform == "win32":
        import subprocess

        argv = argv_for([("sleep", duration)])
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=1, stderr=2)
    elif os.fork() == 0:
        os.close(0)
        time.sleep(seconds(duration))
        os._exit(0)


def expect(data: bytes) -> None:
    """Read until ``data`` has come, a byte at a time, to leave what follows for later steps."""
    seen = bytearray()
    while not seen.endswith(data):
        if not (byte := os.read(0, 1)):
            os._exit(1)
        seen += byte


def die(number: int) -> None:
    """End this process by a signal, without leaving a core dump."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    os._exit(128 + number)  # No signal ends a process on Windows.


def write_file(value: bytes, cwd: str = "") -> bool:
    """Write a file, and return whether that worked. ``value`` is the path, a NUL, and the data."""
    path, _, data = value.partition(b"\0")
    try:
        with open(os.path.join(cwd, os.fsdecode(path)), "wb") as file:
            file.write(data)
    except OSError:
        return False
    return True


def act(name: str, value: Any) -> None:
    if name in ("out", "err"):
        write(1 if name == "out" else 2, value)
    elif name == "expect":
        expect(value)
    elif name == "write_file" and not write_file(value):
        os._exit(1)
    elif name == "sleep":
        time.sleep(seconds(value))
    elif name == "work":
        until = time.monotonic() + seconds(value)
        while time.monotonic() < until:
            pass
    elif name == "use_memory":
        # Zeros would not become resident until they were written to, so use another byte.
        allocations.append(b"x" * value)
    elif name == "exit":
        os._exit(value)
    elif name == "die":
        die(value)
    elif name == "ignore_stop":
        ignore_stop()
    elif name == "copy_stdin":
        while data := os.read(0, 65536):
            write(1, data)
    elif name == "hold_pipes":
        hold_pipes(value)
    elif name == "listen":
        import socket

        # Detaching the descriptor keeps the port open after the socket object is freed.
        socket.create_server(("127.0.0.1", value)).detach()


def main() -> None:
    # Python handles SIGINT and ignores SIGPIPE. An ordinary program dies of either, and so does a
    # simulated process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "win32":
        import msvcrt

        for descriptor in range(3):
            msvcrt.setmode(descriptor, os.O_BINARY)
    else:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for name, value in parse(sys.argv[1:]):
        act(name, value)
    os._exit(0)


if __name__ == "__main__":
    main()
