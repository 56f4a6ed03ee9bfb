"""Runs one run: turns what the system reports into events, and effects into system calls."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar

from cuprum._core import events, requests
from cuprum._core.effects import Action
from cuprum._core.idle import Work, judge
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import PipePhase, Reach, RunPhase
from cuprum._engine.input import Input
from cuprum._engine.loop import Loop
from cuprum._engine.meter import Meter
from cuprum._engine.output import Outputs
from cuprum._engine.shared import Happening, Notice, SharedRun
from cuprum._engine.system import Callback, Child, Member, Query, SearchResult
from cuprum._host import native

SIGKILL = 9
_FORCED_DEATH = 0.5


class Executor:
    """One run, on the supervisor's thread. The caller's side uses only ``notify``."""

    def __init__(self, loop: Loop, run: SharedRun) -> None:
        self.loop = loop
        self.run = run
        self._now = loop.system.now
        self._events: deque[events.Event] = deque()
        self._stepping = False
        self._requests_seen = 0
        self._launched = False
        self._children: list[Child] = []
        self._unreaped: dict[int, Child] = {}
        self._processes = run.plan.processes
        self._members: dict[int, Member] = {}
        self._outputs: Outputs | None = None
        self._input: Input | None = None
        self._meter = Meter(loop, run, self._emit)
        self._unwanted: list[int] = []
        self._tick_at: int | None = None
        self._timer: int | None = None

    def notify(self) -> None:
        """Have the supervisor look at what the caller's side has changed.

        This is the only message that callers send. It carries nothing, so a caller that was
        interrupted and cannot tell whether it was sent simply sends it again.
        """
        if not self.run.done:
            self.loop.post(self._catch_up)

    # Stepping

    def _emit(self, event: events.Event) -> None:
        run, waiting = self.run, self._events
        waiting.append(event)
        if self._stepping or run.crashed:
            return
        self._stepping = True
        while waiting:
            phase = run.state.phase
            run.state, effects = step(run.state, waiting.popleft())
            self._meter.review()
            for action, target in effects:
                self._attempt(partial(self._ACTIONS[action], self, target))
            if self._outputs is not None and run.state.phase is not phase:
                self._attempt(self._outputs.review)
        self._stepping = False
        if (when := next_tick(run.state)) != self._tick_at:
            self._set_timer(when)
        self._finish_if_over()

    def _attempt(self, call: Callback) -> None:
        try:
            call()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.run.fault = self.run.fault or error
        self._emit(requests.for_error(self._now()))

    def _set_timer(self, when: int | None) -> None:
        if self._timer is not None:
            self.loop.cancel(self._timer)
        self._tick_at = when
        self._timer = None if when is None else self.loop.call_at(when, self._tick)

    # Events from the caller's side

    def _catch_up(self) -> None:
        run, launch = self.run, self.run.launch
        if run.done:
            return
        if run.state.phase is RunPhase.NEW:
            self._emit(events.Begun(run.started_at))
        # Read first: whatever the launch did, and whatever cancelled it, came before its end.
        launch_is_over = launch.over
        for child in launch.children[len(self._children) :]:
            self._adopt(child)
        if launch_is_over and not self._launched:
            # Before any request, or our own copy of a child's end would make its pipe look cut.
            for end in launch.child_ends:
                self._close_now(end)
        self._update_budget()
        for request in run.requests[self._requests_seen :]:
            self._requests_seen += 1
            self._refresh()
            self._emit(request._replace(now=self._now()))
        if launch_is_over and not self._launched:
            self._take_over()
        # A process runs before its spawn returns, so until then a signal would miss it.
        while self._launched and run.signals:
            self._send_signal(*run.signals.popleft())
        if self._outputs is not None:
            self._attempt(self._outputs.resize)
            self._attempt(self._outputs.review)
        if self._input is not None:
            self._input.write()

    def _adopt(self, child: Child) -> None:
        run, index = self.run, len(self._children)
        self._children.append(child)
        self._unreaped[index] = child
        if index == 0:
            self._outputs = Outputs(self.loop, run, self._emit, self._fail)
            if run.state.policy.fed:
                self._input = Input(self.loop.system, run, self._emit, self._fail)
        self._notice(Happening.STARTED, index, child.pid)
        self._emit(events.Spawned(self._now(), index, child.pid))
        if index in self._unreaped:
            reap = partial(self._reap, index)
            self._attempt(
                partial(child.watch, reap if child.pid else partial(self.loop.post, reap))
            )

    def _take_over(self) -> None:
        """The launch is over, so its descriptors are ours to close."""
        run = self.run
        self._launched = True
        self._close()
        if len(self._children) < len(run.plan.stages):
            self._emit(events.SpawnFailed(self._now(), max(run.launch.stage, len(self._children))))
        self._finish_if_over()
        if run.live or run.state.policy.fed:
            run.notify()

    def _update_budget(self) -> None:
        if self.run.plan.budget and (limit := self.run.plan.budget()) != self.run.state.budget:
            self._emit(events.BudgetMoved(self._now(), limit))

    def _send_signal(self, signal: int, whole_group: bool) -> None:
        self._refresh()
        for index, child in tuple(self._unreaped.items()):
            self._attempt(partial(child.send, signal, whole_group))
            self._notice(Happening.SIGNALLED, index, child.pid, signal)

    # Events from the system

    def _refresh(self) -> None:
        """The reducer hears of pauses and exits before any timer or request."""
        self._update_budget()
        for index in tuple(self._unreaped):
            self._reap(index)

    def _tick(self) -> None:
        self._tick_at = self._timer = None
        self._refresh()
        gone = []
        if self.run.state.phase is RunPhase.KILLING:  # A busy host's search may be long in coming.
            with suppress(Exception):
                gone = [pid for pid, member in self._members.items() if not member.is_alive()]
        self._emit(events.Tick(self._now(), tuple(gone)))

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
            self._notice(Happening.EXITED, index, child.pid, exit.returncode)
            use = self._meter.exited(
                self._processes.index(index) if child.pid else None, exit.spent
            )
            reader_left = self._has_lost_its_reader(index)
            self._emit(
                events.Exited(self._now(), index, exit.returncode, exit.lingers, use, reader_left)
            )

    def _has_lost_its_reader(self, stage: int) -> bool:
        end = self.run.launch.write_ends.get(stage + 1)
        is_open = end is not None and self.run.state.write_ends[stage + 1] is PipePhase.OPEN
        return end is not None and is_open and not self.loop.system.has_reader(end)

    def _searched(self, reach: Reach, finding: SearchResult | Exception) -> None:
        found, unidentified = None, False
        if isinstance(finding, SearchResult):
            self._members = {member.pid: member for member in finding.members}
            unidentified = finding.unidentified
            stages: dict[int | None, int] = dict(enumerate(self._processes))
            found = tuple(
                events.FoundProcess(each.pid, stages.get(each.stage), each.writes)
                for each in finding.members
            )
        else:
            self.run.fault = self.run.fault or finding
        self._refresh()
        self._emit(events.Searched(self._now(), reach, found, unidentified))

    def _sampled(self, finding: SearchResult | Exception, has_snapshot: bool = False) -> None:
        if not isinstance(finding, SearchResult):  # The run may be at work, for all that we know.
            self.run.fault = self.run.fault or finding
            self._emit(events.Sampled(self._now(), self._now(), Work()))
            return
        active_at, bytes_read = self.run.heartbeat_at, 0
        if self._outputs is not None:
            active_at = max(active_at, self._outputs.active_at)
            bytes_read = self._outputs.bytes_read
        # What we read ourselves is output, which ``active_at`` dates more exactly.
        written = finding.work.written - bytes_read
        if self.run.state.idle and self.run.state.idle.counts_work:
            written += sum(each.written for each in tuple(self.run.launch.functions.values()))
        work = finding.work._replace(written=written)
        self._refresh()
        now, idle = self._now(), self.run.state.idle
        if idle and not has_snapshot and judge(idle, now, active_at, work) is None:
            self._meter.after_snapshot(partial(self._sampled, finding, True))
        else:
            self._emit(events.Sampled(now, active_at, work))

    def _notice(
        self, what: Happening, stage: int | None, pid: int, value: int | None = None
    ) -> None:
        if pid and self.run.plan.observed and not self.run.done:
            self.run.notices.append(Notice(what, self._now(), stage, pid, value))
            self.run.notify()

    # Effects

    def _nothing(self, _: int) -> None:
        """The caller has acted on LAUNCH already, and ``_finish_if_over`` acts on FINISH."""

    def _withdraw(self, _: int) -> None:
        self.run.launch.withdrawn = True

    def _terminate(self, index: int) -> None:
        # The stage may have been reaped while this effect's event waited its turn.
        if child := self._unreaped.get(index):
            child.terminate(self.run.state.signal, not self.run.state.policy.stages_only)
            if self.run.state.signal:
                self._notice(Happening.SIGNALLED, index, child.pid, self.run.state.signal)

    def _kill(self, index: int) -> None:
        if child := self._unreaped.get(index):
            child.kill()
            self._notice(Happening.SIGNALLED, index, child.pid, SIGKILL)

    def _terminate_stray(self, pid: int) -> None:
        self._members[pid].terminate(self.run.state.signal)
        if self.run.state.signal:
            self._notice(Happening.SIGNALLED, None, pid, self.run.state.signal)

    def _kill_stray(self, pid: int) -> None:
        if member := self._members.get(pid):
            member.kill()
            self._notice(Happening.SIGNALLED, None, pid, SIGKILL)

    def _search(self, _: int) -> None:
        tree, reach = self.run.launch.tree, self.run.state.tree.reach
        assert tree is not None
        self.loop.search(Query(tree, reach), partial(self._searched, reach))

    def _sample(self, _: int) -> None:
        tree, idle = self.run.launch.tree, self.run.state.idle
        if tree is not None and idle is not None and idle.counts_work:
            self.loop.search(Query(tree, Reach.EVERYTHING, True), self._sampled)
        else:
            self._sampled(SearchResult(()))

    def _flush_output(self, index: int) -> None:
        assert self._outputs is not None
        self._outputs.flush(index)

    def _close_output(self, index: int) -> None:
        assert self._outputs is not None
        self._outputs.stop(index)
        end, is_cut = self.run.launch.outputs[index], self.run.state.outputs[index] is PipePhase.CUT
        if is_cut and self.run.plan.outer_run and self._launched:
            self.loop.system.discard_end(end, self.run.launch.ends)
        self._close(end)

    def _close_write_end(self, index: int) -> None:
        if index == 0 and self._input is not None:
            self._input.stop()
        self._close(self.run.launch.write_ends[index])

    def _close_read_ends(self, _: int) -> None:
        self._close(*self.run.launch.read_ends)

    def _disown(self, index: int) -> None:
        self._children[index].disown()

    def _release(self, index: int) -> None:
        self._children[index].release()

    _ACTIONS: ClassVar[dict[Action, Callable[["Executor", int], None]]] = {
        Action.LAUNCH: _nothing,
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
        Action.CLOSE_READ_ENDS: _close_read_ends,
        Action.DISOWN: _disown,
        Action.RELEASE: _release,
        Action.FINISH: _nothing,
    }

    # The end

    def _close(self, *ends: int) -> None:
        """Now, or as soon as the launch can no longer be using them."""
        self._unwanted += ends
        while self._launched and self._unwanted:
            self._close_now(self._unwanted.pop())

    def _close_now(self, end: int) -> None:
        with suppress(OSError):  # A descriptor is gone even if closing it reports an error.
            self.loop.system.close_end(end, self.run.launch.ends)

    def _finish_if_over(self) -> None:
        run = self.run
        if run.state.phase is RunPhase.FINISHED and self._launched and not self._stepping:
            # A survivor is still to be reaped, and a search that finds new strays goes on.
            if not self._unreaped and not run.state.tree.searching:
                self.loop.runs.discard(self)
            self._finish()

    def _finish(self) -> None:
        run = self.run
        if run.done:
            return
        try:
            for function in run.launch.functions.values():
                function.release()
            if run.launch.tree is not None:
                run.launch.tree.close()
        except Exception as error:
            run.fault = run.fault or error
        self._close(*run.launch.ends)
        # They refer back to us, and a cycle would keep the output until a collection.
        self._outputs = self._input = None
        self._meter.close()
        run.finished_at, run.done = self._now(), True
        run.notify()

    def end_by_force(self, error: BaseException) -> None:
        """The last resort when the loop has failed. It does without the reducer and the timers,
        since either may be at fault, and is called again until the launch is over."""
        run, launch_is_over = self.run, self.run.launch.over
        run.crashed, run.fault, run.launch.withdrawn = not run.done, error, True
        for child in run.launch.children[len(self._children) :]:
            self._unreaped[len(self._children)] = child
            self._children.append(child)
        try:
            self._kill_everything()
        finally:
            if launch_is_over:
                self.loop.runs.discard(self)
                self._launched = True
                for index in range(len(run.buffers)):
                    with suppress(Exception):
                        self._close_output(index)
                with suppress(Exception):
                    self._close_write_end(0)
                self._finish()

    def _kill_everything(self) -> None:
        unreaped, self._unreaped, tree = self._unreaped.values(), {}, self.run.launch.tree
        for child in unreaped:
            with suppress(Exception):
                child.kill()
        with suppress(Exception):
            for found in self.loop.system.search([Query(tree, Reach.EVERYTHING)] if tree else []):
                for member in found.members:
                    member.kill()
        deadline = native.time.monotonic() + _FORCED_DEATH
        for child in unreaped:
            while child.reap() is None and native.time.monotonic() < deadline:
                native.time.sleep(0.001)
        for child in self._children:
            child.release()
