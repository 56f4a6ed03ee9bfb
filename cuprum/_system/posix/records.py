"""What the watcher has to know, in a file with no name. It is read only if the host dies.

A record is text, so that a shell can pick out its *summary* if there is no Python to read the rest:

    live SUMMARY
    #ALL THE FIELDS, MARSHALLED, IN HEXADECIMAL
    #WHATEVER IS LEFT OF A LONGER RECORD THAT WAS HERE BEFORE

Removing a record overwrites the start of its first word.
"""

import marshal
import os
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from cuprum._core.state import CleanupScope, Policy
from cuprum._host import native
from cuprum._host.files import nameless_file
from cuprum._host.signals import suppress_system_errors

_SLOT = 16384  # It fits the longest path. What is not written of it takes no memory.
_LIVE = b"\nlive "
_REMOVED = b"\n#"
_TICKS = os.sysconf("SC_CLK_TCK")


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
        with suppress_system_errors():
            self.file = nameless_file("watcher")

    def put(self, key: object, record: Record, summary: str = "") -> None:
        if key not in self._slots:
            try:
                self._slots[key] = self._free.pop()
            except IndexError:
                self._slots[key] = next(self._unused)
        data = b"%c%b" % (_KINDS.index(type(record)), marshal.dumps(tuple(record)))
        text = b"%b%b\n#%b\n#" % (_LIVE, os.fsencode(summary), data.hex().encode())
        self._write(self._slots[key], text if len(text) <= _SLOT else _REMOVED)

    def remove(self, key: object) -> None:
        if (slot := self._slots.get(key)) is not None:
            self._write(slot, _REMOVED)
            if self._slots.pop(key, None) is not None:
                self._free.append(slot)

    def _write(self, slot: int, data: bytes) -> None:
        if (file := self.file) is not None:
            with suppress_system_errors():  # A full disk is no reason to fail the run.
                os.pwrite(file.fileno(), data, slot)


def read_records(descriptor: int) -> Iterator[Record]:
    for slot in range(0, os.fstat(descriptor).st_size, _SLOT):
        if (text := os.pread(descriptor, _SLOT, slot)).startswith(_LIVE):
            data = bytes.fromhex(text.split(b"\n#")[1].decode())
            yield _KINDS[data[0]](*marshal.loads(data[1:]))


def file_summary(path: str) -> str:
    """A path with a newline has none, since the shell would take it for two records."""
    return "" if "\n" in path else f"file {path}"


def stage_summary(stage: StageRecord, policy: Policy, leads_group: bool) -> str:
    """The arguments of ``stop_stage`` in the watcher's script, if there is anything to stop."""
    if stage.reaped_at is not None:
        is_kept = policy.leftovers is CleanupScope.NOTHING and not stage.terminated
        if is_kept or not (stage.lingers and leads_group):
            return ""
    known_at = int((stage.reaped_at or stage.spawned_at) * _TICKS)
    is_past_signal = stage.terminated or (policy.stages_only and stage.reaped_at is not None)
    signal = 0 if is_past_signal else policy.stop_signal
    grace = -1 if policy.grace is None else policy.grace / 1e9
    finding = f"{stage.mark} {stage.pid} {known_at} {leads_group}"
    return f"stage {finding} {policy.stages_only} {signal:d} {grace:.3f}"
