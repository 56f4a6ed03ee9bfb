"""Closes a finished run's files, and commits the atomic ones if the verdict says so."""

from cuprum._core.state import Reach, Writes
from cuprum._core.verdict import commits_files
from cuprum._engine.handover import Handover
from cuprum._engine.system import Query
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

    def abandon(self) -> None:
        """Remove the temporary files, unless a thread is already putting them in place."""
        for file in () if self._started else self._files:
            file.close()

    def _has_a_writer(self) -> bool:
        """A daemon is left running, and could go on writing a file after it was put in place."""
        tree, executor = self._handover.run.launch.tree, self._handover.executor
        if tree is None or executor is None:
            return False
        with ignoring(OSError):  # Without /proc we cannot look, and daemons are rare.
            (found,) = executor.loop.system.search([Query(tree, Reach.EVERYTHING)])
            return any(member.writes is Writes.ATOMIC_FILE for member in found.members)
        return False

    def _commit(self) -> None:
        me = native.thread.get_ident()
        if self._in_thread and self._worker.setdefault("thread", me) != me:
            return  # An interrupted call had started a thread after all.
        try:
            run = self._handover.run
            run.left_a_writer = commits_files(judge(run)) and self._has_a_writer()
            if commits_files(judge(run)):
                for file in self._files:  # All first, so that a full disk replaces none of them.
                    file.sync()
                for file in self._files:
                    file.commit()
                self._handover.run.committed = True
        except OSError as error:
            if is_interruption(error):
                raise
            self._handover.fail(error)
        self._over = True
        self._handover.run.notify()
