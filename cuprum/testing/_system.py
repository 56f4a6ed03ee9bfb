"""A simulated operating system, which implements the ``System`` of ``_engine/system.py``.

The protocols there say what each method is for. Nothing here ever waits, and the clock moves only
when ``VirtualEngine`` moves it. An *end* is a simulated file descriptor (see ``_ends.py``).
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count

from cuprum._command.via import Via
from cuprum._core.idle import Work
from cuprum._core.prompts import Activity, InputState, Wait
from cuprum._engine.plan import Environment, Plan, PtyPlan, StagePlan
from cuprum._engine.system import (
    Activities,
    Data,
    Descriptors,
    Function,
    PipeUse,
    ProcessTree,
    Query,
    Sample,
    SampleRequest,
    SearchResult,
    Snapshot,
)
from cuprum._host.threads import Callback, do_nothing
from cuprum.testing._ends import End, FileEnd, Pipe, PipeEnd
from cuprum.testing._matching import Behaviour
from cuprum.testing._script import Script, steps_in_order
from cuprum.testing._simulated import Call, SimulatedFunction, SimulatedProcess, VirtualClock

# Simulated pids and descriptors start beyond any real one. If a test passes one to the real system
# by mistake, it then names nothing.
_FIRST_ID = 1 << 30


class SimulatedTree:
    """The simulated processes of one run. It implements ``ProcessTree``."""

    def __init__(self, system: "SimulatedSystem", plan: Plan) -> None:
        self._plan = plan
        self._feed = system.feeds.pop(plan.run_id, None)
        self.children: list[SimulatedProcess] = []
        self._system = system

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        feed = self._feed if stage is self._plan.stages[0] else None
        self._system.spawn(stage, self.children, descriptors, feed)
        self.children[-1].holds_output = any(stage.descriptors[n].is_run_output for n in (1, 2))

    def recover(self) -> bool:
        return False  # A simulated spawn cannot lose a pid.

    def close(self) -> None:
        """A simulated tree holds nothing."""

    def search(self, measurement: SampleRequest | Snapshot | None) -> SearchResult:
        members = [member for stage in self.children for member in stage.group if member.alive]
        work = Work(sum(each.cpu for each in members), sum(each.written for each in members))
        return SearchResult(members, work, None if measurement is None else self._look(measurement))

    def _look(self, measurement: SampleRequest | Snapshot) -> Sample:
        """Take the sample or the snapshot that the run's meter has asked for."""
        alive = [(each, stage) for stage in self.children for each in stage.group if each.alive]
        sampled = tuple(each.sample(stage) for each, stage in alive)
        working = sum(each.working for each, _ in alive)
        if isinstance(measurement, Snapshot):
            measurement.found += sampled
        elif not working or measurement.limits.cpu_time is None:
            # Unless CPU time is growing towards a limit, nothing can change until a process acts.
            # So we ask to be sampled again at that point, and not on a timer. With a timer there
            # would always be something due, and a world whose processes are all stuck would run for
            # ever.
            on_change = partial(self._system.call_on_change, self._system.changes)
            return Sample(sampled, 1, on_change=on_change)
        return Sample(sampled, working or 1)


class SimulatedSystem:
    """The pretend processes and pipes of one world.

    ``poll`` is called by whichever thread is waiting for a run, under the lock of
    ``VirtualEngine``. A launch calls ``spawn`` and ``pipe`` on its caller's own thread, without
    that lock.
    """

    def __init__(self, match: Callable[[StagePlan, bool], Behaviour]) -> None:
        """``match`` finds a stage's script, and is told whether the stage is really starting."""
        self.clock = VirtualClock()
        self.calls: list[Call] = []
        self.processes: list[SimulatedProcess] = []
        """The processes that are alive or still to be reaped."""
        self.ends: dict[int, PipeEnd] = {}
        """The simulated descriptors that cuprum itself has open, by their numbers."""
        self.watched: dict[int, Callback] = {}
        self.feeds: dict[str, list[Data]] = {}
        """For each run that is about to start, by its id, the list that records all of its input.
        ``VirtualEngine.admit`` puts the list here, and the run's tree takes it for
        ``Call.stdin``."""
        self.on_wake: Callback = do_nothing
        self.busy = False
        """Whether the latest poll found anything to do."""
        self.changes = 0
        """How many polls have found that a process did something."""
        self._change_watchers: list[tuple[int, Callback]] = []
        self._match = match
        self._ids = count(_FIRST_ID)

    def wake(self) -> None:
        self.on_wake()

    def close(self) -> None:
        for process in self.processes:
            process.die(-9)

    def set_temporary(self, path: str, exists: bool) -> None:
        """The death of the interpreter is not simulated."""

    def has_temporaries(self) -> bool:
        return False

    def forget(self, ends: list[int]) -> None:
        """A forked child has a world of its own."""

    def now(self) -> int:
        return self.clock.now

    def next_wake(self) -> int | None:
        times = [p.wakes_at for p in self.processes if p.alive and p.wakes_at is not None]
        return min(times, default=None)

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        """Let every process act until it is blocked, and return the callbacks that are then due.

        ``timeout`` is ignored, since only ``VirtualEngine`` lets time pass.
        """
        acted = [process.advance() for process in self.processes]
        self.processes = [p for p in self.processes if p.alive or p.on_exit or not p.released]
        ready = [call for end, call in tuple(self.watched.items()) if self.ends[end].is_ready()]
        ready += [p.on_exit for p in self.processes if p.on_exit and not p.alive]
        self.changes += any(acted)
        ready += [call for seen, call in self._change_watchers if seen != self.changes]
        self._change_watchers = [each for each in self._change_watchers if each[0] == self.changes]
        self.busy = bool(ready) or any(acted)
        return ready

    def call_on_change(self, changes_seen: int, callback: Callback) -> None:
        """Have ``poll`` return ``callback`` once, when ``changes`` differs from ``changes_seen``.

        The caller passes the count as it was when it looked at the processes. So a change that
        comes between that look and this call is not missed.
        """
        self._change_watchers.append((changes_seen, callback))

    def locate(self, program: str, env: Environment) -> str:
        return program

    def check_directory(self, cwd: str) -> None:
        """Accept any directory, since a simulated process does not need it to exist."""

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        self._match(stage, False)

    def new_tree(self, plan: Plan, ends: list[int]) -> SimulatedTree:
        return SimulatedTree(self, plan)

    def spawn(
        self,
        stage: StagePlan,
        stages: list[SimulatedProcess],
        descriptors: Descriptors,
        feed: list[Data] | None,
    ) -> None:
        """Start a process that acts out the stage's script, and append it to ``stages``.

        ``feed`` is the record of the run's input, if we write that input to this stage.
        """
        started_at = self.clock.now / 1e9
        via, sent = stage.via if isinstance(stage.via, Via) else None, [] if feed is None else feed
        facts = stage.argv, stage.cwd, stage.env.as_dict(), next(self._ids), started_at
        call = Call(*facts, via=via, _shown=stage.shown, _sent=sent)
        behaviour = self._match(stage, True)
        script = behaviour if isinstance(behaviour, Script) else behaviour(call)
        if not isinstance(script, Script):
            raise TypeError(f"the function for {call!r} must return a Script, not {script!r}")
        steps, ends = steps_in_order(script), [self._copy_of(end) for end in descriptors.values()]
        if feed is None:
            call._sent = ends[0].history  # noqa: SLF001 (users must not see this field.)
        process = SimulatedProcess(self.clock, call, len(stages), steps, ends, self._fork)
        self.calls.append(call)
        self.processes.append(process)
        stages.append(process)

    def new_function(self, function: Function) -> SimulatedFunction:
        return SimulatedFunction(self.clock, function, self._copy_of, self._add_process)

    def _add_process(self, process: SimulatedProcess) -> None:
        """Add a process to the present list, which ``poll`` replaces with a new one each time."""
        self.processes.append(process)

    def data_file(self, data: bytes, ends: list[int]) -> int:
        """No script can open a path, so an empty pipe will do."""
        ends.append(self._end(Pipe(), None))
        return ends[-1]

    def path_of(self, end: int) -> str:
        return f"/dev/fd/{end}"

    def let_user_open(self, end: int, user: int) -> None:
        """Users are not simulated."""

    def has_reader(self, end: int) -> bool:
        return self.ends[end].has_reader()

    def _copy_of(self, end: int | None) -> End:
        """Duplicate a simulated or a real descriptor for a process. None is the null device."""
        return FileEnd(end) if end is None or end < _FIRST_ID else self.ends[end].copy()

    def _fork(self, parent: SimulatedProcess, duration: int | None) -> None:
        """Start the background child of a ``hold_pipes`` step, which sleeps for ``duration``."""
        call = Call((), None, {}, next(self._ids), self.clock.now / 1e9)
        ends = [FileEnd(None), parent.ends[1].copy(), parent.ends[2].copy()]
        steps = [("sleep", duration)]
        child = SimulatedProcess(self.clock, call, parent.stage or 0, steps, ends, self._fork)
        child.traits, child.released = set(parent.traits), True
        child.holds_output = parent.holds_output
        parent.group.append(child)
        self.processes.append(child)

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        return [q.tree.search(q.measurement) for q in queries if isinstance(q.tree, SimulatedTree)]

    def is_listening(self, port: int, among: Collection[int] | None = None) -> bool:
        candidates = [each for each in self.processes if among is None or each.pid in among]
        return any(each.alive and port in each.ports for each in candidates)

    def activities(self, tree: ProcessTree, stdin: int) -> Activities:
        assert isinstance(tree, SimulatedTree)
        waits = {"input": Wait.INPUT, "pipe": Wait.OTHER, "sleep": Wait.TIME, None: Wait.WORK}
        found = [
            Activity(
                each.pid,
                0,
                frozenset({waits[each.waiting_for]}),
                reads_from_a_pipe=bool(each.stage),
            )
            for stage in tree.children
            for each in stage.group
            if each.alive
        ]
        return Activities(found, partial(self.call_on_change, self.changes))

    def input_state(self, end: int) -> InputState:
        return InputState(has_unread=self.ends[end].has_unread())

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
        end = next(self._ids)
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

    def write_now(
        self, end: int, ends: list[int], data: bytes, is_next: Callable[[], bool]
    ) -> bool:
        return False  # Decline this shortcut, so that the executor writes the data.

    def close_end(self, end: int, ends: list[int]) -> None:
        if end in ends:
            ends.remove(end)
            self.ends.pop(end).close()

    # The real system goes on reading such a pipe, so that a shell session's background job does not
    # die of SIGPIPE. A simulated background child never writes, so closing the pipe is enough.
    discard_end = close_end
