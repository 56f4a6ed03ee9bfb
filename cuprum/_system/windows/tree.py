"""The processes of one run."""

import errno
import os
import subprocess

from cuprum._core.idle import Work
from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Callback, CannotStart, Exit, Obstacle, SearchResult, Stdio
from cuprum._system.windows import console
from cuprum._system.windows.jobs import JobObject
from cuprum._system.windows.programs import command_line

_SUSPENDED = 0x4
_TERMINATED, _KILLED = 128 + 15, 128 + 9  # Never 0, which is what closing the job gives.
_NOT_EXECUTABLE = (5, 193, 216)


class WindowsChild:
    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        job: JobObject,
        leads_group: bool,
        watched: "dict[WindowsChild, Callback]",
    ) -> None:
        self.pid = process.pid
        self.job = job
        self.release = job.close
        self._process = process
        self._leads_group = leads_group
        self._watched = watched

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def watch(self, callback: Callback) -> None:
        self._watched[self] = callback

    def reap(self) -> Exit | None:
        if not self.has_exited():
            return None
        self._watched.pop(self, None)
        return Exit(self._process.returncode, any(pid != self.pid for pid in self.job.pids()))

    def send(self, signal: int) -> None:
        if signal and not (self._leads_group and console.send_break(self.pid)):
            self.job.end(_TERMINATED)  # There is no gentler way to reach it.

    terminate = send

    def kill(self) -> None:
        self.job.end(_KILLED)

    def disown(self) -> None:
        self.job.set_kill_on_close(False)


class WindowsMember:
    def __init__(self, pid: int, stage: int, job: JobObject) -> None:
        self.pid = pid
        self.stage: int | None = stage
        self._job = job

    def terminate(self, signal: int) -> None:
        self._job.end_member(self.pid, _TERMINATED)

    def kill(self) -> None:
        self._job.end_member(self.pid, _KILLED)


class WindowsTree:
    def __init__(self, plan: Plan, watched: dict[WindowsChild, Callback]) -> None:
        self._children: list[WindowsChild] = []
        self._watched = watched
        self._modes = console.SavedModes() if plan.terminal else None

    def spawn(self, stage: StagePlan, program: str, stdio: Stdio) -> WindowsChild:
        job, own_group = JobObject(), self._modes is None
        try:
            process = _start_suspended(stage, program, stdio, own_group)
            try:
                job.adopt(process.pid)
            except OSError:
                process.kill()
                process.wait(5)
                raise
        except BaseException:
            job.close()
            raise
        self._children.append(WindowsChild(process, job, own_group, self._watched))
        return self._children[-1]

    def search(self, measured: bool) -> SearchResult:
        children = tuple(self._children)
        members = [
            WindowsMember(pid, stage, child.job)
            for stage, child in enumerate(children)
            for pid in child.job.pids()
        ]
        jobs = [child.job.work() for child in children if measured]
        return SearchResult(members, Work(sum(w.cpu for w in jobs), sum(w.written for w in jobs)))

    def close(self) -> None:
        if self._modes is not None:
            self._modes.restore()


def _start_suspended(
    stage: StagePlan, program: str, stdio: Stdio, own_group: bool
) -> "subprocess.Popen[bytes]":
    """Suspended, so that it can start nothing before it is in its job."""
    executable, line = command_line(stage, program)
    flags = _SUSPENDED | (subprocess.CREATE_NEW_PROCESS_GROUP if own_group else 0)
    if not console.attached():
        flags |= subprocess.CREATE_NO_WINDOW
    stdin, stdout, stderr = stdio.for_popen()
    try:
        return subprocess.Popen(
            line,
            executable=executable,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=stage.cwd,
            # Few programs can start without SYSTEMROOT.
            env={"SYSTEMROOT": os.environ.get("SYSTEMROOT", ""), **stage.marked_env()},
            creationflags=flags,
        )
    except OSError as error:
        if error.winerror not in _NOT_EXECUTABLE:
            raise
        reason = f"{program!r} cannot be executed: {error.strerror}"
        raise CannotStart(Obstacle.NOT_EXECUTABLE, reason, errno.EACCES, program) from None
