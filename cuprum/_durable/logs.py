"""The logs of a durable run, which the monitor writes while other processes read them.

An *offset* counts all the bytes that a log was ever given, in every attempt, whether or not they
were kept. A log is one or more *segments*: files that only grow, and are named by the offset of
their first byte. ``stdout.log`` begins at 0, and ``stdout.4096.log`` at 4096.

Without ``keep`` there is only the first segment. With ``keep``, an attempt keeps its first bytes,
the *head*, and its last bytes, the *tail*. What comes after the head goes into segments of the
tail's size. All but the last two of those are deleted, since two always hold a whole tail.

Readers take no lock, and can rely on these rules instead:

- No byte is ever moved or overwritten, so what a reader finds at an offset is right.
- The monitor never writes to a segment again once it has created the next.
- The monitor creates a new segment before it deletes an old one. A reader that finds a segment gone
  lists the directory again.
"""

import errno
import os
import re
import sys
from contextlib import suppress
from io import FileIO
from typing import Any, TypeAlias

from cuprum._durable.directory import Directory
from cuprum._engine.errors import CannotWrite
from cuprum._engine.plan import Plan
from cuprum._results.errors import OutputLimitExceeded, RunLost

_LONGEST_READ = 1 << 30
"""macOS refuses a read of 2 GiB."""
_MOST_LISTINGS = 100
"""How often a reader lists the segments before it concludes that the log has been deleted."""


def _segment_name(log: str, start: int) -> str:
    return f"{log}.{start}.log" if start else f"{log}.log"


class LogWriter:
    """Writes one log, in the monitor. Of each attempt it keeps ``head`` and ``tail`` bytes."""

    def __init__(self, directory: Directory, name: str, head: int, tail: int) -> None:
        self._directory = directory
        self._name = name
        self._head, self._tail = head, tail
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._file: FileIO = directory.open(_segment_name(name, 0), flags)
        self._file_start = self._file_end = 0
        """The offsets at which the open segment starts and ends."""
        self._end = 0
        """The offset of the next byte. It is past ``_file_end`` if the latest bytes were
        dropped."""
        self._attempt_start = 0
        self._tail_starts: list[int] = []
        """The starting offsets of the segments that hold this attempt's tail, oldest first."""

    def begin_attempt(self) -> None:
        self._attempt_start, self._tail_starts = self._end, []

    def write(self, data: bytes) -> None:
        try:
            room_in_head = max(self._attempt_start + self._head - self._end, 0)
            if head := data[:room_in_head]:
                # A segment cannot have a hole, so we need a new one if an earlier attempt's last
                # bytes were dropped.
                if self._file_end != self._end:
                    self._begin_segment(self._end)
                self._append(head)
            if rest := data[room_in_head:]:
                self._write_tail(rest)
        except OSError as error:
            path = os.path.join(self._directory.path, _segment_name(self._name, self._file_start))
            raise CannotWrite(path, error.errno or errno.EIO) from None

    def _write_tail(self, data: bytes) -> None:
        if not self._tail:
            self._end += len(data)
            return
        if len(data) >= self._tail:  # This data alone holds the whole tail.
            self._begin_tail_segment(self._end + len(data) - self._tail, keeps_previous=False)
            self._append(data[-self._tail :])
            return
        room = self._tail_starts[-1] + self._tail - self._end if self._tail_starts else 0
        self._append(data[:room])
        if rest := data[room:]:
            self._begin_tail_segment(self._end, keeps_previous=True)
            self._append(rest)

    def _begin_tail_segment(self, start: int, *, keeps_previous: bool) -> None:
        """Start a segment, and delete the tail's earlier ones, except perhaps the latest."""
        self._begin_segment(start)
        self._tail_starts.append(start)
        while len(self._tail_starts) > 1 + keeps_previous:
            self._directory.remove(_segment_name(self._name, self._tail_starts.pop(0)))

    def _begin_segment(self, start: int) -> None:
        if start != self._file_start:  # Otherwise the open segment is empty, and will do.
            file = self._directory.create(_segment_name(self._name, start))
            self._file.close()
            self._file = file
        self._file_start = self._file_end = self._end = start

    def _append(self, data: bytes) -> None:
        while data:
            count = self._file.write(data)
            self._file_end = self._end = self._end + count
            data = data[count:]

    def kept(self) -> dict[str, Any]:
        """Where the head and the tail of this attempt are, and how much lay between them."""
        head_end = min(self._attempt_start + self._head, self._end)
        tail_start = self._end
        if self._tail_starts:
            tail_start = max(self._end - self._tail, self._tail_starts[0])
        return {
            "log": self._name,
            "head": [self._attempt_start, head_end],
            "tail": [tail_start, self._end],
            "dropped": tail_start - head_end,
        }


class RunLogs:
    """All the logs of a run, in the monitor. This implements ``OutputLog`` of ``_io/delivery.py``.

    An *output* is one of the run's pipes, known by its index in the plan. If several stages have
    their stderr captured, each writes to the shared ``stderr`` log, which users read, and also to a
    log of its own, from which its ``StageResult`` is rebuilt.
    """

    def __init__(self, directory: Directory, plan: Plan) -> None:
        head, tail = plan.keep or (sys.maxsize if plan.max_output is None else plan.max_output, 0)
        captured = {index: each for index, each in enumerate(plan.outputs) if each.captured}
        has_several_stderrs = sum(each.stream == "stderr" for each in captured.values()) > 1
        self._outputs = captured
        self._writers: dict[str, LogWriter] = {}
        self._writers_of: dict[int, list[LogWriter]] = {}
        """The logs that each output is written to. The last holds that output and nothing else."""
        for index, (stream, stage, *_) in captured.items():
            is_one_of_several = stream == "stderr" and has_several_stderrs
            names = [stream, f"stderr-{stage}"] if is_one_of_several else [stream]
            for name in names - self._writers.keys():
                self._writers[name] = LogWriter(directory, name, head, tail)
            self._writers_of[index] = [self._writers[name] for name in names]
        self._earlier: list[list[dict[str, Any]]] = []
        """What ``_kept`` returned at the end of each earlier attempt."""
        self._unfinished: set[int] | None = None
        """The outputs whose end has not been logged. None before the first attempt."""

    def begin_attempt(self) -> None:
        if self._unfinished is not None:
            self._earlier.append(self._kept())
        self._unfinished = set(self._outputs)
        for writer in self._writers.values():
            writer.begin_attempt()

    def put(self, output: int, data: bytes, is_last: bool) -> None:
        for writer in self._writers_of[output]:
            writer.write(data)
        if is_last and self._unfinished is not None:
            self._unfinished.discard(output)

    def attempts(self) -> list[list[dict[str, Any]]]:
        """For each attempt, where its outputs are in the logs. ``result.json`` stores this."""
        return [*self._earlier, self._kept()]

    def _kept(self) -> list[dict[str, Any]]:
        return [
            {
                "stream": stream,
                "stage": stage,
                **self._writers_of[index][-1].kept(),
                "logged_to_end": index not in (self._unfinished or ()),
            }
            for index, (stream, stage, *_) in self._outputs.items()
        ]


Piece: TypeAlias = tuple[FileIO, int, int]
"""An open segment, and the positions in it at which some bytes start and end. They can still be
read after the segment has been deleted."""


def read_log(directory: Directory, log: str, offset: int, size: int | None) -> bytes:
    return read_pieces(open_log(directory, log, offset, size))


def size_of(pieces: list[Piece]) -> int:
    return sum(end - start for _, start, end in pieces)


def read_pieces(pieces: list[Piece]) -> bytes:
    """Any number of threads may do this at once, since it leaves the files' positions alone."""
    assert sys.platform != "win32"
    parts: list[bytes] = []
    for file, start, end in pieces:
        while part := os.pread(file.fileno(), min(end - start, _LONGEST_READ), start):
            parts.append(part)
            start += len(part)
        if start < end:
            raise RunLost("a log of this run was shortened before its output had been read")
    return b"".join(parts)


def open_log(directory: Directory, log: str, offset: int, size: int | None) -> list[Piece]:
    """Find up to ``size`` bytes from ``offset``, and stop early at any bytes that were dropped.

    A negative offset counts from the end of the log.
    """
    for _ in range(_MOST_LISTINGS):
        # The monitor may delete a segment after we have listed it.
        with suppress(FileNotFoundError):
            if segments := _segments(directory, log):
                return _open(directory, log, segments, offset, size)
    raise RunLost(f"{directory.path!r} has lost its {log}.log", directory=directory.path)


def _segments(directory: Directory, log: str) -> list[tuple[int, int]]:
    """The offsets at which each segment of the log starts and ends, in order.

    The monitor may be writing meanwhile. We list all the names before we ask for any size, so every
    segment but the last was already complete when we measured it. A size that was taken before the
    next segment existed could be too small, and the bytes after it would seem to have been dropped.
    """
    pattern = re.compile(rf"{re.escape(log)}(?:\.([1-9][0-9]*))?\.log")
    matches = filter(None, map(pattern.fullmatch, directory.names()))
    starts = sorted(int(match[1] or 0) for match in matches)
    return [(at, at + directory.status(_segment_name(log, at)).st_size) for at in starts]


def _open(
    directory: Directory, log: str, segments: list[tuple[int, int]], offset: int, size: int | None
) -> list[Piece]:
    if offset < 0:
        # Count back from the end, but no further than the latest bytes that were dropped.
        unbroken_from = segments[-1][1]
        for start, end in reversed(segments):
            unbroken_from = start if end == unbroken_from else unbroken_from
        offset = max(segments[-1][1] + offset, unbroken_from)
    pieces: list[Piece] = []
    limit = sys.maxsize if size is None else offset + size
    for start, end in segments:
        if end <= offset or limit <= offset:
            continue
        if start > offset:
            if pieces:
                break
            raise OutputLimitExceeded(
                f"bytes {offset} to {start} of {log} were not kept; go on from offset {start}",
                offset=start,
            )
        end = min(end, limit)
        pieces.append((directory.open(_segment_name(log, start)), offset - start, end - start))
        offset = end
    return pieces
