"""The three handles by which a feature reaches a run's input, its output and its processes.

They are the boundary of the engine. Behind them lie the supervisor's inbox and the attributes that
it publishes, whose rules a feature need not know. Any thread may use a handle, and none blocks.
"""

import stat

from cuprum._core import events
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.idle import Work
from cuprum._core.requests import InputProgress
from cuprum._core.state import CleanupScope, StopReason
from cuprum._core.usage import ProcessSample
from cuprum._engine.meter import new_snapshot
from cuprum._engine.plan import FilePlan, Route
from cuprum._engine.shared import Checkpoint, ControlMessage, Heartbeat, Resize, SharedRun, Signal
from cuprum._engine.supervisor import Engine
from cuprum._engine.system import Activities, ProcessTree, Query, SearchResult, Snapshot
from cuprum._host.signals import suppress_system_errors
from cuprum._io.input import GATHERING_TIME
from cuprum._io.subscription import Subscription
from cuprum._options.destinations import status_behind
from cuprum._options.settings import Settings
from cuprum._run.planning import PlannedRun
from cuprum._run.stopping import StopRequests


class RunInput:
    """The stdin of a run's first stage. What is queued here is written by the supervisor."""

    def __init__(self, planned: PlannedRun, shared: SharedRun, stop_requests: StopRequests) -> None:
        settings, reads_from_a_pipe = planned.request.settings, shared.plan.policy.fed
        is_asked_for = settings.stdin is not None or planned.request.live
        self.takes_sends = reads_from_a_pipe and is_asked_for and settings.input is None
        """Whether the caller writes the input: by ``stdin=PIPE``, or to a live terminal."""
        self.is_ended = False
        """Whether all of it has been queued, and its end has been asked for."""
        self.is_abandoned = False
        self._planned, self._shared, self._stop_requests = planned, shared, stop_requests
        if reads_from_a_pipe and isinstance(settings.input, bytes):
            shared.queue_input(settings.input)
            self.end()
        elif reads_from_a_pipe and settings.input is None and not self.takes_sends:
            self.end()  # It is a pseudo-terminal that nobody will type into.

    @property
    def is_closed(self) -> bool:
        """Whether our end of the pipe is closed, so that nothing more will be written."""
        return self._shared.is_input_closed

    @property
    def written(self) -> int:
        return self._shared.input_written

    @property
    def unwritten(self) -> int:
        return self._shared.input_unwritten

    @property
    def progress(self) -> InputProgress:
        if self.takes_sends:
            return InputProgress.CLOSED if self.is_ended else InputProgress.OPEN
        stdin = self._planned.routes.stdin
        is_named = isinstance(stdin, FilePlan) or (stdin and stdin.route is Route.DESCRIPTOR)
        status = status_behind(stdin) if is_named else None
        is_file = status is not None and stat.S_ISREG(status.st_mode)
        is_given = is_file or self._planned.request.settings.input is not None
        return InputProgress.GIVEN if is_given else InputProgress.NONE

    def queue(self, data: bytes, *, may_gather: bool = False) -> int:
        """Queue some input, and return what ``written`` will be once the pipe has taken all of it.

        With ``may_gather`` the data waits a moment for more, so that the supervisor wakes only once
        for many small pieces.
        """
        shared = self._shared
        shared.refuse_if_inherited()
        shared.queue_input(data)
        if not (may_gather and self._stop_requests.engine.threaded):
            shared.announce_input()
        elif not shared.is_input_announced:
            shared.announce_input(GATHERING_TIME)
        return shared.input_queued

    def write_now(self, data: bytes) -> bool:
        """Write a short piece from this thread, which saves waking the supervisor.

        Return False, having written nothing, if the piece has to be queued instead.
        """
        shared, launch = self._shared, self._shared.launch
        if self.is_ended or shared.is_input_closed or shared.is_inherited:
            return False
        end = launch.write_ends[0]
        return launch.system.write_now(end, launch.ends, data, lambda: shared.input_unwritten <= 0)

    def end(self) -> None:
        """Let the child see the end of its input, after what has been queued."""
        if not self.is_abandoned and not self._shared.is_inherited:
            self.is_ended = True
            self._shared.send(ControlMessage.INPUT_ENDED)

    def abandon(self) -> None:
        """The input will never be whole, so stop the run without letting the child see an end."""
        if not (self.is_abandoned or self.is_ended):
            self.is_abandoned, now = True, self._stop_requests.engine.now()
            self._stop_requests.tell(events.Stopped(now, StopReason.INPUT_ABANDONED))

    def checkpoint(self) -> Checkpoint:
        """Ask whether all input has been read and all output collected. The answer wakes us."""
        self._shared.send(checkpoint := Checkpoint())
        return checkpoint


class RunOutput:
    """The pipes that we read of a run, by their index in ``Plan.outputs``."""

    def __init__(self, shared: SharedRun, settings: Settings) -> None:
        self._shared = shared
        self._settings = settings

    def subscribe(self, index: int) -> Subscription:
        """A read position at the start of a pipe. Only what comes after this call is kept."""
        shared = self._shared
        source = Subscription(shared.buffers[index], self._settings, shared.report_cursor_moved)
        source.open()
        return source

    def sizes(self) -> list[int]:
        """How many bytes each pipe has brought for its subscribers so far."""
        return [buffer.end for buffer in self._shared.buffers]

    def latest(self, index: int, size: int, after: int) -> bytes:
        """Up to ``size`` of a pipe's latest bytes, and none from before the position ``after``."""
        buffer = self._shared.buffers[index]
        return buffer.between(max(buffer.end - size, after), buffer.end)

    def resize_terminal(self, rows: int, columns: int) -> None:
        self._shared.send(Resize(rows, columns))

    def hand_terminal_over(self, is_handed_over: bool) -> None:
        """While the user's own terminal shows the output, we leave the child's queries to it."""
        handed, taken = ControlMessage.TERMINAL_HANDED_OVER, ControlMessage.TERMINAL_TAKEN_BACK
        self._shared.send(handed if is_handed_over else taken)


class RunTree:
    """A run's local processes: its stages and all that descends from them."""

    def __init__(self, shared: SharedRun, engine: Engine) -> None:
        self._shared = shared
        self._engine = engine

    @property
    def is_inherited(self) -> bool:
        """Whether we are a forked child, which must not touch its parent's run."""
        return self._shared.is_inherited

    @property
    def native(self) -> ProcessTree | None:
        """The system's own record of the tree. None if nothing was spawned."""
        return self._shared.launch.tree

    def shares_our_group(self) -> bool:
        """Whether it is in our process group, so that the keyboard's signals reach it."""
        return self._shared.launch.shares_our_group()

    def send_signal(self, number: int, *, whole_group: bool) -> None:
        self._shared.send(Signal(number, whole_group))

    def note_heartbeat(self, now: int) -> None:
        self._shared.send(Heartbeat(now))

    def time_out(self, started_at: int) -> None:
        """End the run as if a timeout had just run out. It must have no budget, since this
        deadline takes the budget's place."""
        now = self._engine.now()
        self._shared.send(events.BudgetMoved(now, Deadline(Clock.TIMEOUT, now - started_at, now)))

    def snapshot(self) -> list[ProcessSample]:
        """Return what each live process is doing.

        This method and the next three search the system's processes on the present thread.
        """
        self._shared.refuse_if_inherited()
        self._engine.catch_up()
        self._search(measurement=(snapshot := new_snapshot(self._shared)))
        return snapshot.found

    def work(self) -> Work:
        """The tree's running totals, which are zero if we cannot look."""
        with suppress_system_errors():
            return self._search(measure=True).work if self._shared.plan.policy.processes else Work()
        return Work()

    def activities(self) -> Activities:
        """What each thread is blocked in. The run must have an input that we write."""
        launch = self._shared.launch
        if launch.tree is None:
            return Activities()
        return launch.system.activities(launch.tree, launch.write_ends[0])

    def is_listening(self, port: int, *, must_be_ours: bool) -> bool:
        owners = [member.pid for member in self._search().members] if must_be_ours else None
        return self._shared.launch.system.is_listening(port, owners)

    def _search(self, measure: bool = False, measurement: Snapshot | None = None) -> SearchResult:
        launch = self._shared.launch
        if launch.tree is None or self._shared.done:
            return SearchResult(())
        query = Query(launch.tree, CleanupScope.EVERYTHING, measure, measurement)
        return launch.system.search([query])[0]
