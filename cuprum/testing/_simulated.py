"""The processes of a simulated world, which act scripts out in virtual time.

Each process is driven by a generator. The generator yields True when it has made progress, and
False when it is blocked on a pipe or on the clock. On each poll, ``SimulatedSystem`` advances every
process until it is blocked.

A process draws its steps one at a time, so they may come from a generator that works them out as it
goes. Faults and ``World.pass_through`` use that, and two steps that no ``Script`` has: ``read_all``
waits for the end of the input, and ``disconnect`` ends a remote stage with no status.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from cuprum._command.via import Via
from cuprum._core.state import RemoteEnd
from cuprum._core.usage import Counters, ProcessSample, Rusage
from cuprum._engine.system import Data, Exit, Function
from cuprum._host.threads import Callback
from cuprum.testing._actor import Step, write_file
from cuprum.testing._ends import End
from cuprum.testing._script import HARMLESS_SIGNALS, TRAITS

SIGKILL, SIGPIPE = 9, 13
# Simulated pids and descriptors start beyond any real one. If a test passes one to the real system
# by mistake, it then names nothing.
FIRST_ID = 1 << 30


@dataclass(repr=False)
class Call:
    """A record of one simulated stage: how it was started, and what has happened to it since."""

    argv: tuple[str, ...]
    """The arguments as the program would get them, secrets included."""
    cwd: str | None
    """Its working directory, or None if that is your program's own."""
    env: Mapping[str, str]
    """Its environment variables."""
    pid: int
    """A made-up process id."""
    started_at: float
    """When it started, in seconds on the simulation's clock."""
    signals: list[int] = field(default_factory=list)
    """The signals that were sent to it, in order."""
    returncode: int | None = None
    """Its exit code, or None while it is running."""
    via: Via | None = None
    """The ``via`` through which it was to run, or None for a local stage. For a remote stage,
    ``env`` has only the changes to the remote environment."""
    _shown: tuple[str, ...] = ()
    _sent: list[Data] = field(default_factory=list)

    @property
    def stdin(self) -> bytes:
        """All the input that was sent to the stage, whether or not the stage read it.

        If its stdin is a file, this is the part that it has read.
        """
        return b"".join(self._sent)

    def __repr__(self) -> str:
        return f"<Call {self._shown} returncode={self.returncode} signals={self.signals}>"


class Machine:
    """What the processes of one world share: a clock, a list of processes, and a supply of ids."""

    def __init__(self) -> None:
        self.time = 0
        """The virtual time, in nanoseconds."""
        self.processes: list[SimulatedProcess] = []
        """The processes that are alive or still to be reaped."""
        self.ids = count(FIRST_ID)


class SimulatedProcess:
    """A pretend process, which is either a stage or a background child of one.

    It implements two protocols of ``_engine/system.py``: ``Child``, by which the engine controls a
    stage, and ``Member``, by which it controls a process that a search has found.
    """

    error: BaseException | None = None
    """What the function of a ``SimulatedFunction`` has raised."""

    def __init__(self, machine: Machine, call: Call, stage: int, steps: Iterable[Step]) -> None:
        self.call = call
        self.pid = call.pid
        self.stage: int | None = stage
        self.ends: list[End] = []
        """The process's stdin, stdout and stderr, in that order, and any further descriptors."""
        self.group = [self]
        """Its process group: itself and, if it is a stage, its background children."""
        self.traits: set[str] = set()
        """Those of the steps ``ignore_stop`` and ``unkillable`` that the process has carried
        out."""
        self.ports: set[int] = set()
        self.wakes_at: int | None = None
        """When the present ``sleep`` or ``work`` step ends. None if there is none, or it is
        endless."""
        self.written = 0
        self.holds_output: bool | None = False
        self.memory = 0
        self.waiting_for: str | None = None
        self.on_exit: Callback | None = None
        self.reaped = False
        self.released = False
        """True once the engine has no more use for the process, so that it can be forgotten when
        dead."""
        self._machine = machine
        self._disowned = False
        self._unread = b""
        """What came after the data that ``expect`` was waiting for."""
        self._cpu_time = 0
        self._working_since: int | None = None
        self._remote_end: RemoteEnd | None = None
        self._steps = (step for step in steps)  # Unlike any iterable, this can be closed.
        self._coroutine = self._act()

    def is_alive(self) -> bool:
        return self.call.returncode is None

    alive = property(is_alive)

    @property
    def cpu(self) -> int:
        since = self._working_since
        return self._cpu_time + (0 if since is None else self._machine.time - since)

    def sample(self, stage: "SimulatedProcess") -> ProcessSample:
        """Describe this process as a sample of a real tree would.

        ``stage`` is the stage that it belongs to, which may be the process itself. A background
        child is a fork of that stage, and so has the same arguments.
        """
        argv, counters = stage.call.argv, Counters(self.cpu, resident=self.memory)
        parent = os.getpid() if self is stage else stage.pid if stage.alive else 1
        identity = self.pid, parent, 0, os.path.basename(argv[0]), self.stage, self is stage
        return ProcessSample(*identity, counters, self.memory, self.memory, argv, self.waiting_for)

    def advance(self) -> bool:
        """Act until the process has to wait, and return whether it did anything."""
        acted = False
        while self.alive and next(self._coroutine, True):
            acted = True
        return acted

    def _act(self) -> Iterator[bool]:
        """Carry the steps out, yielding True after progress and False while blocked."""
        try:
            for name, value in self._steps:
                if name in ("out", "err"):
                    yield from self._write(self.ends[1 if name == "out" else 2], value)
                elif name == "expect":
                    yield from self._expect(value)
                elif name == "write_file" and not write_file(value, self.call.cwd or ""):
                    self.die(1)
                elif name in ("sleep", "work"):
                    yield from self._pass_time(value, name == "work")
                elif name == "use_memory":
                    self.memory += value
                elif name in ("exit", "die"):
                    self.die(value if name == "exit" else -value)
                elif name == "disconnect":
                    self._remote_end = RemoteEnd(lost=True)
                    self.die(0)
                elif name in ("copy_stdin", "read_all"):
                    while data := (yield from self._read()):
                        yield from self._write(self.ends[1], data if name == "copy_stdin" else b"")
                elif name == "hold_pipes":
                    self._fork(value)
                elif name == "listen":
                    self.ports.add(value)
                elif name in TRAITS:
                    self.traits.add(name)
                yield True
            self.die(0 if self.error is None else 1)
        except BrokenPipeError:
            self.die(-SIGPIPE)

    def start_with(self, ends: list[End]) -> None:
        """Take these descriptors, and begin to act at the next poll."""
        self.ends = ends
        self._machine.processes.append(self)

    def _fork(self, duration: int | None) -> None:
        """Start the background child of a ``hold_pipes`` step, which sleeps for ``duration``."""
        call = Call((), None, {}, next(self._machine.ids), 0)
        child = SimulatedProcess(self._machine, call, self.stage or 0, [("sleep", duration)])
        child.traits, child.holds_output, child.released = set(self.traits), self.holds_output, True
        child.start_with([end.copy() for end in self.ends[1:3]])
        self.group.append(child)

    def _write(self, end: End, data: bytes) -> Iterator[bool]:
        unwritten = memoryview(data)
        while unwritten:
            taken = end.write(unwritten)
            self.written += taken
            unwritten = unwritten[taken:]
            self.waiting_for = "pipe"
            yield taken > 0

    def _read(self) -> Generator[bool, None, bytes]:
        """Wait for input and return it. Empty bytes mean the end of the input."""
        while (data := self._unread or self.ends[0].read()) is None:
            self.waiting_for = "pipe" if self.stage else "input"
            yield False
        self._unread = b""
        yield True
        return data

    def _expect(self, wanted: bytes) -> Iterator[bool]:
        seen = b""
        while wanted not in seen:
            if not (data := (yield from self._read())):
                return self.die(1)
            seen = seen[-len(wanted) :] + data
        self._unread += seen[seen.index(wanted) + len(wanted) :]

    def _pass_time(self, duration: int | None, working: bool) -> Iterator[bool]:
        """Stay blocked for ``duration`` of virtual time, using CPU time if ``working``."""
        self.wakes_at = None if duration is None else self._machine.time + duration
        self._working_since = self._machine.time if working else None
        self.waiting_for = None if working else "sleep"
        while self.wakes_at is None or self._machine.time < self.wakes_at:
            yield False
        self._cpu_time, self._working_since, self.wakes_at = self.cpu, None, None

    def die(self, returncode: int) -> None:
        if self.alive:
            self._cpu_time, self._working_since = self.cpu, None
            self.call.returncode = returncode
            self._steps.close()
            for end in self.ends:
                end.close()

    def receive(self, number: int) -> None:
        """Die of a signal, unless it is harmless or the script has said to ignore it."""
        ignored = "unkillable" in self.traits or (self.traits and number != SIGKILL)
        if not ignored and number not in HARMLESS_SIGNALS:
            self.die(-number)

    # What the engine calls

    def watch(self, callback: Callback) -> None:
        self.on_exit = callback

    def reap(self) -> Exit | None:
        if self.alive:
            return None
        self.reaped, self.on_exit = True, None
        lingers = any(member.alive for member in self.group)
        returncode = None if self._remote_end else self.call.returncode
        return Exit(returncode, lingers, Rusage(self.cpu, self.memory), self._remote_end)

    def send(self, signal: int, whole_group: bool = True) -> None:
        assert not self.reaped, "signalled after its pid could have been reused"
        if signal:
            self.call.signals.append(signal)
        for member in self.group if whole_group else [self]:
            member.receive(signal)

    terminate = send

    def kill(self) -> None:
        self.send(SIGKILL)

    def disown(self) -> None:
        self._disowned = True

    def release(self) -> None:
        self.released = True
        for member in () if self._disowned else self.group:
            member.receive(SIGKILL)


class SimulatedFunction(SimulatedProcess):
    """A transform in a simulated pipeline. The function is real, but its pipes are simulated.

    There is no thread on which the function could wait for input, so it is called only once all of
    its input has arrived.
    """

    def __init__(self, machine: Machine, function: Function, copy_of: Callable[[Any], End]) -> None:
        super().__init__(machine, Call((), None, {}, 0, 0), 0, self._apply(function))
        self._copy_of = copy_of

    def start(self, stdin: int | None, stdout: int | None) -> None:
        self.start_with([self._copy_of(stdin), self._copy_of(stdout)])

    def _apply(self, function: Function) -> Iterator[Step]:
        yield "read_all", None
        try:
            with closing(function(map(bytes, filter(None, self.ends[0].history)))) as output:
                yield from (("out", data) for data in output)
        except Exception as error:
            self.error = error
