"""A simulated operating system, which implements the ``System`` of ``_engine/system.py``.

The protocols there say what each method is for. Nothing here ever waits, and the clock moves only
when ``VirtualEngine`` moves it. An *end* is a simulated file descriptor (see ``_ends.py``).
"""

from collections.abc import Callable, Collection, Sequence
from typing import cast

from cuprum._command.via import Via
from cuprum._core.idle import Work
from cuprum._core.prompts import Activity, InputState, Wait
from cuprum._engine.launch import Launch
from cuprum._engine.plan import Environment, Plan, PtyPlan, StagePlan
from cuprum._engine.system import (
    Activities,
    Data,
    Descriptors,
    Function,
    PipeUse,
    ProcessTree,
    Query,
    RemoteChild,
    Sample,
    SampleRequest,
    SearchResult,
    Snapshot,
    System,
)
from cuprum._host.threads import Callback, do_nothing
from cuprum.testing._dispatch import Dispatcher
from cuprum.testing._ends import End, FileEnd, Pipe, PipeEnd
from cuprum.testing._simulated import FIRST_ID, Call, Machine, SimulatedFunction, SimulatedProcess


class _LostClient:
    """Stands in for a ``RemoteChild``, when a message asks how its connection was lost."""

    error, has_started, client_returncode, recent_output = None, True, 255, (b"", b"")
    saved, written, release = b"", 0, staticmethod(do_nothing)


class SimulatedTree:
    """The simulated processes of one run. It implements ``ProcessTree``."""

    def __init__(self, system: "SimulatedSystem", launch: Launch, feed: list[Data] | None) -> None:
        """``feed`` is the record of the run's input, if we write that input to the first stage."""
        self.children: list[SimulatedProcess] = []
        self._system, self._launch, self._feed = system, launch, feed

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        system, index = self._system, self._launch.stage
        feed = self._feed if index == 0 else None
        call = system.new_call(stage, [] if feed is None else feed)
        steps = system.dispatcher.steps(stage, call) or ()
        process = SimulatedProcess(system, call, len(self.children), steps)
        process.holds_output = any(stage.descriptors[n].is_run_output for n in (1, 2))
        if stage.via is not None:
            self._launch.remote_stages[index] = cast(RemoteChild, _LostClient())
        system.dispatcher.calls.append(call)
        process.start_with([system.copy_of(end) for end in descriptors.values()])
        if feed is None:
            call._sent = process.ends[0].history  # noqa: SLF001 (users must not see this field.)
        self.children.append(process)

    def recover(self) -> bool:
        return False  # A simulated spawn cannot lose a pid.

    def close(self) -> None:
        """A simulated tree holds nothing."""

    def alive(self) -> list[tuple[SimulatedProcess, SimulatedProcess]]:
        """Each living process, with the stage that it belongs to."""
        return [(each, stage) for stage in self.children for each in stage.group if each.alive]

    def search(self, measurement: SampleRequest | Snapshot | None) -> SearchResult:
        members = [each for each, _ in self.alive()]
        work = Work(sum(each.cpu for each in members), sum(each.written for each in members))
        return SearchResult(members, work, None if measurement is None else self._look(measurement))

    def _look(self, measurement: SampleRequest | Snapshot) -> Sample:
        """Take the sample or the snapshot that the run's meter has asked for."""
        sampled = tuple(each.sample(stage) for each, stage in self.alive())
        working = sum(each.waiting_for is None for each, _ in self.alive())
        if isinstance(measurement, Snapshot):
            measurement.found += sampled
        elif not working or measurement.limits.cpu_time is None:
            # Unless CPU time is growing towards a limit, nothing can change until a process acts.
            # So we ask to be sampled again at that point, and not on a timer. With a timer there
            # would always be something due, and a world whose processes are all stuck would run for
            # ever.
            return Sample(sampled, 1, on_change=self._system.on_change())
        return Sample(sampled, working or 1)


class SimulatedSystem(Machine, System):
    """The pretend processes and pipes of one world.

    ``poll`` is called by whichever thread is waiting for a run, under the lock of
    ``VirtualEngine``. A launch calls ``spawn`` and ``pipe`` on its caller's own thread, without
    that lock.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        super().__init__()
        self.ends: dict[int, PipeEnd] = {}
        """The simulated descriptors that cuprum itself has open, by their numbers."""
        self.watched: dict[int, Callback] = {}
        self.trees: dict[str, SimulatedTree] = {}
        """The tree of each run that is about to start, by the run's id. ``VirtualEngine.admit``
        puts it here, since it needs more than ``new_tree`` is given."""
        self.busy = False
        """Whether the latest poll found anything to do."""
        self.changes = 0
        """How many polls have found that a process did something."""
        self._change_watchers: list[tuple[int, Callback]] = []

    def wake(self) -> None:
        """Whoever waits for a run looks at the loop's inbox by itself."""

    def close(self) -> None:
        for process in self.processes:
            process.die(-9)

    def now(self) -> int:
        return self.time

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        """Let every process act until it is blocked, and return the callbacks that are then due.

        ``timeout`` is ignored, since only ``VirtualEngine`` lets time pass.
        """
        acted = [process.advance() for process in self.processes]
        # A launch in another thread may append at any moment, so only the part that we saw is
        # replaced.
        polled = self.processes[: len(acted)]
        needed = [each for each in polled if each.alive or each.on_exit or not each.released]
        self.processes[: len(polled)] = needed
        ready = [call for end, call in tuple(self.watched.items()) if self.ends[end].is_ready()]
        ready += [p.on_exit for p in self.processes if p.on_exit and not p.alive]
        self.changes += any(acted)
        ready += [call for seen, call in self._change_watchers if seen != self.changes]
        self._change_watchers = [each for each in self._change_watchers if each[0] == self.changes]
        self.busy = bool(ready) or any(acted)
        return ready

    def on_change(self) -> Callable[[Callback], object]:
        """Return a function that has ``poll`` return a callback once, after a process has acted.

        That counts from now, when the caller has looked at the processes. So a change that comes
        before it registers its callback is not missed.
        """
        seen = self.changes
        return lambda callback: self._change_watchers.append((seen, callback))

    def locate(self, program: str, env: Environment) -> str:
        return program

    def check_directory(self, cwd: str) -> None:
        """Accept any directory, since a simulated process does not need it to exist."""

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        self.dispatcher.check(stage)

    def new_tree(self, plan: Plan, ends: list[int]) -> SimulatedTree:
        return self.trees.pop(plan.run_id)

    def new_call(self, stage: StagePlan, sent: list[Data]) -> Call:
        facts = stage.argv, stage.cwd, stage.env.as_dict(), next(self.ids), self.now() / 1e9
        return Call(*facts, via=cast(Via | None, stage.via), _shown=stage.shown, _sent=sent)

    def new_function(self, function: Function) -> SimulatedFunction:
        return SimulatedFunction(self, function, self.copy_of)

    def data_file(self, data: bytes, ends: list[int]) -> int:
        """No script can open a path, so an empty pipe will do."""
        ends.append(self._end(Pipe(), None))
        return ends[-1]

    def path_of(self, end: int) -> str:
        return f"/dev/fd/{end}"

    def let_user_open(self, end: int, user: int) -> None:
        """Users are not simulated."""

    def has_reader(self, end: int) -> bool:
        return bool(self.ends[end].sink.readers)

    def copy_of(self, end: int | None) -> End:
        """Duplicate a simulated or a real descriptor for a process. None is the null device."""
        return FileEnd(end) if end is None or end < FIRST_ID else self.ends[end].copy()

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        return [q.tree.search(q.measurement) for q in queries if isinstance(q.tree, SimulatedTree)]

    def is_listening(self, port: int, among: Collection[int] | None = None) -> bool:
        candidates = [each for each in self.processes if among is None or each.pid in among]
        return any(each.alive and port in each.ports for each in candidates)

    def activities(self, tree: ProcessTree, stdin: int) -> Activities:
        assert isinstance(tree, SimulatedTree)
        waits = {"input": Wait.INPUT, "pipe": Wait.OTHER, "sleep": Wait.TIME, None: Wait.WORK}
        found = [
            Activity(p.pid, 0, frozenset({waits[p.waiting_for]}), reads_from_a_pipe=bool(p.stage))
            for p, _ in tree.alive()
        ]
        return Activities(found, self.on_change())

    def input_state(self, end: int) -> InputState:
        return InputState(has_unread=bool(self.ends[end].sink.buffer))

    def answer_queries(self, end: int, answers: bytes) -> None:
        """No script can take its terminal out of line mode."""

    def resize(self, end: int, rows: int, columns: int) -> None:
        """No script can ask for the size."""

    def inherited(self, stream: int) -> int | None:
        return stream or None  # A test must not wait for the real keyboard.

    def pipe(self, use: PipeUse, ends: list[int]) -> tuple[int, int]:
        pipe = Pipe()
        ends += self._end(pipe, None), self._end(None, pipe)
        return ends[-2], ends[-1]

    def pty(self, plan: PtyPlan, tree: ProcessTree, ends: list[int]) -> tuple[int, int, int]:
        if plan.echo:
            raise ValueError("Pty(echo=True) is not simulated")
        screen, keyboard = Pipe(terminal=not plan.raw), Pipe()
        ends += self._end(screen, None), self._end(None, keyboard), self._end(keyboard, screen)
        return ends[-3], ends[-2], ends[-1]

    def _end(self, source: Pipe | None, sink: Pipe | None) -> int:
        """Open a simulated descriptor, and return its number."""
        end = next(self.ids)
        self.ends[end] = PipeEnd(source, sink)
        return end

    def watch(self, end: int, callback: Callback, writing: bool) -> None:
        assert end not in self.watched, "watched twice"
        self.watched[end] = callback

    def unwatch(self, end: int) -> None:
        del self.watched[end]

    def read(self, end: int) -> Data | None:
        return self.ends[end].read()

    def write(self, end: int, data: Data) -> int:
        return self.ends[end].write(data)

    def close_end(self, end: int, ends: list[int]) -> None:
        if end in ends:
            ends.remove(end)
            self.ends.pop(end).close()
