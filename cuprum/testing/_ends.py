"""Simulated pipes, and the real files that a simulated process may be given.

An *end* stands for an open file descriptor. Copying an end is like ``dup``, and a pipe reaches end
of file only when every end that writes to it has been closed. Reading or writing a simulated pipe
never blocks.
"""

import os
from typing import Protocol

from cuprum._engine.system import Data

CAPACITY = 64 << 10
"""How many bytes a simulated pipe holds, which is the default on Linux."""


class End(Protocol):
    """What a simulated process reads or writes."""

    history: list[Data]
    """All that has been sent to the reader of this end. ``Call.stdin`` is built from it."""

    def read(self) -> bytes | None:
        """Return the next bytes: empty at the end of input, or None if there are none yet."""

    def write(self, data: Data) -> int:
        """Return how many bytes were taken, or raise BrokenPipeError if no reader is left."""

    def copy(self) -> "End": ...

    def close(self) -> None: ...


class Pipe:
    """The bytes in a simulated pipe, and how many readers and writers have it open."""

    def __init__(self, terminal: bool = False) -> None:
        self.buffer = bytearray()
        self.history: list[Data] = []
        self.readers = 0
        self.writers = 0
        self.terminal = terminal
        """True for a terminal's output, where each newline becomes a carriage return and a
        newline."""


class PipeEnd:
    """One open end of a pipe, which reads from ``source`` or writes to ``sink``.

    The child's end of a terminal has both: it reads from one pipe and writes to another.
    """

    def __init__(self, source: Pipe | None, sink: Pipe | None) -> None:
        self._source = source
        self._sink = sink
        self.history = [] if source is None else source.history
        self._count(1)

    def is_ready(self) -> bool:
        """Whether a read, or for a write end a write, would return at once on a real pipe."""
        if self._source is not None:
            return bool(self._source.buffer) or not self._source.writers
        assert self._sink is not None
        return len(self._sink.buffer) < CAPACITY or not self._sink.readers

    def has_unread(self) -> bool:
        assert self._sink is not None
        return bool(self._sink.buffer)

    def has_reader(self) -> bool:
        assert self._sink is not None
        return self._sink.readers > 0

    def read(self) -> bytes | None:
        assert self._source is not None
        data = bytes(self._source.buffer)
        self._source.buffer.clear()
        return None if not data and self._source.writers else data

    def write(self, data: Data) -> int:
        assert self._sink is not None
        if not self._sink.readers:
            # ``Call.stdin`` shows all that was sent, even to a process that has exited.
            self._sink.history.append(bytes(data))
            raise BrokenPipeError
        taken = bytes(data[: max(CAPACITY - len(self._sink.buffer), 0)])
        self._sink.history += [taken] if taken else []
        self._sink.buffer += taken.replace(b"\n", b"\r\n") if self._sink.terminal else taken
        return len(taken)

    def copy(self) -> "PipeEnd":
        return PipeEnd(self._source, self._sink)

    def close(self) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        if self._source is not None:
            self._source.readers += change
        if self._sink is not None:
            self._sink.writers += change


class FileEnd:
    """An end for a real file. It holds a copy of the descriptor, or is the null device for None."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = None if descriptor is None else os.dup(descriptor)
        self.history: list[Data] = []

    def read(self) -> bytes:
        data = b"" if self._descriptor is None else os.read(self._descriptor, CAPACITY)
        self.history.append(data)
        return data

    def write(self, data: Data) -> int:
        return len(data) if self._descriptor is None else os.write(self._descriptor, data)

    def copy(self) -> "FileEnd":
        return FileEnd(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
