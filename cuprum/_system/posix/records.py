"""Keeps what the watcher has to know about the live runs, in a file that has no name.

The watcher inherits the file, and reads it only after this program has died. The file is divided
into *slots* of a fixed size, and each slot holds one *record*: a run, a stage or a temporary file.

A record is text, so that the watcher's shell can pick out its one-line *summary* with ``grep`` if
there is no Python to read the rest:

    live SUMMARY
    #ALL THE FIELDS, MARSHALLED, IN HEXADECIMAL
    #WHATEVER IS LEFT OF A LONGER RECORD THAT WAS HERE BEFORE

To remove a record, we overwrite the first letter of ``live`` with ``#``. A stage's record counts
only while its run has one too, so a single write removes a whole run.
"""

import marshal
import os
from binascii import hexlify, unhexlify
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from cuprum._core.state import CleanupScope, Policy
from cuprum._host import native
from cuprum._host.files import nameless_file
from cuprum._host.signals import suppress_system_errors

_SLOT = 16384
"""The size of a slot, which fits the longest path. The part that is never written takes no
memory."""
_LIVE = b"\nlive "
_REMOVED = b"\n#"
_TICKS = os.sysconf("SC_CLK_TCK")


class RunRecord(NamedTuple):
    """How to find a run's processes, and how to stop them.

    The fields are copied from the run's ``Policy`` and its ``PosixTree``, as types that ``marshal``
    can store. The mark is stored in the record's summary, and is left empty here. So runs that have
    the same options can share one encoding.
    """

    mark: str
    stop_signal: int
    grace: int | None
    leftovers: str
    stages_only: bool
    spare: tuple[str, ...]
    shared_group: int | None
    outer_run: str | None
    stage_count: int
    """How many of the run's stages are local processes. A stage whose spawn is under way has no
    record yet, so the watcher needs this number to tell whether all of them had ended."""


class StageRecord(NamedTuple):
    """One stage, with the fields of its ``PosixChild``. Times are on the process table's clock."""

    mark: str
    pid: int
    spawned_at: float
    reaped_at: float | None
    lingers: bool
    terminated: bool


class FileRecord(NamedTuple):
    """A temporary file, which the watcher is to remove."""

    path: str


Record = RunRecord | StageRecord | FileRecord
_KINDS: tuple[type[Record], ...] = (RunRecord, StageRecord, FileRecord)


class Records:
    """Writes the records. Any thread may write, but only one at a time under the same key.

    There is no lock, though a writer races with three things:

    - Other threads. Each record has a slot of its own, and ``list.pop`` and ``next`` are atomic, so
      no two threads are given the same slot. ``pwrite`` does not use the file's shared position.
    - Our own death. A record is written or removed by one system call, so the watcher never finds
      half of one. There is no index that would have to be kept in step.
    - An exception from a signal handler. At worst it leaves a slot that is never used again.
    """

    def __init__(self) -> None:
        self.file: native.OwnedFile | None = None
        """The file, or None if none could be made or the supervisor has retired. Nobody calls
        ``close`` on it. It closes when the last thread drops it, so a late write cannot land in
        another file that has been given its descriptor number."""
        self._slots: dict[object, int] = {}
        """The offset of each record's slot, by the record's key."""
        self._free: list[int] = []
        """The offsets of slots whose records have been removed."""
        self._unused = count(0, _SLOT)
        with suppress_system_errors():
            self.file = nameless_file("watcher")

    def put(self, key: object, fields: bytes, summary: str) -> None:
        """Write an ``encoded`` record in place of any that has this key, unless it is too long."""
        if key not in self._slots:
            # We pop without testing first, since another thread may take the last free slot.
            try:
                self._slots[key] = self._free.pop()
            except IndexError:
                self._slots[key] = next(self._unused)
        text = b"%b%b\n#%b\n#" % (_LIVE, os.fsencode(summary), fields)
        self._write(self._slots[key], text if len(text) <= _SLOT else _REMOVED)

    def remove(self, key: object) -> None:
        """Remove the record that has this key, if there is one."""
        if (slot := self._slots.get(key)) is not None:
            # The slot is erased before it is freed. In the other order, another thread could put
            # its record there first, and we would erase that.
            self._write(slot, _REMOVED)
            self.free_slot(key)

    def free_slot(self, key: object) -> None:
        """Let another record use the slot. This is enough for a stage whose run was removed."""
        # Only the call that takes the key out frees the slot, so it cannot be on the list twice.
        if (slot := self._slots.pop(key, None)) is not None:
            self._free.append(slot)

    def _write(self, slot: int, data: bytes) -> None:
        if (file := self.file) is not None:
            with suppress_system_errors():  # A full disk is no reason to fail the run.
                os.pwrite(file.fileno(), data, slot)


def encoded(record: Record) -> bytes:
    """Return a record's fields as ``Records.put`` wants them."""
    return hexlify(marshal.dumps((_KINDS.index(type(record)), *record)))


def read_records(descriptor: int) -> Iterator[Record]:
    """Yield the records that have not been removed. The watcher calls this after our death."""
    for slot in range(0, os.fstat(descriptor).st_size, _SLOT):
        if (text := os.pread(descriptor, _SLOT, slot)).startswith(_LIVE):
            summary, fields, *_ = text.removeprefix(_LIVE).split(b"\n#")
            kind, *values = marshal.loads(unhexlify(fields))
            record = _KINDS[kind](*values)
            is_run = type(record) is RunRecord
            yield record._replace(mark=summary.split()[1].decode()) if is_run else record


def file_summary(path: str) -> str:
    """Return the summary that has the watcher's shell remove a temporary file.

    A path with a newline in it is left out, since the shell would take it for two records.
    """
    return "file" if "\n" in path else f"file {path}"


def stage_summary(stage: StageRecord, policy: Policy, leads_group: bool) -> str:
    """Return a stage's summary, which holds the arguments of ``stop_stage`` in ``watcher.sh``.

    It is empty if the stage has been reaped, and has left nothing that the shell should stop.
    """
    if stage.reaped_at is not None:
        is_kept = policy.leftovers is CleanupScope.NOTHING and not stage.terminated
        if is_kept or not (stage.lingers and leads_group):
            return ""
    # The latest time at which the stage's pid was certainly ours, in the clock ticks of /proc.
    known_at = int((stage.reaped_at or stage.spawned_at) * _TICKS)
    # Signal 0 has no effect. It is for a stage that has had its stop signal already, or that is
    # gone and was the only process meant to get it.
    is_past_signal = stage.terminated or (policy.stages_only and stage.reaped_at is not None)
    signal = 0 if is_past_signal else policy.stop_signal
    grace = -1 if policy.grace is None else policy.grace / 1e9
    finding = f"{stage.mark} {stage.pid} {known_at} {leads_group}"
    return f"stage {finding} {policy.stages_only} {signal:d} {grace:.3f}"
