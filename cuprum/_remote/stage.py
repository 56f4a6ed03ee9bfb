"""Runs one remote stage, by talking to ``remote_side.sh`` over a new or a kept ``Connection``.

The reducer in ``_core/remote.py`` makes the decisions, and its state is the stage's *link*. This
file turns the remote side's reports into events for that reducer, and its actions into frames.
"""

import binascii
import signal
from collections import deque
from functools import partial
from weakref import WeakValueDictionary

from cuprum._command.via import pool_of
from cuprum._core import remote
from cuprum._core.remote import STDERR, STDOUT, LinkAction, LinkPhase, SimpleEvent, StreamPhase
from cuprum._core.state import DIRECT_OUTPUT, RemoteTree
from cuprum._engine.errors import CannotWrite
from cuprum._engine.plan import Plan, Route, remote_mark
from cuprum._engine.system import Descriptors, Exit
from cuprum._host import native
from cuprum._host.threads import (
    Callback,
    PipeWakeup,
    do_nothing,
    start_raw_thread,
    try_in_raw_thread,
)
from cuprum._remote import protocol, streams
from cuprum._remote.connection import Connection
from cuprum._remote.pool import Pool

# The remote side's own timer is only for when it cannot hear us, so it fires a little after ours.
_REMOTE_TIMER_DELAY = 1_000_000_000
_QUICK_CHECK, _SLOW_CHECK = 1_000_000, 250_000_000
"""Nothing wakes us when the client exits, or when a session's clean-up stage has connected. So we
look at these intervals, the first while we are waiting for one of the two."""
_EVENTS = {
    "alone": SimpleEvent.ALONE,
    "job-stopped": SimpleEvent.JOB_STOPPED,
    "unfed": SimpleEvent.INPUT_FAILED,
}
_RELAYS = ("stdout", "stderr")
"""The names under which the remote processes that copy each output stream report their pids."""
_now = native.time.monotonic_ns

_by_mark: "WeakValueDictionary[str, RemoteStage]" = WeakValueDictionary()
"""The remote stages by their marks, so that a session's script can find its clean-up run's
stage."""


class RemoteStage:
    """A stage that runs through a ``Via``. It is the engine's ``RemoteChild``.

    The launch calls ``start``, which gives the stage a thread of its own. From then on, only that
    thread steps the reducer and sends frames. The supervisor puts calls in its inbox, so no lock is
    needed. Other threads may read ``link``, which is immutable and is replaced whole.
    """

    pid = 0

    def __init__(self, plan: Plan, index: int, timeout_at: int | None) -> None:
        self.error: BaseException | None = None
        self.client_returncode: int | None = None
        self.saved = bytearray()
        self._plan = plan
        self._stage = stage = plan.stages[index]
        self._timeout_at = timeout_at
        self._mark = remote_mark(plan.run_id, index)
        _by_mark[self._mark] = self
        self._outer = _by_mark.get(plan.outer_run or "")
        """For a session's script, the stage of the session's clean-up run. That stage will stop the
        background jobs that the script leaves."""
        assert stage.remote is not None
        pool: Pool | None = pool_of(stage.via)
        self._pool = pool if pool is not None and pool.is_open else None
        self._key = stage.remote.prefix, stage.remote.given is not None
        feeds_a_stage = stage.descriptors[1].route is Route.TO_PIPE
        outputs = self._output(1), self._output(2)
        self.link = remote.Link(plan.policy.drain, feeds_a_stage, outputs, self._pool is not None)
        self._inbox: deque[Callback] = deque()
        self._wakeup: PipeWakeup | None = PipeWakeup()
        self._pids: dict[str, int] = {}
        """The remote processes of this run. The connection may have those of the next already."""
        self._stop_signal = plan.policy.stop_signal
        self._postponed_frames: list[str] = []
        """Frames for the user's signals, which wait here until the command has been sent."""
        self._exit: Exit | None = None
        self._on_exit: Callback = do_nothing

    def _output(self, number: int) -> int | None:
        """Return which of the run's outputs the stage's descriptor 1 or 2 is.

        That is the index of a pipe that we read, or ``DIRECT_OUTPUT`` if the stream goes straight
        to its destination, or None if it is discarded or feeds another stage.
        """
        connection = self._stage.descriptors[number]
        if connection.route is Route.OUTPUT:
            return connection.number
        return DIRECT_OUTPUT if connection.is_run_output else None

    def start(self, client: str, descriptors: Descriptors) -> None:
        """Take a connection, or spawn a client, and start the stage's thread.

        This runs on the caller's thread. If an exception cuts it short, the client ends.
        """
        self._client = client
        self._input = streams.InputFrames(streams.own_copy(descriptors[0], "r"))
        self._outputs = [streams.Output(streams.own_copy(descriptors[n], "w")) for n in (1, 2)]
        # It is the opening of a new connection that stops what an earlier attempt has left.
        if self._pool and not self._plan.earlier_marks and (kept := self._pool.take(self._key)):
            self.link = self.link._replace(timer=_now() + remote.KEPT_ANSWER_TIME)
            self._connection = kept
            kept.wake()
        else:
            self._connect()
        try:
            start_raw_thread(do_nothing, self._main)
        except BaseException:
            self._post(SimpleEvent.RELEASE)
            self._connection.frames.close()
            raise

    def _connect(self) -> None:
        self._connection = Connection(self._client, self._plan, self._stage, bool(self._pool))

    # Any thread may call the methods of this section.

    @property
    def written(self) -> int:
        return sum(output.copied for output in self._outputs) + self._input.taken

    @property
    def has_started(self) -> bool:
        return LinkAction.START in self.link.sent

    @property
    def recent_output(self) -> tuple[bytes, bytes]:
        if self.has_started:
            return b"", self._outputs[STDERR].recent
        stdout, stderr = (copier.output.recent for copier in self._connection.copiers)
        return b"" if STDOUT in self._connection.answered else stdout, stderr

    def watch(self, callback: Callback) -> None:
        # This races with the end of ``_main``. We store the callback and then read ``_exit``, while
        # ``_main`` sets ``_exit`` and then takes the callback. So at least one of us calls it, and
        # the exit cannot be missed. If both do, the executor ignores the second call.
        self._on_exit = callback
        if self._exit is not None:
            self._on_exit = do_nothing
            callback()

    def reap(self) -> Exit | None:
        return self._exit

    def terminate(self, signal: int, whole_group: bool) -> None:
        # Signal 0 means that the stages have had SIGINT from the terminal already. That cannot have
        # reached a remote program, so we send SIGINT (2). The signal is stored before the event is
        # posted, since the stage's thread reads it when it gets the event.
        self._stop_signal = signal or 2
        self._post(SimpleEvent.STOP)

    def kill(self) -> None:
        self._post(SimpleEvent.STOP)
        self._post(SimpleEvent.KILL)

    def release(self) -> None:
        self._post(SimpleEvent.RELEASE)

    def send(self, signal: int, whole_group: bool) -> None:
        frame = f"signal{'-group' * whole_group} {protocol.signal_name(signal)}"
        self._call_soon(partial(self._postponed_frames.append, frame))

    def disown(self) -> None:
        """Do nothing. The remote side has already left running whatever may outlive the run."""

    def adopt(self, mark: str) -> None:
        """Have this stage's remote side also terminate the processes with ``mark`` when it stops.

        A script calls this on its session's clean-up stage, to hand over the jobs that it leaves.
        """
        self._call_soon(partial(self._send_frame, f"adopt {mark}"))

    def _post(self, event: remote.LinkEvent) -> None:
        self._call_soon(partial(self._step, event))

    def _call_soon(self, call: Callback) -> None:
        """Have the stage's thread make a call. Once the stage has ended, the call is dropped."""
        # We append and then notify, while ``_turn`` clears the wake-up and then empties the inbox.
        # So a call is either found in this turn or causes another. ``_main`` may drop the wake-up
        # at any moment, and our local reference keeps its pipe open until we have written to it.
        if (wakeup := self._wakeup) is not None:
            self._inbox.append(call)
            wakeup.notify()

    # The rest runs on the stage's own thread.

    def _main(self) -> None:
        """Serve the connection until the stage has ended, publish its exit, and reap the client."""
        streams.block_sigpipe()
        while self.link.phase is not LinkPhase.ENDED:
            try:
                self._turn()
            except Exception as error:
                self._fail(error)
                self._step(SimpleEvent.RELEASE)
        self._input.source = None
        for output in self._outputs:
            output.file = None
        self._connection.notify = do_nothing
        if self._pool and LinkAction.KEEP in self.link.sent:
            # This comes before we publish our exit, so that the caller's next run finds it.
            self._pool.put(self._key, self._connection)
        self._wakeup = None
        self._inbox.clear()
        returncode, end = remote.ending_of(self.link)
        if self._outer is not None and end.tree is RemoteTree.LEFT:
            # This has to come before we publish our exit, after which the session may be closed at
            # once. The clean-up stage must get this call ahead of its order to stop.
            self._outer.adopt(self._mark)
        # ``_exit`` has to be set before the callback is taken: see ``watch``.
        self._exit = Exit(returncode, lingers=False, remote=end)
        on_exit, self._on_exit = self._on_exit, do_nothing
        on_exit()
        if LinkAction.KEEP not in self.link.sent:
            self._connection.dispose(kills=LinkAction.KILL_CLIENT in self.link.sent)

    def _turn(self) -> None:
        """Wait for a call, some input, room in the client's stdin or a timer, and deal with it."""
        assert self._wakeup is not None
        self._connection.notify = self._wakeup.notify
        poller, source = native.select.poll(), self._input.source
        poller.register(self._wakeup.fileno(), native.select.POLLIN)
        if self._connection.unsent:
            poller.register(self._connection.frames, native.select.POLLOUT)
        if source is not None and self.link.takes_input and self._input.has_room:
            poller.register(source, native.select.POLLIN)
        ready = dict(poller.poll(self._longest_wait() / 1e6))
        if source is not None and source.fileno() in ready:
            self._input.read()
        # When the run gives up on this stage, it first puts that in our inbox and then closes our
        # input. So we read the inbox after we see the input end, and before we pass that end on.
        # Otherwise the program could take input that was cut short for the whole of it.
        if self._wakeup.fileno() in ready:
            self._wakeup.clear()
        while self._inbox:
            self._inbox.popleft()()
        # Once the link has ended, any further reports are about the connection's next run.
        while self._connection.reports and self.link.phase is not LinkPhase.ENDED:
            self._on_report(*self._connection.reports.popleft())
        if not self.link.client_exited and self._connection.has_exited():
            self.client_returncode = self._connection.returncode
            self._step(SimpleEvent.CLIENT_EXITED)
        if self.link.phase is LinkPhase.CONNECTING:
            self._start_if_ready()
        elif self._outer is not None and self._outer.link.lost:
            self._step(SimpleEvent.SESSION_LOST)
        if self.link.timer is not None and _now() >= self.link.timer:
            self._step(SimpleEvent.TIMER)
        if self.link.takes_input:
            self._connection.send(*self._input.next_frame(_now()))
            self._note_delivery()
            while self._postponed_frames:
                self._send_frame(self._postponed_frames.pop(0))
        self._connection.send()

    def _longest_wait(self) -> int:
        """A kept connection may be ready already, and then no report will come to wake us."""
        if self._connection.reports:
            return 0
        is_held_up = self.link.phase is LinkPhase.CONNECTING and self._connection.is_ready
        check = _QUICK_CHECK if is_held_up or self.link.phase is LinkPhase.CLOSING else _SLOW_CHECK
        return check if self.link.timer is None else min(max(self.link.timer - _now(), 0), check)

    def _step(self, event: remote.LinkEvent) -> None:
        self.link, actions = remote.step(self.link, event, _now())
        for action in actions:
            self._carry_out(action)

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error.with_traceback(None)
        self._step(SimpleEvent.BROKE)

    def _on_report(self, stream: int, report: list[str] | Exception) -> None:
        """Act on a report from the remote side or a copier. ``remote_side.sh`` lists the former."""
        match report:
            case Exception():
                self._fail(report)
            case ["taken"]:
                self._input.on_taken(_now())
                self._note_delivery()
            case ["begin"]:
                self._connection.answered.add(stream)
            case ["holding", position]:
                # On stderr, the answer itself shows that what came before it is no report.
                self._send_frame(f"ping {position if stream == STDOUT else 0}")
            case ["pong", position]:
                self._connection.answered.add(stream)
                # The remote side reports the exit before it puts any report on stdout. So if it had
                # not done that when it got our ping, what we held back then is only output.
                if self.link.phase is LinkPhase.OPEN and self.link.returncode is None:
                    self._connection.copiers[STDOUT].released = int(position)
            case ["pid", name, number] if number.isdecimal():
                self._connection.pids[name] = int(number)
            case ["saved", line]:
                self.saved += binascii.a2b_base64(line)
            case ["exited", number]:
                self._step(remote.Status(int(number)))
            case ["flushed" | "closed" as phase]:
                self._step(remote.StreamMoved(stream, StreamPhase[phase.upper()]))
            case ["tree", tree]:
                self._step(RemoteTree[tree.upper()])
            case ["refused", why, *tool]:
                self.error = protocol.refusal(why, " ".join(tool), self._stage)
                self._step(SimpleEvent.REFUSED)
            case ["unwritten", number]:
                self._on_failed_write(stream, int(number))
            case ["broken", "stdout"] if LinkAction.UNREAD in self.link.sent:
                self._step(remote.StreamMoved(STDOUT, StreamPhase.CLOSED))
            case ["disconnected"]:
                if stream == STDOUT and LinkAction.UNREAD in self.link.sent:
                    self._step(remote.StreamMoved(STDOUT, StreamPhase.CLOSED))
                self._step(remote.Disconnected(stream))
            # This includes ``aborted``, by which the remote side says that it is stopping unasked.
            case _:
                self._step(_EVENTS.get(" ".join(report), SimpleEvent.BROKE))

    def _note_delivery(self) -> None:
        if self._input.is_delivered and SimpleEvent.INPUT_DELIVERED not in self.link.noted:
            self._step(SimpleEvent.INPUT_DELIVERED)

    def _on_failed_write(self, stream: int, number: int) -> None:
        """Deal with a copier's failure to pass output on. ``number`` is the errno.

        If the next stage has stopped reading, the remote program gets a broken pipe, as a local
        program would. For the run's own output that is not enough, and we fail the stage. The
        program may have written its last byte and exited with 0 before we find that we cannot store
        it.
        """
        if self.link.outputs[stream] == DIRECT_OUTPUT:
            route, place = self._stage.descriptors[stream + 1]
            name = self._plan.files[place].path if route is Route.FILE else _RELAYS[stream]
            self._fail(CannotWrite(name, number))
        elif stream == STDOUT:
            self._step(SimpleEvent.READER_LEFT)

    def _start_if_ready(self) -> None:
        """Have the program started, once the remote side has begun and reported all its pids.

        A session's script also waits until the session's clean-up stage has connected. If that
        stage never connected, nothing would stop the script's jobs, and they would outlive the
        session.
        """
        outer = LinkPhase.OPEN if self._outer is None else self._outer.link.phase
        if self._connection.is_ready and outer is not LinkPhase.CONNECTING:
            self._step(SimpleEvent.READY if outer is LinkPhase.OPEN else SimpleEvent.BROKE)

    def _send_frame(self, line: str) -> None:
        self._connection.send(f"{line}\n".encode())

    # The reducer's actions. The top of ``remote_side.sh`` says what each frame asks for.

    def _carry_out(self, action: LinkAction) -> None:
        match action:
            case LinkAction.START:
                self._start_program()
            case LinkAction.SWEEP:
                self._sweep()
            case LinkAction.STOP:
                self._send_frame(f"stop {protocol.signal_name(self._stop_signal)}")
            case LinkAction.UNREAD | LinkAction.KILL | LinkAction.FINISH:
                self._send_frame(action.name.lower())
            case LinkAction.RECONNECT:
                self._reconnect()
            case LinkAction.HANG_UP:
                self._connection.hang_up()
            case LinkAction.KILL_CLIENT:
                self._connection.kill()

    def _start_program(self) -> None:
        self._pids, self._connection.pids = self._connection.pids, {}
        for copier, output in zip(self._connection.copiers, self._outputs, strict=True):
            copier.output = output
        timeout = ""
        if self._timeout_at is not None:
            timeout = f"{(max(self._timeout_at - _now(), 0) + _REMOTE_TIMER_DELAY) / 1e9:.2f}"
        frame = protocol.start_frame(self._plan, self._stage, self._mark, timeout, self._pids)
        self._connection.send(frame)

    def _sweep(self) -> None:
        has_drained = StreamPhase.CUT in self.link.streams
        # Leftover processes get ``drain`` to end by themselves, unless a stream has used that up.
        wait = 0 if has_drained else protocol.hundredths(self.link.drain)
        relays = [self._pids[_RELAYS[stream]] for stream in self.link.cut_outputs]
        self._send_frame(" ".join(map(str, ["sweep", wait, *relays])))

    def _reconnect(self) -> None:
        self._connection.hang_up()
        try_in_raw_thread(self._connection.dispose)
        self.error = self.client_returncode = None
        # The client would inherit our blocked SIGPIPE, and might hand that down to the program.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])
        self._connect()
        streams.block_sigpipe()
