"""Writes output to the caller's objects, losing nothing to one that is slow or non-blocking."""

import codecs
import io
from collections import defaultdict
from typing import Any

from cuprum._options.settings import Settings


class Sink:
    """One of the user's writable objects, as the run's home writes to it."""

    def __init__(self, writer: Any, settings: Settings, text: bool = False) -> None:
        if isinstance(writer, int):
            writer = io.FileIO(writer, "w", closefd=False)
        text = text or isinstance(writer, io.TextIOBase) or bool(getattr(writer, "encoding", None))
        self._flushed = writer
        self._encoding: str | None = None
        if type(writer) is io.TextIOWrapper:
            # Its text layer loses data when the descriptor would block, so we go beneath it.
            self._encoding = writer.encoding
            text = codecs.lookup(writer.encoding).name != codecs.lookup(settings.encoding).name
            writer = writer.buffer
        self._writer = writer
        self._decoders: dict[int, codecs.IncrementalDecoder] | None = None
        if text:
            self._decoders = defaultdict(settings.decoder)
        self._unwritten: Any = b""
        self._unflushed = False

    def put(self, source: int, data: bytes) -> None:
        """Only after ``push`` has returned True."""
        self._unwritten = data
        if self._decoders is not None:
            self._unwritten = self._decoders[source].decode(data, final=not data)
            if self._encoding is not None:
                self._unwritten = self._unwritten.encode(self._encoding, "replace")

    def push(self) -> bool:
        """False if the writer is full, and has to be tried again."""
        try:
            if self._unwritten and self._encoding is not None:
                self._flushed.flush()  # What the caller printed comes first.
            while self._unwritten:
                self._unflushed = True
                if not self._write_some():
                    return False
            if self._unflushed and hasattr(self._writer, "flush"):
                self._writer.flush()
            self._unflushed = False
        except BlockingIOError:
            return False
        return True

    def _write_some(self) -> bool:
        data, self._unwritten = self._unwritten, b""
        try:
            count = self._writer.write(data)
        except BlockingIOError as error:
            self._unwritten = data[getattr(error, "characters_written", 0) :]
            return False
        if isinstance(self._writer, io.RawIOBase):  # Only these may take a part, or nothing.
            self._unwritten = data[count or 0 :]
            return bool(count)
        return True
