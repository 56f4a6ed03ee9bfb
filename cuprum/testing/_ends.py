"""Simulated pipes, and the real files that a simulated process may be given.

An *end* stands for an open file descriptor. Copying an end is like ``dup``, and a pipe reaches end
of file only when every end that writes to it has been closed. Reading or writing a simulated pipe
never blocks. Each end has a ``history`` of all that was sent to its reader, for ``Call.stdin``.
"""

import os

from cuprum._engine.system import Data

CAPACITY = 64 << 10
"""How many bytes a simulated pipe holds, which is the default on Linux."""


class Pipe:
    """The bytes in a simulated pipe, and the ends that have it open."""

    def __init__(self, terminal: bool = False) -> None:
        self.buffer = bytearray()
        self.history: list[Data] = []
        self.readers: set[PipeEnd] = set()
        self.writers: set[PipeEnd] = set()
        self.terminal = terminal
        """True for a terminal's output, where each newline becomes a carriage return and a
        newline."""


class PipeEnd:
    """One open end of a pipe, which reads from ``source`` or writes to ``sink``.

    The child's end of a terminal has both: it reads from one pipe and writes to another.
    """

    def __init__(self, source: Pipe | None, sink: Pipe | None) -> None:
        self._pipes = source, sink
        # The direction that this end lacks gets a pipe that nobody else knows of.
        self._source, self.sink = source or Pipe(), sink or Pipe()
        self.history = self._source.history
        self._source.readers.add(self)
        self.sink.writers.add(self)

    def is_ready(self) -> bool:
        """Whether a read, or for a write end a write, would return at once on a real pipe."""
        if self._pipes[0] is not None:
            return bool(self._source.buffer) or not self._source.writers
        return len(self.sink.buffer) < CAPACITY or not self.sink.readers

    def read(self) -> bytes | None:
        """Return the next bytes: empty at the end of input, or None if there are none yet."""
        data = bytes(self._source.buffer)
        self._source.buffer.clear()
        return None if not data and self._source.writers else data

    def write(self, data: Data) -> int:
        """Return how many bytes were taken, or raise BrokenPipeError if no reader is left."""
        if not self.sink.readers:
            # ``Call.stdin`` shows all that was sent, even to a process that has exited.
            self.sink.history.append(bytes(data))
            raise BrokenPipeError
        taken = bytes(data[: max(CAPACITY - len(self.sink.buffer), 0)])
        self.sink.history += [taken] if taken else []
        self.sink.buffer += taken.replace(b"\n", b"\r\n") if self.sink.terminal else taken
        return len(taken)

    def copy(self) -> "PipeEnd":
        return PipeEnd(*self._pipes)

    def close(self) -> None:
        self._source.readers.discard(self)
        self.sink.writers.discard(self)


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


End = PipeEnd | FileEnd
