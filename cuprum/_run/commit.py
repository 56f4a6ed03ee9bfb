"""Closes a finished run's files, and commits the atomic ones if the verdict says so."""

from cuprum._core.verdict import commits_files
from cuprum._engine.handover import Handover
from cuprum._host import native
from cuprum._host.interrupts import ignoring, is_interruption
from cuprum._run.finish import judge


class Commit:
    """For the run's home. An interrupted call can be repeated."""

    def __init__(self, handover: Handover, in_thread: bool) -> None:
        """``in_thread`` is for an event loop, which an fsync must not hold up."""
        self._handover = handover
        self._files = handover.run.launch.files
        self._in_thread = in_thread
        self._worker: dict[str, int] = {}
        self._started = self._over = False

    def finish(self) -> bool:
        """False if it is too soon. The run's listeners are notified when it is not."""
        if not self._over and any(file.plan.atomic for file in self._files):
            if self._in_thread and not self._started:
                with ignoring(RuntimeError):  # With no thread to be had, the loop has to wait.
                    native.thread.start_new_thread(self._commit, ())
                    self._started = True
            if not self._started:
                self._commit()
            if not self._over:
                return False
        for file in self._files:
            file.close()
        return True

    def _commit(self) -> None:
        me = native.thread.get_ident()
        if self._in_thread and self._worker.setdefault("thread", me) != me:
            return  # An interrupted call had started a thread after all.
        try:
            if commits_files(judge(self._handover.run)):
                for file in self._files:
                    file.commit()
                self._handover.run.committed = True
        except OSError as error:
            if is_interruption(error):
                raise
            self._handover.fail(error)
        self._over = True
        self._handover.run.notify()
