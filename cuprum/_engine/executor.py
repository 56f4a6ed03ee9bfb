"""Drives one run on the supervisor's thread, by feeding its reducer and obeying it.

The reducer (``_core/reducer.py``) makes every decision, and touches nothing. The executor turns
whatever happens (a message from the caller, an exit, a timer) into an *event* for the reducer. The
reducer returns *effects*, such as "kill this stage", and each kind of effect has a method below.

A run's *tree* is all its processes. A *stray* is a process of the tree that a search has found, and
that has to be signalled separately. An *end* is a descriptor that we hold for the run.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby, repeat, starmap
from typing import Any

from cuprum._core import events, requests
from cuprum._core.events import Action
from cuprum._core.idle import Work
from cuprum._core.limits import Use
from cuprum._core.meter import RunStepped
from cuprum._core.prompts import InputOutputCounts
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import CleanupScope, PipePhase, RunPhase, State
from cuprum._engine.loop import Loop
from cuprum._engine.meter import Meter, needs_a_meter
from cuprum._engine.shared import (
    Checkpoint,
    ControlMessage,
    Heartbeat,
    Message,
    ProcessEvent,
    ProcessEventKind,
    Resize,
    SharedRun,
    Signal,
)
from cuprum._engine.streams import Input, Outputs, Terminal
from cuprum._engine.system import Child, Member, Query, SearchResult
from cuprum._host import native
from cuprum._host.threads import Callback

SIGKILL = 9
_WAIT_FOR_FORCED_DEATH = 0.5
"""How many seconds ``end_by_force`` waits to reap the stages that it has killed."""


class Executor:
    """The supervisor's side of one run. No other thread uses it."""

    def __init__(self, loop: Loop, shared: SharedRun, state: State) -> None:
        """``state`` is the reducer's after its first step."""
        self.loop = loop
        self.shared = shared
        self._state = state
        self._now = loop.system.now
        self._events: deque[events.Event] = deque()
        self._is_stepping = False
        self._is_launched = False
        """True once we know that the caller has finished spawning. Until then we close no
        descriptor, since a spawn may be about to use it. We also hold back the user's signals,
        which would miss the stages that have yet to start.
        """
        self._held_back: deque[Callback] = deque()
        self._children: list[Child] = []
        """The stages that we have taken charge of so far, in order."""
        self._unreaped: dict[int, Child] = {}
        self._members: dict[int, Member] = {}
        """What the latest search found, by pid."""
        self._heartbeat_at = 0
        self._outputs: Outputs | None = None
        self._terminal = None if shared.plan.pty is None else Terminal(loop, shared)
        self._input: Input | None = None
        if state.policy.fed:
            self._input = Input(loop, shared, self._emit, self._fail, self._terminal)
        self._meter: Meter | None = None

    # Stepping the reducer

    def _emit(self, event: events.Event) -> None:
        """Give the reducer an event, and carry out the effects that it returns.

        Carrying out an effect can emit another event. That event is queued until all the effects of
        the present step are done, so that steps never nest.
        """
        waiting = self._events
        waiting.append(event)
        if self._is_stepping or self.shared.crashed:
            return
        self._is_stepping = True
        while waiting:
            phase = self._state.phase
            self._state, effects = step(self._state, waiting.popleft())
            self.shared.state = self._state
            if self._meter is not None:
                self._meter.step(RunStepped(self._now()))
            for action, target in effects:
                if action in _METHODS:
                    self._attempt(_METHODS[action], self, target)
            # A run that is ending may buffer more output, so a paused pipe may be readable again.
            if self._outputs is not None and self._state.phase is not phase:
                self._attempt(self._outputs.review_held)
        self._is_stepping = False
        self.loop.call_at(next_tick(self._state), self._tick)
        if self._state.phase is RunPhase.FINISHED:
            self._finish_if_launched()

    def _attempt(self, call: Callable[..., object], *arguments: object) -> None:
        """Make a call that may raise. A failure ends this run alone, and not the whole loop."""
        try:
            call(*arguments)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.shared.fault = self.shared.fault or error
        self._emit(requests.for_error(self._now()))

    # Messages from the caller's side

    def read_inbox(self) -> None:
        """Act on the messages that the caller's side has sent, in the order in which they came."""
        shared = self.shared
        # This has to come before we look at the inbox. A writer that still finds the flag set does
        # not wake us, and relies on our finding its input. See ``SharedRun.announce_input``.
        shared.is_input_announced = False
        # We take only the messages that are there now, or a quick writer could keep us here past a
        # deadline. Nobody else takes any out, so there are at least that many. ``starmap`` calls
        # ``popleft`` that many times without the cost of a Python loop.
        messages: list[Any] = [*starmap(shared.inbox.popleft, repeat((), len(shared.inbox)))]
        for kind, group in groupby(messages, type):
            if kind is not bytes:
                for message in group:
                    self._receive(message)
            # Consecutive pieces of input are joined, so that a million lines take few writes.
            elif self._input is not None:
                self._input.add(b"".join(group))
        if self._input is not None:
            self._input.write()

    def _receive(self, message: Message) -> None:
        if self.shared.done:
            return
        match message:
            case ControlMessage.LAUNCH_ENDED:
                self._take_over_from_launch()
            case ControlMessage.STAGE_SPAWNED:
                self._adopt_new_stages()
                self.loop.call_at(next_tick(self._state), self._tick)
            case ControlMessage.CURSOR_MOVED if self._outputs is not None:
                self._attempt(self._outputs.review_held)
            case ControlMessage.INPUT_ENDED if self._input is not None:
                self._input.end()
            case Resize() if self._outputs is not None:
                self._attempt(self._outputs.resize, *message)
            case ControlMessage.TERMINAL_HANDED_OVER | ControlMessage.TERMINAL_TAKEN_BACK if (
                self._terminal
            ):
                self._terminal.is_handed_over = message is ControlMessage.TERMINAL_HANDED_OVER
            case Checkpoint():
                self._answer(message)
            case Signal():
                self._once_launched(partial(self._send_signal, *message))
            case Heartbeat():
                self._heartbeat_at = message.at
            case events.BudgetMoved():
                self._emit(message._replace(now=self._now()))
            case _ if isinstance(message, requests.Request):
                self._reap_all()
                self._emit(message._replace(now=self._now()))

    def _answer(self, checkpoint: Checkpoint) -> None:
        """Reply to a checkpoint. ``is_answered`` is set last, since the caller may be looking."""
        outputs = self._outputs
        state = None if self._input is None else self._input.state()
        if outputs is not None and outputs.is_emptied() and state is not None:
            written = self.shared.input_written
            checkpoint.answer = InputOutputCounts(state, written, outputs.bytes_read)
        checkpoint.is_answered = True
        self.shared.notify()

    def _adopt_new_stages(self) -> None:
        """Take charge of the stages that the launch has started since we last looked."""
        for child in self.shared.launch.children[len(self._children) :]:
            index = len(self._children)
            self._children.append(child)
            self._unreaped[index] = child
            if index == 0:
                self._start_on_the_pipes()
            self._report_event(ProcessEventKind.STARTED, index, child.pid)
            self._emit(events.Spawned(self._now(), index, child.pid))
            if index in self._unreaped:
                reap = partial(self._reap, index)
                # A function or a remote stage, whose pid is 0, calls back on a thread of its own.
                # Its callback has to be posted, so that the reaping happens on the supervisor.
                self._attempt(child.watch, reap if child.pid else partial(self.loop.post, reap))

    def _start_on_the_pipes(self) -> None:
        """Begin to read, write and measure. A launch opens every pipe before its first spawn."""
        shared = self.shared
        self._outputs = Outputs(self.loop, shared, self._emit, self._fail, self._terminal)
        if self._input is not None:
            self._input.start(shared.launch.write_ends[0])
        if needs_a_meter(shared.plan, self._state):
            self._meter = Meter(self.loop, shared, self._emit)
        self._attempt(self._outputs.start)

    def _take_over_from_launch(self) -> None:
        """The caller has finished spawning, so do all that had to wait for that."""
        launch = self.shared.launch
        # A caller that was interrupted may send ``LAUNCH_ENDED`` twice.
        if self._is_launched:
            return
        # The stages have their own copies of these descriptors by now. Ours go first of all, since
        # a pipe cannot reach its end while we hold the child's side of it.
        for end in launch.child_ends:
            self._close_now(end)
        self._adopt_new_stages()
        self._is_launched = True
        if len(self._children) < len(launch.plan.stages):
            stage = max(launch.stage, len(self._children))
            self._emit(events.SpawnFailed(self._now(), stage, launch.lost_a_spawn))
        self._once_launched()
        if self._state.phase is RunPhase.FINISHED:
            self._finish_if_launched()
        elif self.shared.notifies_start:
            self.shared.notify()

    def _once_launched(self, *calls: Callback) -> None:
        """Make these calls now, or as soon as the caller has finished spawning."""
        self._held_back += calls
        while self._is_launched and self._held_back:
            self._held_back.popleft()()

    def _send_signal(self, number: int, whole_group: bool) -> None:
        self._reap_all()
        for index, child in tuple(self._unreaped.items()):
            self._attempt(child.send, number, whole_group)
            self._report_signal(index, child.pid, number)

    # Events from the system

    def _tick(self) -> None:
        # The inbox may say that the budget has just been paused, and then its deadline is void.
        self.read_inbox()
        self._reap_all()
        gone = []
        # On a busy machine the next search may take long. So we check for ourselves which of the
        # processes from the last search have died.
        if self._state.phase is RunPhase.KILLING:
            with suppress(Exception):
                gone = [pid for pid, member in self._members.items() if not member.is_alive()]
        self._emit(events.Tick(self._now(), tuple(gone), self.loop.overloaded_until))

    def _reap_all(self) -> None:
        """Tell the reducer of every stage that has exited.

        We do this before we pass on a timer or a request to stop. Otherwise a command that had
        already finished could be reported as timed out or cancelled.
        """
        for index in tuple(self._unreaped):
            self._reap(index)

    def _reap(self, index: int) -> None:
        if (child := self._unreaped.get(index)) is None:
            return
        try:
            exit = child.reap()
        except Exception as error:
            return self._fail(error)
        if exit is None:
            return
        shared = self.shared
        del self._unreaped[index]
        self._report_event(ProcessEventKind.EXITED, index, child.pid, exit.returncode)
        if child.pid and not shared.done:
            number = self._state.policy.processes.index(index)
            shared.ledger = shared.ledger.with_exit(number, exit.rusage)
        use = shared.ledger.use() if self._state.policy.limits else Use()
        left = self._has_reader_left(index)
        code, lingers = exit.returncode, exit.lingers
        self._emit(events.Exited(self._now(), index, code, lingers, use, left, exit.remote))

    def _has_reader_left(self, stage: int) -> bool:
        """Whether the pipe that this stage writes to, for another stage, has lost its last
        reader."""
        end = self.shared.launch.write_ends.get(stage + 1)
        if end is None or self._state.write_ends[stage + 1] is not PipePhase.OPEN:
            return False
        return not self.loop.system.has_reader(end)

    def _searched(self, scope: CleanupScope, finding: SearchResult | Exception) -> None:
        """Tell the reducer what a search for the run's processes has found."""
        found, unidentified = None, False
        if isinstance(finding, SearchResult):
            self._members = {member.pid: member for member in finding.members}
            unidentified = finding.unidentified
            stages: dict[int | None, int] = dict(enumerate(self._state.policy.processes))
            found = tuple(
                events.FoundProcess(each.pid, stages.get(each.stage), each.holds_output)
                for each in finding.members
            )
        else:
            self.shared.fault = self.shared.fault or finding
        self._reap_all()
        self._emit(events.Searched(self._now(), scope, found, unidentified))

    def _sampled(self, finding: SearchResult | Exception) -> None:
        """Tell the reducer when the run was last active, for the idle timeout."""
        # If the search failed, the run may well be working, so we report it as active just now.
        if not isinstance(finding, SearchResult):
            self.shared.fault = self.shared.fault or finding
            return self._emit(events.Sampled(self._now(), self._now(), Work()))
        active_at, written = self._heartbeat_at, finding.work.written
        if self._outputs is not None:
            active_at = max(active_at, self._outputs.active_at)
            # The output that we have read is among the bytes that the tree wrote. We leave it out,
            # because ``active_at`` already says exactly when it came.
            written -= self._outputs.bytes_read
        if self._state.idle and self._state.idle.counts_work:
            launch = self.shared.launch
            written += sum(each.written for each in tuple(launch.functions.values()))
            written += sum(each.written for each in tuple(launch.remote_stages.values()))
        self._reap_all()
        sampled = events.Sampled(self._now(), active_at, finding.work._replace(written=written))
        (self._emit if self._meter is None else self._meter.step)(sampled)

    def _report_event(
        self, what: ProcessEventKind, stage: int | None, pid: int, value: int | None = None
    ) -> None:
        """Queue an event for the run's observers, if it has any and the stage is a process."""
        if self.shared.plan.observed and pid and not self.shared.done:
            self.shared.process_events.append(ProcessEvent(what, self._now(), stage, pid, value))
            self.shared.notify()

    def _report_signal(self, stage: int | None, pid: int, number: int) -> None:
        if number:
            self._report_event(ProcessEventKind.SIGNALLED, stage, pid, number)

    # Effects. ``Action`` in ``_core/events.py`` lists them. Each method takes the effect's target,
    # which is the index of a stage or a pipe, or the pid of a stray.

    def _do_withdraw(self, _: int) -> None:
        self.shared.launch.withdrawn = True

    def _do_terminate(self, index: int) -> None:
        # The stage may have been reaped while this effect's event waited its turn.
        if child := self._unreaped.get(index):
            child.terminate(self._state.signal, not self._state.policy.stages_only)
            self._report_signal(index, child.pid, self._state.signal)

    def _do_kill(self, index: int) -> None:
        if child := self._unreaped.get(index):
            child.kill()
            self._report_signal(index, child.pid, SIGKILL)

    def _do_terminate_stray(self, pid: int) -> None:
        self._members[pid].terminate(self._state.signal)
        self._report_signal(None, pid, self._state.signal)

    def _do_kill_stray(self, pid: int) -> None:
        if member := self._members.get(pid):
            member.kill()
            self._report_signal(None, pid, SIGKILL)

    def _do_search(self, _: int) -> None:
        tree, scope = self.shared.launch.tree, self._state.tree.scope
        assert tree is not None
        self.loop.search(Query(tree, scope), partial(self._searched, scope))

    def _do_sample(self, _: int) -> None:
        tree, idle = self.shared.launch.tree, self._state.idle
        if tree is not None and idle is not None and idle.counts_work:
            self.loop.search(Query(tree, CleanupScope.EVERYTHING, True), self._sampled)
        else:
            self._sampled(SearchResult(()))

    def _do_flush_output(self, index: int) -> None:
        assert self._outputs is not None
        self._outputs.flush(index)

    def _do_close_output(self, index: int) -> None:
        assert self._outputs is not None
        self._outputs.stop(index)
        launch, is_cut = self.shared.launch, self._state.outputs[index] is PipePhase.CUT
        if is_cut and launch.plan.outer_run and self._is_launched:
            # A background job of a shell session outlives its script. If we closed this pipe, the
            # job would die of SIGPIPE at its next write, so the system goes on draining it.
            self.loop.system.discard_end(launch.outputs[index], launch.ends)
        self._close(launch.outputs[index])

    def _do_close_write_end(self, index: int) -> None:
        if index == 0 and self._input is not None:
            self._input.stop()
        self._close(self.shared.launch.write_ends[index])

    def _do_close_read_ends(self, _: int) -> None:
        self._close(*self.shared.launch.read_ends)

    def _do_disown(self, index: int) -> None:
        self._children[index].disown()

    def _do_release(self, index: int) -> None:
        self._children[index].release()

    # The end

    def _close(self, *ends: int) -> None:
        """Close these descriptors now, or as soon as the launch can no longer be using them."""
        self._once_launched(*[partial(self._close_now, end) for end in ends])

    def _close_now(self, end: int) -> None:
        with suppress(OSError):  # A descriptor is gone even if closing it reports an error.
            self.loop.system.close_end(end, self.shared.launch.ends)

    def _finish_if_launched(self) -> None:
        """Finish a run that the reducer is done with, unless its caller is still spawning."""
        if self._is_launched and not self._is_stepping:
            # The caller gets its result in any case. But the run stays in the loop while a stage
            # that outlived its kill has yet to be reaped, or while a search for strays goes on.
            if not self._unreaped and not self._state.tree.searching:
                self.loop.runs.pop(self.shared.launch, None)
            self._finish()

    def _finish(self) -> None:
        """Release all that the run holds, and then tell the caller's side that it is done."""
        shared, launch = self.shared, self.shared.launch
        if shared.done:
            return
        try:
            for stage in (*launch.functions.values(), *launch.remote_stages.values()):
                stage.release()
            if launch.tree is not None:
                launch.tree.close()
        except Exception as error:
            shared.fault = shared.fault or error
        self._close(*launch.ends)
        if self._meter is not None:
            self._meter.close()
        # These objects refer back to the executor. Such a cycle would keep the run's output in
        # memory until the next garbage collection.
        self._outputs = self._input = self._meter = None
        shared.finish(self._state, self._now())

    def end_by_force(self, error: BaseException) -> None:
        """Kill the run and publish ``error``. This is the last resort when the loop has failed.

        It does without the reducer and the timers, since either may be at fault. If the caller is
        still spawning, the run stays in the loop, and the supervisor calls this again.
        """
        # This races with the caller's launch. We read ``is_over`` before we list the children, so
        # if it is set, the list is complete. In the other order, a stage could start between the
        # two reads, and we would finish the run without having killed that stage.
        shared, launch_is_over = self.shared, self.shared.launch.is_over
        shared.crashed, shared.fault, shared.launch.withdrawn = not shared.done, error, True
        for child in shared.launch.children[len(self._children) :]:
            self._unreaped[len(self._children)] = child
            self._children.append(child)
        try:
            self._kill_everything()
        finally:
            if launch_is_over:
                self.loop.runs.pop(self.shared.launch, None)
                self._is_launched = True
                for index in range(len(shared.buffers)):
                    with suppress(Exception):
                        self._do_close_output(index)
                with suppress(Exception):
                    self._do_close_write_end(0)
                self._finish()

    def _kill_everything(self) -> None:
        """Kill the stages and whatever one search finds, and wait briefly to reap the stages."""
        unreaped, self._unreaped, tree = self._unreaped.values(), {}, self.shared.launch.tree
        for child in unreaped:
            with suppress(Exception):
                child.kill()
        with suppress(Exception):
            queries = [Query(tree, CleanupScope.EVERYTHING)] if tree else []
            for found in self.loop.system.search(queries):
                for member in found.members:
                    member.kill()
        deadline = native.time.monotonic() + _WAIT_FOR_FORCED_DEATH
        for child in unreaped:
            while child.reap() is None and native.time.monotonic() < deadline:
                native.time.sleep(0.001)
        for child in self._children:
            child.release()


# The caller carries out LAUNCH, and ``_emit`` carries out FINISH. If any other action lacks its
# method, importing this module fails.
_METHODS = {
    action: getattr(Executor, f"_do_{action.name.lower()}")
    for action in {*Action} - {Action.LAUNCH, Action.FINISH}
}
