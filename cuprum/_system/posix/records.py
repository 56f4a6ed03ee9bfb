"""What the watcher has to know, in a file with no name. It is read only after our death."""

import marshal
import os
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from cuprum._host import native
from cuprum._host.interrupts import ignoring
from cuprum._host.nameless import nameless_file

_SLOT = 8192  # Room for the longest path. What is not written of it takes no memory.


class RunRecord(NamedTuple):
    """How to find a run, and how to end it."""

    mark: str
    stop_signal: int
    grace: int | None
    leftovers: str
    stages_only: bool
    spare: tuple[str, ...]
    shared_group: int | None
    outer_run: str | None
    stage_count: int
    """Of those that are processes. One whose spawn is under way has no record yet."""


class StageRecord(NamedTuple):
    """One stage. Times are on the clock of the process table."""

    mark: str
    pid: int
    spawned_at: float
    reaped_at: float | None
    lingers: bool
    terminated: bool


class FileRecord(NamedTuple):
    """A temporary file."""

    path: str


Record = RunRecord | StageRecord | FileRecord
_KINDS: tuple[type[Record], ...] = (RunRecord, StageRecord, FileRecord)


class Records:
    """Any thread may write, but only one at a time under the same key.

    Each record has a slot of its own, and is written by one call, so none is ever half there. An
    interruption can at worst leave a slot unused.
    """

    def __init__(self) -> None:
        self.file: native.OwnedFile | None = None
        """None if there was no way to make one. It closes when the last thread lets go of it."""
        self._slots: dict[object, int] = {}
        self._free: list[int] = []
        self._unused = count(0, _SLOT)
        with ignoring(OSError):
            self.file = nameless_file("watcher")

    def put(self, key: object, record: Record) -> None:
        if key not in self._slots:
            try:
                self._slots[key] = self._free.pop()
            except IndexError:
                self._slots[key] = next(self._unused)
        data = b"%c%b" % (_KINDS.index(type(record)) + 1, marshal.dumps(tuple(record)))
        self._write(self._slots[key], data if len(data) <= _SLOT else b"\0")

    def remove(self, key: object) -> None:
        if (slot := self._slots.get(key)) is not None:
            self._write(slot, b"\0")
            if self._slots.pop(key, None) is not None:
                self._free.append(slot)

    def _write(self, slot: int, data: bytes) -> None:
        if (file := self.file) is not None:
            with ignoring(OSError):  # A full disk is no reason to fail the run.
                os.pwrite(file.fileno(), data, slot)


def read_records(descriptor: int) -> Iterator[Record]:
    for slot in range(0, os.fstat(descriptor).st_size, _SLOT):
        if (data := os.pread(descriptor, _SLOT, slot))[0]:
            yield _KINDS[data[0] - 1](*marshal.loads(data[1:]))
