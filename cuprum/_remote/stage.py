"""Runs one remote stage: spawns its local client, and talks through it to ``remote_side.sh``.

The reducer in ``_core/remote.py`` makes the decisions, and its state is the stage's *link*. This
file turns the remote side's reports into events for that reducer, and its actions into frames.

The client is not part of the run's local tree of processes. It carries no mark, no search finds it,
and the watcher is not told of it. One reason is that whatever the client starts may be shared, as
an ssh master connection is. The other is that a signal would cut the connection while the remote
processes were still cleaning up. If this program dies, the client's stdin ends, the remote side
stops the remote processes, and the client then exits by itself.
"""

import binascii
import errno
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from cuprum._core import remote
from cuprum._core.deadlines import soonest
from cuprum._core.remote import STDERR, STDOUT, LinkAction, LinkPhase, SimpleEvent, StreamPhase
from cuprum._core.state import DIRECT_OUTPUT, RemoteTree
from cuprum._engine.errors import CannotStart, CannotWrite, SpawnFailure
from cuprum._engine.plan import Environment, Plan, Route, StagePlan, remote_mark
from cuprum._engine.system import Descriptors, Exit
from cuprum._host import native
from cuprum._host.threads import Callback, PipeWakeup, do_nothing, start_raw_thread
from cuprum._remote import protocol, ssh_client, streams
from cuprum._system.posix.spawn import Spawn

# The remote side's own timer is only for when it cannot hear us, so it fires a little after ours.
_REMOTE_TIMER_DELAY = 1_000_000_000
_SHORTEST_CLIENT_CHECK, _LONGEST_CLIENT_CHECK = 500_000, 250_000_000
"""We poll for the client's exit: often when it is expected, and then less and less often."""
_PIDS = ("program", "runner", "stdout", "holder")
"""The remote processes whose pids we send back in the ``start`` frame, in the order that it
needs."""
_RELAYS = ("stdout", "stderr")
"""The names under which the remote processes that copy each output stream report their pids."""
_OUTER_RUN_CHECK = 5_000_000
"""How often a session's script checks whether the session's clean-up run has connected."""
_now = native.time.monotonic_ns

_by_mark: "WeakValueDictionary[str, RemoteStage]" = WeakValueDictionary()
"""The remote stages by their marks, so that a session's script can find its clean-up run's
stage."""


class RemoteStage:
    """A stage that runs through a ``Via``. It is the engine's ``RemoteChild``.

    The launch calls ``start``, which gives the stage a thread of its own, and one more for each
    ``OutputCopier``. From then on, only the stage's thread steps the reducer and sends frames. The
    supervisor and the copiers put calls in its inbox, so no lock is needed. Other threads may read
    ``link``, which is immutable and is replaced whole.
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
        self._token = os.urandom(12).hex()
        feeds_a_stage = stage.descriptors[1].route is Route.TO_PIPE
        self.link = remote.Link(
            plan.policy.drain, feeds_a_stage, (self._output(1), self._output(2))
        )
        self._inbox: deque[Callback] = deque()
        self._wakeup: PipeWakeup | None = PipeWakeup()
        self._unsent: deque[memoryview] = deque()
        """The parts of frames that the client's stdin has not had room for yet."""
        self._pids: dict[str, int] = {}
        self._begun: set[int] = set()
        """The streams on which the remote side has reported ``begin``."""
        self._is_stdout_unread = False
        """True once the reader of our stdout has left, and we have told the remote side so."""
        self._is_kill_postponed = False
        """True while the client is due to be killed, but other ssh sessions are still using it."""
        self._stop_signal = plan.policy.stop_signal
        self._postponed_frames: list[str] = []
        """Frames for the user's signals, which wait here until the command has been sent."""
        self._client_check = _LONGEST_CLIENT_CHECK
        self._input = streams.InputFrames()
        self._copiers: list[streams.OutputCopier] = []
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
        """Spawn the client and start the stage's threads. This runs on the caller's thread.

        If an exception cuts it short, the client's stdin is closed, and so the client ends.
        """
        assert self._stage.remote is not None
        self._input.source = streams.own_copy(descriptors[0], "r")
        stdin, self._frames = streams.own_pipe()
        native.os.set_blocking(self._frames.fileno(), False)
        # Nothing is written to this pipe. We close it to tell both copiers that the client has
        # gone.
        client_gone, self._client_alive = streams.own_pipe()
        outputs = [streams.own_pipe(), streams.own_pipe()]
        for stream, (source, _) in enumerate(outputs):
            target = streams.own_copy(descriptors[stream + 1], "w")
            copier = streams.OutputCopier(stream, self._token, source, target, self._post_report)
            self._copiers.append(copier)
        argv = tuple(protocol.client_arguments(*self._stage.remote[:2]))
        plan = StagePlan(argv, argv, self._stage.descriptors, env=Environment(True, {}))
        try:
            with stdin, outputs[0][1] as stdout, outputs[1][1] as stderr:
                spawn = Spawn(plan, client, own_session=True)
                spawn.start(stdin.fileno(), stdout.fileno(), stderr.fileno())
            assert spawn.pid is not None
            self._client = spawn.pid
            saves = self._stage.remote.given is not None
            self._send(protocol.opening(self._token, self._mark, self._plan, saves=saves))
            for copier in self._copiers:
                start_raw_thread(do_nothing, partial(copier.run, client_gone))
            start_raw_thread(do_nothing, self._main)
        except BaseException:
            self._post(SimpleEvent.RELEASE)
            self._frames.close()
            self._client_alive.close()
            raise

    # Any thread may call the methods of this section.

    @property
    def written(self) -> int:
        return sum(copier.copied for copier in self._copiers) + self._input.taken

    @property
    def has_started(self) -> bool:
        return LinkAction.START in self.link.sent

    @property
    def recent_output(self) -> tuple[bytes, bytes]:
        return self._copiers[STDOUT].recent, self._copiers[STDERR].recent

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

    def _post_report(self, stream: int, report: list[str] | Exception) -> None:
        self._call_soon(partial(self._on_report, stream, report))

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
        self._input.close()
        for copier in self._copiers:
            copier.is_wanted = False
        self._client_alive.close()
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
        while self._is_kill_postponed:
            native.time.sleep(_LONGEST_CLIENT_CHECK / 1e9)
            self._kill_client()
        if not self.link.client_exited:
            with suppress(ChildProcessError):
                native.os.waitpid(self._client, 0)

    def _turn(self) -> None:
        """Wait for a call, some input, room in the client's stdin or a timer, and deal with it."""
        assert self._wakeup is not None
        poller, source = native.select.poll(), self._input.source
        poller.register(self._wakeup.fileno(), native.select.POLLIN)
        if self._unsent:
            poller.register(self._frames, native.select.POLLOUT)
        if source is not None and self.link.takes_input and self._input.has_room:
            poller.register(source, native.select.POLLIN)
        check_at = _now() + self._client_check
        wake_at = soonest(self.link.timer, check_at) or check_at
        ready = dict(poller.poll(max(wake_at - _now(), 0) / 1e6))
        if source is not None and source.fileno() in ready:
            self._input.read()
        # When the run gives up on this stage, it first puts that in our inbox and then closes our
        # input. So we read the inbox after we see the input end, and before we pass that end on.
        # Otherwise the program could take input that was cut short for the whole of it.
        if self._wakeup.fileno() in ready:
            self._wakeup.clear()
        while self._inbox:
            self._inbox.popleft()()
        if self.link.phase is LinkPhase.CONNECTING:
            self._start_if_ready()
        elif self._outer is not None and self._outer.link.lost:
            self._step(SimpleEvent.SESSION_LOST)
        if self.link.timer is not None and _now() >= self.link.timer:
            self._step(SimpleEvent.TIMER)
        if self.link.takes_input:
            self._send(*self._input.next_frame(_now()))
            while self._postponed_frames:
                self._send_frame(self._postponed_frames.pop(0))
        self._write_frames()
        if not ready or self.link.phase is LinkPhase.CLOSING:
            self._check_client()

    def _step(self, event: remote.LinkEvent) -> None:
        self.link, actions = remote.step(self.link, event, _now())
        for action in actions:
            self._ACTIONS[action](self)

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
            case ["begin"]:
                self._begun.add(stream)
            case ["pid", name, number] if number.isdecimal():
                self._pids[name] = int(number)
            case ["saved", line]:
                self.saved += binascii.a2b_base64(line)
            case ["exited", number]:
                self._step(remote.Status(int(number)))
            case ["flushed" | "closed" as phase]:
                self._step(remote.StreamMoved(stream, StreamPhase[phase.upper()]))
            case ["tree", tree]:
                self._step(RemoteTree[tree.upper()])
            case ["refused", why]:
                self.error = _refusal(why, self._stage)
                self._step(SimpleEvent.REFUSED)
            case ["job-stopped"]:
                self._step(SimpleEvent.JOB_STOPPED)
            case ["unwritten", number]:
                self._on_failed_write(stream, int(number))
            case ["broken", "stdout"] if self._is_stdout_unread:
                self._step(remote.StreamMoved(STDOUT, StreamPhase.CLOSED))
            case ["unfed"]:
                self._step(SimpleEvent.INPUT_FAILED)
            case ["disconnected"]:
                self._client_check = _SHORTEST_CLIENT_CHECK
                if stream == STDOUT and self._is_stdout_unread:
                    self._step(remote.StreamMoved(STDOUT, StreamPhase.CLOSED))
                self._step(remote.Disconnected(stream))
            # This includes ``aborted``, by which the remote side says that it is stopping unasked.
            case _:
                self._step(SimpleEvent.BROKE)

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
        elif stream == STDOUT and self.link.streams[STDOUT] is not StreamPhase.CLOSED:
            self._is_stdout_unread = True
            self._send_frame("unread")

    def _start_if_ready(self) -> None:
        """Have the program started, once the remote side has begun and reported all its pids.

        A session's script also waits until the session's clean-up stage has connected. If that
        stage never connected, nothing would stop the script's jobs, and they would outlive the
        session.
        """
        if len(self._begun) < 2 or not self._pids.keys() >= {*_PIDS, *_RELAYS}:
            return
        outer = LinkPhase.OPEN if self._outer is None else self._outer.link.phase
        if outer is LinkPhase.CONNECTING:
            self._client_check = _OUTER_RUN_CHECK
        else:
            self._step(SimpleEvent.READY if outer is LinkPhase.OPEN else SimpleEvent.BROKE)

    def _check_client(self) -> None:
        """Reap the client if it has exited, and lengthen the pause before the next check."""
        self._client_check = min(self._client_check * 3 // 2, _LONGEST_CLIENT_CHECK)
        if self.link.client_exited:
            return
        # The client is already gone if the user's program ignores SIGCHLD, or has reaped it.
        with suppress(ChildProcessError):
            pid, status = native.os.waitpid(self._client, os.WNOHANG)
            if not pid:
                return
            self.client_returncode = os.waitstatus_to_exitcode(status)
        self._client_alive.close()
        self._step(SimpleEvent.CLIENT_EXITED)

    # Frames

    def _send(self, *parts: bytes | bytearray) -> None:
        if not self._frames.closed:
            self._unsent += map(memoryview, parts)

    def _send_frame(self, line: str) -> None:
        self._send(f"{line}\n".encode())

    def _write_frames(self) -> None:
        """Write as much to the client's stdin as it takes without blocking."""
        try:
            while self._unsent:
                count = native.os.write(self._frames.fileno(), self._unsent[0])
                if count < len(self._unsent[0]):
                    self._unsent[0] = self._unsent[0][count:]
                    if count == streams.BLOCK:
                        streams.grow(self._frames)
                    return
                self._unsent.popleft()
        except BlockingIOError:
            pass
        # The client has stopped reading. That need not be a failure: the reports, or their absence,
        # will show whether the stage had finished.
        except BrokenPipeError:
            self._hang_up()

    # The reducer's actions. The top of ``remote_side.sh`` says what each frame asks for.

    def _start_program(self) -> None:
        timer = "never"
        if self._timeout_at is not None:
            timer = f"{(max(self._timeout_at - _now(), 0) + _REMOTE_TIMER_DELAY) / 1e9:.2f}"
        self._send_frame(f"start {timer} {' '.join(str(self._pids[name]) for name in _PIDS)}")
        outer = self._plan.outer_run
        marks = self._mark if outer is None else f"{protocol.script_mark(outer)} {self._mark}"
        self._input.put_first(protocol.command_line(self._stage, marks))

    def _flush(self) -> None:
        # The answer comes on stdout too, so its copier has to be told before the frame is sent.
        self._copiers[STDOUT].expects_reports = True
        self._send_frame("flush")

    def _sweep(self) -> None:
        has_drained = StreamPhase.CUT in self.link.streams
        # Leftover processes get ``drain`` to end by themselves, unless a stream has used that up.
        wait = 0 if has_drained else protocol.hundredths(self.link.drain)
        relays = [self._pids[_RELAYS[stream]] for stream in self.link.cut_outputs]
        self._send_frame(" ".join(map(str, ["sweep", wait, *relays])))

    def _stop(self) -> None:
        self._send_frame(f"stop {protocol.signal_name(self._stop_signal)}")

    def _kill(self) -> None:
        self._send_frame("kill")

    def _hang_up(self) -> None:
        self._client_check = _SHORTEST_CLIENT_CHECK
        self._unsent.clear()
        self._frames.close()

    def _kill_client(self) -> None:
        """Kill the client, unless it is an ssh master that other sessions are using.

        Only for ssh do we also kill the rest of its process group. With any other client, that
        group may hold the remote side itself, which still has processes to stop.
        """
        assert self._stage.remote is not None
        self._check_client()
        is_running, is_ssh = not self.link.client_exited, self._stage.remote.has_login_shell
        is_shared = is_running and is_ssh and ssh_client.is_serving_others(self._client)
        self._is_kill_postponed = is_shared
        if is_running and not is_shared:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._client, signal.SIGKILL)
            if is_ssh:
                ssh_client.kill_proxy(self._client)

    _ACTIONS: "dict[LinkAction, Callable[[RemoteStage], None]]" = {  # noqa: RUF012
        LinkAction.START: _start_program,
        LinkAction.FLUSH: _flush,
        LinkAction.SWEEP: _sweep,
        LinkAction.STOP: _stop,
        LinkAction.KILL: _kill,
        LinkAction.HANG_UP: _hang_up,
        LinkAction.KILL_CLIENT: _kill_client,
    }


def _refusal(why: str, stage: StagePlan) -> CannotStart:
    """Return the error for a ``refused`` report, whose word for the reason is ``why``."""
    program = stage.shown[0]
    if why == "not-found":
        reason = f"{program!r} {'does not exist' if '/' in program else 'was not found in PATH'}"
        return CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, program)
    if why == "not-executable":
        reason = f"{program!r} is not an executable file"
        return CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.EACCES, program)
    if why == "interpreter":
        reason = f"the #! interpreter of {program!r} does not exist, or it has Windows line endings"
        return CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, program)
    if why == "directory":
        reason = f"cwd {stage.cwd!r} does not exist, or may not be entered"
        if stage.cwd and stage.cwd.startswith("~"):
            reason += "; ~ is not expanded, but over ssh a relative cwd starts at the remote home"
        return CannotStart(SpawnFailure.OTHER, reason, errno.ENOENT, stage.cwd)
    if why == "earlier-attempt":
        reason = "the processes of an earlier attempt could not be confirmed gone"
        return CannotStart(SpawnFailure.OTHER, reason, errno.EBUSY, None)
    if why == "temporary":
        reason = "a shell session needs a temporary directory there that can be written to"
        return CannotStart(SpawnFailure.OTHER, reason, errno.EROFS, None)
    reason = "env sets a variable that is read-only in the remote shell"
    return CannotStart(SpawnFailure.OTHER, reason, errno.EINVAL, None)
