"""Closes a finished run's files, and commits the atomic ones if it succeeded."""

import threading

from cuprum._engine.shared import SharedRun


class Commit:
    def __init__(self, job: SharedRun, succeeded: bool, in_thread: bool) -> None:
        """``in_thread`` is for an event loop, which an fsync must not hold up."""
        self.error: OSError | None = None
        self._job = job
        self._thread: threading.Thread | None = None
        self._over = not (succeeded and any(file.plan.atomic for file in job.files.values()))
        if self._over:
            return
        if in_thread:
            self._thread = threading.Thread(target=self._commit, name="cuprum-commit")
            self._thread.start()
        else:
            self._commit()

    def _commit(self) -> None:
        try:
            for file in self._job.files.values():
                file.commit()
        except OSError as error:
            self.error = error
        finally:
            self._over = True
            self._job.notify()

    def finish(self) -> bool:
        """False if it is too soon. The job rings when it is not."""
        if not self._over:
            return False
        if self._thread is not None:
            self._thread.join(1)
        for file in self._job.files.values():
            file.close()
        return True
