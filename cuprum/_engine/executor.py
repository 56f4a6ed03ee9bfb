"""Runs one run: turns what the system reports into events, and effects into system calls."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from cuprum._core import events
from cuprum._core.effects import Action
from cuprum._core.idle import Work
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import Outcome, Reach, State
from cuprum._engine.force import end_by_force
from cuprum._engine.input import WriteEnds
from cuprum._engine.launch import Launch, NoSpawn, Spawn
from cuprum._engine.loop import Loop
from cuprum._engine.output import Readers
from cuprum._engine.plan import Plan
from cuprum._engine.shared import Happening, Notice, SharedRun
from cuprum._engine.system import Callback, Child, Member, ProcessTree, Query, SearchResult

if TYPE_CHECKING:
    from cuprum._engine.relay import Relay

SIGKILL = 9


class Executor:
    """Its public methods, except ``abort``, are for the caller's side; the rest is the loop's."""

    def __init__(self, loop: Loop, plan: Plan, state: State) -> None:
        self.job = SharedRun(plan, state)
        self._loop = loop
        self._now = loop.system.now
        self._events: deque[events.Event] = deque()
        self._stepping = False
        self._launch: Launch | None = None
        self._tree: ProcessTree | None = None
        self._children: list[Child] = []
        self._unreaped: dict[int, Child] = {}
        self._members: dict[int, Member] = {}
        self._readers: Readers | None = None
        self._write_ends: WriteEnds | None = None
        self._tick_at: int | None = None
        self._timer: int | None = None
        self._relay: Relay | None = None
        # Most runs need no queue, and most programs need not import any.
        if plan.live or plan.stdout.delivered or plan.stderr.delivered:
            from cuprum._engine import relay

            self._relay = relay.Relay(loop, self.job, _weakly(self, Executor._review))
        if plan.fed:
            from cuprum._engine.buffer import Feed

            self.job.feed = Feed(_weakly(self, Executor._feed))

    def submit(self) -> None:
        self._post(self._begin)

    def refuse(self, error: Exception) -> None:
        """Record that the run could not even be submitted."""
        job, now = self.job, self._now()
        for event in (events.Begun(now), events.SpawnFailed(now, 0)):
            job.state, _ = step(job.state, event)
        job.spawn_error = error
        self._finish(0)

    def request(self, make_event: Callable[[int], events.Event] | None = None) -> None:
        """Tell the run something; with no event, only that its budget has moved."""
        self._post(partial(self._update_then, make_event))

    def send_signal(self, signal: int) -> None:
        self._post(partial(self._send_signal, signal))

    def _post(self, message: Callback) -> None:
        if not self.job.done:
            self._loop.host.post(message)

    # Stepping

    def _emit(self, event: events.Event) -> None:
        job, waiting = self.job, self._events
        waiting.append(event)
        if self._stepping or job.crashed:
            return
        self._stepping = True
        while waiting:
            before = job.state
            job.state, effects = step(before, waiting.popleft())
            for action, target in effects:
                try:
                    self._ACTIONS[action](self, target)
                except Exception as error:
                    self._fail(error)
            if self._relay is not None and job.state.phase is not before.phase:
                self._review()
        self._stepping = False
        if (when := next_tick(job.state)) != self._tick_at:
            self._set_timer(when)
        if job.done and self._is_settled():
            self._loop.runs.discard(self)
            # They refer back to us, and a cycle would keep the output until a collection.
            self._readers = self._write_ends = None

    def _fail(self, error: Exception) -> None:
        self.job.fault = self.job.fault or error
        self._emit(events.Aborted(self._now(), Outcome.FAILED))

    def _attempt(self, call: Callback) -> None:
        try:
            call()
        except Exception as error:
            self._fail(error)

    def _is_settled(self) -> bool:
        return not (self._launch or self._unreaped or self.job.state.tree.searching)

    def _set_timer(self, when: int | None) -> None:
        if self._timer is not None:
            self._loop.cancel(self._timer)
        self._tick_at = when
        self._timer = None if when is None else self._loop.call_at(when, self._tick)

    # Events

    def _begin(self) -> None:
        if not self.job.done:
            self._loop.runs.add(self)
            self._update_budget()
            self._emit(events.Begun(self._now()))

    def _tick(self) -> None:
        self._tick_at = self._timer = None
        self._update_then(events.Tick)

    def _update_then(self, make_event: Callable[[int], events.Event] | None) -> None:
        """The reducer hears of pauses and exits before any timer or request."""
        self._update_budget()
        for index in tuple(self._unreaped):
            self._reap(index)
        if make_event is not None:
            self._emit(make_event(self._now()))

    def _update_budget(self) -> None:
        if self.job.plan.budget and (limit := self.job.plan.budget()) != self.job.state.budget:
            self._emit(events.BudgetMoved(self._now(), limit))

    def _report(self, report: Spawn | NoSpawn) -> None:
        self._loop.host.post(partial(self._launched, report))

    def _launched(self, report: Spawn | NoSpawn) -> None:
        job = self.job
        if isinstance(report, NoSpawn):
            self._launch = None
            job.spawn_error = report.error
            self._emit(events.SpawnFailed(self._now(), report.stage))
            return
        index, child = report.stage, report.child
        if index + 1 == len(job.plan.stages):
            self._launch = None
        self._children.append(child)
        self._unreaped[index] = child
        if index == 0:
            self._take_over(report)
        if job.crashed:
            self._end_by_force()
            return
        job.active_at = now = self._now()
        self._notify(Happening.STARTED, index, child.pid)
        self._emit(events.Spawned(now, index, child.pid))
        if index in self._unreaped:
            self._attempt(partial(child.watch, partial(self._reap, index)))
        if index == 0 and self._readers is not None:
            self._attempt(self._readers.start)
            self._feed()
        if job.plan.live or job.feed is not None:
            job.notify()
        if self._launch is None:
            self._attempt(self._loop.system.stock_up)

    def _take_over(self, spawn: Spawn) -> None:
        job, wiring = self.job, spawn.wiring
        self._tree = spawn.tree
        system, emit, fail = self._loop.system, self._emit, self._fail
        self._readers = Readers(system, job, wiring.outputs, self._relay, emit, fail)
        if wiring.write_ends:
            self._write_ends = WriteEnds(system, job, wiring.write_ends, emit, fail)
        if job.done:
            spawn.tree.close()
            for file in wiring.files.values():
                file.close()
        else:
            job.files = wiring.files

    def _reap(self, index: int) -> None:
        if (child := self._unreaped.get(index)) is None:
            return
        try:
            exit = child.reap()
        except Exception as error:
            self._fail(error)
            return
        if exit is not None:
            del self._unreaped[index]
            if self.job.plan.observed:  # Asked here too, since the caller is waiting on this path.
                self._notify(Happening.EXITED, index, child.pid, exit.returncode)
            self._emit(events.Exited(self._now(), index, *exit))

    def _searched(self, reach: Reach, finding: SearchResult | Exception) -> None:
        found = None
        if isinstance(finding, SearchResult):
            self._members = {member.pid: member for member in finding.members}
            found = tuple(events.FoundProcess(m.pid, m.stage) for m in finding.members)
        else:
            self.job.fault = self.job.fault or finding
        self._update_then(lambda now: events.Searched(now, reach, found))

    def _sampled(self, finding: SearchResult | Exception) -> None:
        if not isinstance(finding, SearchResult):
            self._fail(finding)
            return
        readers = self._readers
        active_at = self._now() if readers and readers.held else self.job.active_at
        # What we read ourselves is output, which ``active_at`` dates more exactly.
        work = Work(finding.work.cpu, finding.work.written - (readers.bytes_read if readers else 0))
        self._update_then(lambda now: events.Sampled(now, active_at, work))

    def _review(self) -> None:
        if self._readers is not None and not self.job.done:
            self._attempt(self._readers.review)

    def _feed(self) -> None:
        if self._write_ends is not None:
            self._write_ends.feed()

    def _send_signal(self, signal: int) -> None:
        self._update_then(None)
        for index, child in tuple(self._unreaped.items()):
            self._attempt(partial(child.send, signal))
            self._notify(Happening.SIGNALLED, index, child.pid, signal)

    def _notify(
        self, what: Happening, stage: int | None, pid: int, value: int | None = None
    ) -> None:
        if self.job.plan.observed and not self.job.done:
            self.job.notices.append(Notice(what, self._now(), stage, pid, value))
            self.job.notify()

    # Effects

    def _start_launch(self, _: int) -> None:
        job = self.job
        self._launch = Launch(self._loop.system, job.plan, job.state.policy.fail_fast, self._report)
        self._loop.host.run_launch(self._launch.run)

    def _withdraw(self, _: int) -> None:
        if self._launch is not None:
            self._launch.withdraw()

    def _terminate(self, index: int) -> None:
        # The stage may have been reaped while this effect's event waited its turn.
        if child := self._unreaped.get(index):
            child.terminate(self.job.state.signal)
            if self.job.state.signal:
                self._notify(Happening.SIGNALLED, index, child.pid, self.job.state.signal)

    def _kill(self, index: int) -> None:
        if child := self._unreaped.get(index):
            child.kill()
            self._notify(Happening.SIGNALLED, index, child.pid, SIGKILL)

    def _terminate_stray(self, pid: int) -> None:
        self._members[pid].terminate(self.job.state.signal)
        if self.job.state.signal:
            self._notify(Happening.SIGNALLED, None, pid, self.job.state.signal)

    def _kill_stray(self, pid: int) -> None:
        if member := self._members.get(pid):
            member.kill()
            self._notify(Happening.SIGNALLED, None, pid, SIGKILL)

    def _search(self, _: int) -> None:
        assert self._tree is not None
        reach = self.job.state.tree.reach
        self._loop.search(Query(self._tree, reach), partial(self._searched, reach))

    def _sample(self, _: int) -> None:
        idle = self.job.state.idle
        if self._tree is not None and idle is not None and idle.counts_work:
            self._loop.search(Query(self._tree, Reach.EVERYTHING, True), self._sampled)
        else:
            self._sampled(SearchResult(()))

    def _flush_output(self, index: int) -> None:
        assert self._readers is not None
        self._readers.flush(index)

    def _close_output(self, index: int) -> None:
        assert self._readers is not None
        self._readers.close(index)

    def _close_write_end(self, index: int) -> None:
        assert self._write_ends is not None
        self._write_ends.close(index)

    def _disown(self, index: int) -> None:
        self._children[index].disown()

    def _release(self, index: int) -> None:
        self._children[index].release()

    def _finish(self, _: int) -> None:
        job = self.job
        try:
            if self._relay is not None:
                self._relay.cancel_timers()
            if self._tree is not None:
                self._tree.close()
        finally:
            job.finished_at = self._now()
            job.done = True
            job.notify()

    _ACTIONS: ClassVar[dict[Action, Callable[["Executor", int], None]]] = {
        Action.LAUNCH: _start_launch,
        Action.WITHDRAW: _withdraw,
        Action.TERMINATE: _terminate,
        Action.KILL: _kill,
        Action.TERMINATE_STRAY: _terminate_stray,
        Action.KILL_STRAY: _kill_stray,
        Action.SEARCH: _search,
        Action.SAMPLE: _sample,
        Action.FLUSH_OUTPUT: _flush_output,
        Action.CLOSE_OUTPUT: _close_output,
        Action.CLOSE_WRITE_END: _close_write_end,
        Action.DISOWN: _disown,
        Action.RELEASE: _release,
        Action.FINISH: _finish,
    }

    # The engine itself has failed

    def abort(self, error: BaseException) -> None:
        job = self.job
        job.crashed = not job.done
        job.fault = error
        try:
            self._withdraw(0)
            self._end_by_force()
        finally:
            if job.crashed:
                self._finish(0)

    def _end_by_force(self) -> None:
        unreaped, self._unreaped = list(self._unreaped.values()), {}
        pipes = [ends for ends in (self._readers, self._write_ends) if ends is not None]
        end_by_force(self._loop.system, self._tree, unreaped, self._children, pipes)


def _weakly(executor: Executor, method: Callable[[Executor], None]) -> Callback:
    """A way for the job's queues to post to the executor, without keeping it alive."""
    import weakref

    reference = weakref.ref(executor)

    def post() -> None:
        if (alive := reference()) is not None:
            alive._post(partial(method, alive))

    return post
