"""Writes output to the caller's objects, losing nothing to one that is slow or non-blocking."""

import codecs
import io
import re
import select
from collections import defaultdict
from typing import Any

from cuprum._options.settings import Settings

_LONGEST_LABELLED_LINE = 1 << 20  # A longer one is echoed in parts, each a line of its own.
# As many whole lines as a pipe takes in one piece, or else a single line.
_UNMIXED_WRITE = re.compile(rb"(?s).{0,%d}\n|[^\n]*\n?" % (getattr(select, "PIPE_BUF", 512) - 1))


class Sink:
    """One of the user's writable objects, as the run's home writes to it."""

    def __init__(
        self, writer: Any, settings: Settings, text: bool = False, prefix: str = ""
    ) -> None:
        """With a ``prefix``, it writes only whole lines, and puts that before each."""
        if isinstance(writer, int):
            writer = io.FileIO(writer, "w", closefd=False)
        text = text or isinstance(writer, io.TextIOBase) or bool(getattr(writer, "encoding", None))
        self._flushed = writer
        self._encoding: str | None = None
        if type(writer) is io.TextIOWrapper:
            # Its text layer loses data when the descriptor would block, so we go beneath it.
            self._encoding = writer.encoding
            text = codecs.lookup(writer.encoding).name != codecs.lookup(settings.encoding).name
            text = text or bool(prefix)
            # A shared buffer would cut our lines wherever it happened to be full.
            writer = getattr(writer.buffer, "raw", writer.buffer) if prefix else writer.buffer
        self._writer = writer
        self._decoders: dict[int, codecs.IncrementalDecoder] | None = None
        if text:
            self._decoders = defaultdict(settings.decoder)
        self._prefix = prefix
        self._unfinished: dict[int, io.StringIO] = defaultdict(io.StringIO)
        self._unwritten: Any = b""
        self._unflushed = False

    def put(self, source: int, data: bytes, is_last: bool) -> None:
        """Only after ``push`` has returned True."""
        self._unwritten = data
        if self._decoders is not None:
            self._unwritten = self._decoders[source].decode(data, final=is_last)
            if self._prefix:
                self._unwritten = self._whole_lines(source, self._unwritten, is_last)
            if self._encoding is not None:
                self._unwritten = self._unwritten.encode(self._encoding, "replace")

    def _whole_lines(self, source: int, text: str, is_last: bool) -> str:
        held, end = self._unfinished[source], text.rfind("\n") + 1
        if is_last or (not end and held.tell() + len(text) > _LONGEST_LABELLED_LINE):
            end = len(text)
        elif not end:
            held.write(text)
            return ""
        lines = self._unfinished.pop(source).getvalue() + text[:end]
        self._unfinished[source].write(text[end:])
        body = lines.removesuffix("\n").replace("\n", f"\n{self._prefix}")
        return lines and f"{self._prefix}{body}\n"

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
        is_raw = isinstance(self._writer, io.RawIOBase)  # Only these may take a part, or nothing.
        piece = data
        if is_raw and self._prefix and (lines := _UNMIXED_WRITE.match(data)):
            data, piece = memoryview(data), lines[0]
        try:
            count = self._writer.write(piece)
        except BlockingIOError as error:
            self._unwritten = data[getattr(error, "characters_written", 0) :]
            return False
        if is_raw:
            self._unwritten = data[count or 0 :]
            return bool(count)
        return True
