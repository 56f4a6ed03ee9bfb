"""One connection: a local client such as ssh, its three pipes, and the threads that read two.

The client is not part of any run's local tree of processes. It carries no mark, no search finds it,
and the watcher is not told of it. One reason is that whatever the client starts may be shared, as
an ssh master connection is. The other is that a signal would cut the connection while the remote
processes were still cleaning up. If this program dies, the client's stdin ends, the remote side
stops the remote processes, and the client then exits by itself.
"""

import os
import signal
from collections import deque
from contextlib import suppress
from functools import partial

from cuprum._core.remote import STDERR, STDOUT
from cuprum._engine.plan import Environment, Plan, StagePlan
from cuprum._host import native
from cuprum._host.threads import Callback, do_nothing, start_raw_thread
from cuprum._remote import protocol, ssh_client, streams
from cuprum._system.posix.spawn import Spawn

_SHARED_CLIENT_CHECK = 0.25
_TRUSTED_IDLE_TIME = 0.5
"""A connection that has been idle for longer has to answer a ping before it gets a command. Once it
has the command, we could not tell a connection that had died from a program that had started."""


class Connection:
    """A client that runs ``remote_side.sh``. One thread at a time uses it, besides its copiers.

    While it is kept between runs, nobody looks at it, and its reports wait in ``reports``. So the
    next stage learns that it is ready, or has died, just as it would of a new connection.
    """

    def __init__(self, client: str, plan: Plan, stage: StagePlan, is_kept: bool) -> None:
        """Spawn the client. If an exception cuts this short, its stdin closes, and so it ends."""
        assert stage.remote is not None
        self.reports: deque[tuple[int, list[str] | Exception]] = deque()
        """The reports that no stage has acted on yet, each with the stream on which it came."""
        self.notify: Callback = do_nothing
        """Wakes the stage that is using the connection. A copier calls it after each report."""
        self.answered: set[int] = set()
        """The streams on which the remote side has shown that it is there."""
        self.pids: dict[str, int] = {}
        """The remote processes that are waiting for the next run, by name."""
        self.unsent: deque[memoryview] = deque()
        """The parts of frames that the client's stdin has not had room for yet."""
        self._idle_since = 0.0
        self.returncode: int | None = None
        self._has_exited = False
        self._is_ssh = stage.remote.has_login_shell
        token, argv = os.urandom(12).hex(), stage.remote.prefix
        stdin, self.frames = streams.own_pipe()
        native.os.set_blocking(self.frames.fileno(), False)
        # Nothing is written to this pipe. Its end tells both copiers that the client has gone.
        client_gone, self._client_alive = streams.own_pipe()
        pipes = [streams.own_pipe(), streams.own_pipe()]
        self.copiers = [
            streams.OutputCopier(token, pipes[stream][0], partial(self._post, stream))
            for stream in (STDOUT, STDERR)
        ]
        client_plan = StagePlan(argv, argv, stage.descriptors, env=Environment(True, {}))
        spawn = Spawn(client_plan, client, own_session=True)
        try:
            with stdin, pipes[STDOUT][1] as stdout, pipes[STDERR][1] as stderr:
                spawn.start(stdin.fileno(), stdout.fileno(), stderr.fileno())
            assert spawn.pid is not None
            self._pid = spawn.pid
            saves = stage.remote.given is not None
            self.unsent.append(memoryview(protocol.opening(token, plan, is_kept, saves)))
            for copier in self.copiers:
                start_raw_thread(do_nothing, partial(copier.run, client_gone))
        except BaseException:
            self.hang_up()
            self._client_alive.close()
            raise

    @property
    def is_ready(self) -> bool:
        return len(self.answered) == 2 and self.pids.keys() == {"program", "stdout", "stderr"}

    def _post(self, stream: int, report: list[str] | Exception) -> None:
        # A stage sets ``notify`` and then reads ``reports``, so it cannot miss this report.
        self.reports.append((stream, report))
        self.notify()

    def send(self, *parts: bytes | bytearray) -> None:
        """Queue these bytes, and write as much as the client's stdin takes without blocking."""
        self.unsent += map(memoryview, parts)
        try:
            while self.unsent:
                count = native.os.write(self.frames.fileno(), self.unsent[0])
                if count < len(self.unsent[0]):
                    self.unsent[0] = self.unsent[0][count:]
                    if count == streams.BLOCK:
                        streams.grow(self.frames)
                    return
                self.unsent.popleft()
        except BlockingIOError:
            pass
        # The client has stopped reading. That need not be a failure: the reports, or their absence,
        # will show whether the stage had finished.
        except (BrokenPipeError, ValueError):  # The second means that we have hung up.
            self.hang_up()

    def rest(self) -> None:
        """Let go of the stage that has been using this connection."""
        self.notify, self._idle_since = do_nothing, native.time.monotonic()
        for copier in self.copiers:
            copier.output = streams.Output()

    def wake(self) -> None:
        """Ask for a sign of life, unless the last run has only just ended."""
        if native.time.monotonic() - self._idle_since > _TRUSTED_IDLE_TIME:
            self.answered.discard(STDERR)
            self.unsent += [] if self.frames.closed else [memoryview(b"ping 0\n")]

    def hang_up(self) -> None:
        self.unsent.clear()
        self.frames.close()

    def has_exited(self) -> bool:
        """Whether the client has exited. If so, it has been reaped."""
        if not self._has_exited:
            # It is already gone if the user's program ignores SIGCHLD, or has reaped it.
            with suppress(ChildProcessError):
                pid, status = native.os.waitpid(self._pid, os.WNOHANG)
                if not pid:
                    return False
                self.returncode = os.waitstatus_to_exitcode(status)
            self._has_exited = True
            self._client_alive.close()
        return True

    def kill(self) -> bool:
        """Kill the client. Return False if it is an ssh master that other sessions are using.

        Only for ssh do we also kill the rest of its process group. With any other client, that
        group may hold the remote side itself, which still has processes to stop.
        """
        if self.has_exited():
            return True
        if self._is_ssh and ssh_client.is_serving_others(self._pid):
            return False
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self._pid, signal.SIGKILL)
        if self._is_ssh:
            ssh_client.kill_proxy(self._pid)
        return True

    def dispose(self, *, kills: bool = True) -> None:
        """Hang up and reap the client, which takes as long as other ssh sessions are using it."""
        self.hang_up()
        self._client_alive.close()
        while kills and not self.kill():
            native.time.sleep(_SHARED_CLIENT_CHECK)
        if not self._has_exited:
            with suppress(ChildProcessError):
                native.os.waitpid(self._pid, 0)
