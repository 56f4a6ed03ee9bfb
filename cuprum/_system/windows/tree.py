"""The processes of one run on Windows: its stages, and the members of their Job Objects."""

import os
import subprocess
from subprocess import Popen
from typing import Any, TypeAlias

import psutil

from cuprum._core.idle import Work
from cuprum._core.usage import Counters, ProcessSample, Rusage
from cuprum._engine.plan import MARK_VARIABLE, Plan, StagePlan
from cuprum._engine.system import (
    Descriptors,
    Exit,
    Query,
    Sample,
    SampleRequest,
    SearchResult,
    Snapshot,
)
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback
from cuprum._system.windows import kernel
from cuprum._system.windows.jobs import JobObject
from cuprum._system.windows.spawn import start_suspended

_TERMINATED, _KILLED = 128 + 15, 128 + 9
"""The exit codes of the processes that we end, as a shell reports SIGTERM and SIGKILL. Merely
closing the job would give them 0, which looks like success."""
Watched: TypeAlias = dict["WindowsChild", Callback]
"""The stages that are being watched, with their callbacks. Each adds and removes itself."""


class WindowsChild:
    """A stage in its Job Object. A launch makes it, and then the supervisor's thread uses it."""

    def __init__(
        self, process: "Popen[bytes]", job: JobObject, leads_group: bool, watched: Watched
    ) -> None:
        self.pid = process.pid
        self.job = job
        self.release, self.disown = job.close, job.disown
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
        lingers, peak = any(pid != self.pid for pid in self.job.pids()), self.job.peak()
        rusage = Rusage(self.job.work().cpu, peak) if peak else None  # Wine keeps no accounts.
        return Exit(self._process.returncode, lingers, rusage)

    def send(self, signal: int, whole_group: bool) -> None:
        """Send Ctrl-Break, whatever the signal. If that cannot be delivered, end the whole job."""
        if signal and not (self._leads_group and kernel.send_break(self.pid)):
            self.job.end(_TERMINATED)  # There is no gentler way to reach it.

    terminate = send

    def kill(self) -> None:
        self.job.end(_KILLED)


class WindowsMember:
    """A process that a search found in a stage's job, for the supervisor to end."""

    holds_output: bool | None = None
    """Always None, since Windows cannot tell us which files a process has open."""

    def __init__(self, pid: int, stage: int, job: JobObject) -> None:
        self.pid = pid
        self.stage: int | None = stage
        self._job = job

    def is_alive(self) -> bool:
        return self.pid in self._job.pids()

    def terminate(self, signal: int) -> None:
        self._job.end_member(self.pid, _TERMINATED)

    def kill(self) -> None:
        self._job.end_member(self.pid, _KILLED)


class WindowsTree:
    """A launch adds the stages, and the supervisor and its searches read them."""

    def __init__(self, plan: Plan, watched: Watched) -> None:
        self.children: list[WindowsChild] = []
        self._mark = plan.run_id
        self._spawning: tuple[Any, JobObject] | None = None
        self._watched = watched
        self._modes = kernel.SavedModes() if plan.terminal else None

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        # The ``Popen`` is allocated first and initialised later, so that we have the object even if
        # its constructor is interrupted. As on POSIX, we use the standard class even if a library
        # has put a subclass in its place, since ``cuprum.subprocess`` calls that subclass itself.
        standard = [each for each in subprocess.Popen.__mro__ if each.__module__ == "subprocess"]
        process: Any = object.__new__(standard[0] if standard else subprocess.Popen)
        self._spawning = process, job = process, JobObject()
        start_suspended(process, stage, program, descriptors, self._modes is None)
        job.adopt(process.pid)
        self.children.append(WindowsChild(process, job, self._modes is None, self._watched))

    def recover(self) -> bool:
        """Kill the process of a spawn that was interrupted before it became a stage.

        It may still be suspended and outside its job, where no search could find it. Since nothing
        is left for a search to do, this always returns False.
        """
        if self._spawning is None or any(c.job is self._spawning[1] for c in self.children):
            return False
        process, job = self._spawning
        if getattr(process, "pid", None):
            with suppress_system_errors(subprocess.TimeoutExpired):
                process.kill()
                process.wait(5)
        else:
            _kill_lost_children(self._mark, {child.pid for child in self.children})
        job.close()
        self._spawning = None
        return False

    def search(self, query: Query) -> SearchResult:
        children = tuple(self.children)
        members = [
            WindowsMember(pid, stage, child.job)
            for stage, child in enumerate(children)
            for pid in child.job.pids()
        ]
        if query.measurement is not None:
            return SearchResult(members, sample=_measure_tree(children, members, query.measurement))
        jobs = [child.job.work() for child in children if query.measure]
        return SearchResult(members, Work(sum(w.cpu for w in jobs), sum(w.written for w in jobs)))

    def close(self) -> None:
        if self._modes is not None:
            self._modes.restore()


def _measure_tree(
    children: tuple[WindowsChild, ...],
    members: list[WindowsMember],
    measurement: SampleRequest | Snapshot,
) -> Sample:
    """Sample each process, and add each stage's totals from its job.

    A probe also hands the run's CPU limit to each job, for Windows itself to enforce.
    """
    sampled = measurement.found if isinstance(measurement, Snapshot) else []
    for member in members:
        with suppress_system_errors(psutil.Error):
            process = _read(member, isinstance(measurement, Snapshot))
            if process.name.lower() != "conhost.exe":  # Windows starts one for each new console.
                sampled.append(process)
    totals = []
    for stage, child in enumerate(children):
        if isinstance(measurement, SampleRequest) and measurement.limits.cpu_time is not None:
            child.job.limit_cpu(measurement.limits.cpu_time)
        memory = sum(each.counters.resident for each in sampled if each.stage == stage)
        counters, peak = Counters(child.job.work().cpu, resident=memory), child.job.peak()
        totals.append(ProcessSample(child.pid, 0, 0, "", stage, True, counters, peak, memory))
    return Sample(tuple(sampled), os.cpu_count() or 1, tuple(totals))


def _read(member: WindowsMember, with_parent: bool) -> ProcessSample:
    """Sample one process. Its memory is what it has committed, since that is what a job counts."""
    process = psutil.Process(member.pid)
    cpu = round(sum(process.cpu_times()[:2]) * 1e9)
    counters = Counters(cpu, resident=process.memory_info().vms)
    parent, argv = 0, []
    # A process still counts towards the limits if its command line is hidden from us.
    with suppress_system_errors(psutil.Error):
        argv = process.cmdline()
        if with_parent:  # This is slow, since it lists every process of the machine.
            parent = process.ppid()
    name = os.path.basename(argv[0]) if argv else "?"
    return ProcessSample(
        member.pid, parent, 0, name, member.stage, False, counters, argv=tuple(argv)
    )


def _kill_lost_children(mark: str, stages: set[int]) -> None:
    """Kill any child of ours that has the run's mark and is not a stage, since we lost its pid."""
    for child in psutil.Process().children():
        with suppress_system_errors(psutil.Error):
            if child.pid not in stages and mark in child.environ().get(MARK_VARIABLE, "").split():
                child.kill()
