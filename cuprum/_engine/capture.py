"""What is kept of one pipe's output for the result."""

from io import BytesIO

from cuprum._engine.system import Data


class Capture:
    """Keeps the first ``head`` bytes (all of them, for None) and the last ``tail``."""

    def __init__(self, head: int | None, tail: int = 0) -> None:
        self._head = BytesIO()
        self._head_room = head
        self._tail = bytearray()
        self._tail_size = tail
        self.dropped = 0

    def add(self, data: Data) -> None:
        if self._head_room is None:
            self._head.write(data)
            return
        taken = self._head.write(data[: self._head_room])
        self._head_room -= taken
        rest = len(data) - taken
        excess = max(len(self._tail) + rest - self._tail_size, 0)
        self._tail += data[len(data) - min(rest, self._tail_size) :]
        del self._tail[: max(len(self._tail) - self._tail_size, 0)]
        self.dropped += excess

    def ends(self) -> tuple[bytes, bytes]:
        """The head and the tail. The head is BytesIO's own buffer, not a copy."""
        return self._head.getvalue(), bytes(self._tail)
