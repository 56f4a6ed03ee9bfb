"""Writes a run's atomic files, and puts them in place or throws them away.

Their bytes pass through us, because some programs exit 0 after a write has failed. A disk can keep
a writer waiting for seconds, so that is done in a thread, and not on the caller's event loop.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from cuprum._command.secrets import StreamMasker
from cuprum._core.requests import Request
from cuprum._core.verdict import Commit, commits_files, verdict
from cuprum._engine.errors import CannotWrite, naming_failed_writes
from cuprum._engine.files import RunFile
from cuprum._engine.plan import FilePlan
from cuprum._engine.shared import SharedRun
from cuprum._host import native
from cuprum._host.threads import LockWakeup, try_in_raw_thread
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._run.planning import PlannedRun

_WRITE_BACK_SIZE = 2 << 20


class AtomicFiles:
    """The atomic files of one run. ``fail`` is told of any error, on whichever thread meets it."""

    def __init__(
        self, planned: PlannedRun, shared: SharedRun, fail: Callable[[BaseException], None]
    ) -> None:
        self.commit = Commit.NOT_TRIED
        self.is_committing = False
        self._shared = shared
        self._fail = fail
        self._files = [file for file in shared.launch.files if file.plan.atomic]
        self._sources: list[Subscription] = []
        self._targets: list[tuple[list[FilePlan], StreamMasker]] = []
        """For each source, the files that it goes to."""
        self._unclaimed_writing = [self._write_in_thread]
        """Whoever pops this does the writing, so an interrupted start can safely be repeated."""
        self._has_no_thread = False
        self._is_written = False
        self._copies: dict[FilePlan, _FileCopy] = {}
        settings = planned.request.settings
        secrets = planned.secrets if settings.mask_output else ()
        for buffer, writers in zip(shared.buffers, planned.writers, strict=True):
            if files := [each for each in writers if isinstance(each, FilePlan) and each.atomic]:
                source = Subscription(buffer, settings, shared.report_cursor_moved)
                source.cursor.readers.add(self)
                source.open()
                self._sources.append(source)
                self._targets.append((files, StreamMasker(secrets, settings.encoding)))

    def start_writing(self, *, may_use_a_thread: bool) -> None:
        """Begin to write the output to the files. Call this once the launch is over.

        If we get no thread for that, each call of ``is_written`` does some of the writing.
        """
        try:
            for file in self._files if self._shared.launch.children else ():
                with naming_failed_writes(file.plan.path):
                    self._copies.setdefault(file.plan, _FileCopy(file))
        except CannotWrite as error:
            self._fail(error)
        self._has_no_thread = not (may_use_a_thread and try_in_raw_thread(self._claim_writing))

    def is_written(self) -> bool:
        if self._has_no_thread and not self._is_written:
            self._write_what_has_come()
        return self._is_written

    def commit_if_deserved(self, requests: Sequence[Request], *, in_thread: bool) -> None:
        """Once all is written, put the files in place if the run has succeeded.

        An ``fsync`` can take seconds, so an event loop has that done ``in_thread``, and polls until
        ``is_committing`` is cleared.
        """
        judged = verdict(self._shared.state, requests)
        if self.commit is not Commit.NOT_TRIED or not commits_files(judged):
            return
        self.commit = Commit.UNFINISHED
        try:
            self.is_committing = True
            if not (in_thread and try_in_raw_thread(self._put_in_place)):
                self._put_in_place()
        except BaseException:  # We were interrupted, and nobody may be left to clear the flag.
            self.is_committing = False
            raise

    def give_up(self) -> bool:
        """Note that the caller will wait no longer, and return whether it may throw the files away.

        It may not while another thread is putting them in place.
        """
        if self.commit is Commit.NOT_TRIED:
            self.commit = Commit.UNFINISHED
        return not self.is_committing

    def _put_in_place(self) -> None:
        try:
            for file in self._files:  # All are synced first, so that a full disk replaces none.
                with naming_failed_writes(file.plan.path):
                    file.sync()
            for file in self._files:
                with naming_failed_writes(file.plan.path):
                    file.commit()
            self.commit = Commit.DONE
        except CannotWrite as error:
            self._fail(error)
        except BaseException:
            # A signal handler has raised. If that was after the last rename, the result must not
            # say that the run was cancelled, since callers take that to mean the old file is there.
            if all(file.is_committed() for file in self._files):
                self.commit = Commit.DONE
            raise
        finally:
            self.is_committing = False
            self._shared.notify()

    def _claim_writing(self) -> None:
        with suppress(IndexError):
            self._unclaimed_writing.pop()()

    def _write_in_thread(self) -> None:
        wakeup = LockWakeup()
        self._shared.listeners.append(wakeup.notify)
        for source in self._sources:
            # Waking the caller for each piece as well would cost a fifth more time.
            if len(source.buffer.cursors) == 1:
                source.buffer.notify_sole_reader = wakeup.notify
        while not self._write_what_has_come():
            wakeup.wait(None)
        self._shared.listeners.remove(wakeup.notify)
        self._shared.notify()

    def _write_what_has_come(self) -> bool:
        """Write the output that has arrived so far. Return True once no more is to be written."""
        # The supervisor appends its last output and then sets ``done``, so we read ``done`` first.
        # If we read it after the loop, we could miss output that came between the two steps.
        is_over = self._shared.done
        try:
            while chunk := next_chunk(self._sources):
                files, masker = self._targets[chunk[0]]
                self._write(files, masker.feed(chunk[1]))
            for files, masker in self._targets if is_over and self._copies else ():
                self._write(files, masker.flush())
        except BaseException as error:  # Whatever it is, the file may now have a hole.
            self._fail(error)
            is_over = True
        if is_over:
            for source in self._sources:
                source.close()
            for copy in self._copies.values():
                copy.close()
            self._is_written = True
        return is_over

    def _write(self, files: list[FilePlan], data: bytes) -> None:
        for file in files:
            with naming_failed_writes(file.path):
                self._copies[file].write(data)


class _FileCopy:
    """The writer's own duplicate of an atomic file's descriptor.

    After a second interruption the caller closes the run's files without waiting for the writer,
    which must not then write to a descriptor number that has been reused.
    """

    def __init__(self, file: RunFile) -> None:
        self._file = native.owned(os.dup(file.fileno()), "w")
        self._size = self._written_back = 0

    def write(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            left = left[self._file.write(left) :]
        self._size += len(data)
        start, length = self._written_back, self._size - self._written_back
        if length >= _WRITE_BACK_SIZE and hasattr(os, "posix_fadvise"):
            # This has the system start writing to the disk now, while the child is still at work.
            # Otherwise all of that would be left for the final ``fsync``.
            os.posix_fadvise(self._file.fileno(), start, length, os.POSIX_FADV_DONTNEED)
            self._written_back = self._size

    def close(self) -> None:
        self._file.close()
