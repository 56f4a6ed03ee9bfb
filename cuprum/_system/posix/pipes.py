"""Pipes, pseudo-terminals, and the modes of the user's own terminal."""

import errno
import fcntl
import os
import select
import signal
import stat
import sys
import termios
import tty
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cuprum._core.prompts import InputState
from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import PtyPlan
from cuprum._engine.system import Data, PipeUse
from cuprum._host import native
from cuprum._host.files import nameless_file
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback
from cuprum._system.posix.held import HeldEnds
from cuprum._system.posix.keyboard import Keyboard
from cuprum._system.posix.poller import Poller

_USUAL_SIZE = 64 << 10
_GROWN_SIZE = 256 << 10
_STAGE_PIPE_SIZE = 1 << 20  # The most that an ordinary user may ask for.
# Linux gives a user 64 MiB of pipe buffers, and after that shrinks all their new pipes.
_MOST_GROWTH = 16 << 20
_DARWIN_F_SETNOSIGPIPE = 73  # Python has no name for it before 3.13.


def open_pair(call: Callable[[], tuple[int, int]], ends: list[int]) -> tuple[int, int]:
    """Both are above 2, so that a host that has closed a standard stream cannot take one for it."""
    ends += call()
    first, second = ends[-2:]
    if min(first, second) > 2:
        return first, second
    higher = open_pair(call, ends)
    for end in (first, second):
        ends.remove(end)
        native.os.close(end)
    return higher


def duplicate(end: int, ends: list[int]) -> int:
    """The copy is above 2 as well."""
    ends.append(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))
    return ends[-1]


class _SlaveCopy(NamedTuple):
    """Our own copy of the child's end of a pseudo-terminal, for the supervisor to close.

    macOS discards unread output 0.6 s after the last copy is closed. While ours is open, an exiting
    child waits instead until its output has been read.
    """

    ends: list[int]
    original: int
    all_reaped: Callable[[], bool]


class Pipes:
    """Launches open them, and the supervisor reads, writes and closes them.

    Any thread may ``write_now``.
    """

    def __init__(self, null: int, poller: Poller, held: HeldEnds) -> None:
        self._null = null
        self._held = held
        self._poller = poller
        self._buffer = memoryview(bytearray(_GROWN_SIZE))
        self._growth: dict[tuple[int, int], int] = {}
        """The size of each pipe that we have grown, by its run and an end of it."""
        self._keyboards: dict[int, Keyboard] = {}
        """By our write end of each pseudo-terminal, and by the copy of it that stays open."""
        self._slave_copies: dict[int, _SlaveCopy] = {}
        self._stage_inputs: dict[int, list[int]] = {}
        """The read end of each pipe between stages, with all the ends of its run."""
        self._callers: set[tuple[int, int]] = set()
        """The end and the thread of each ``write_now`` that is under way."""
        self._discarded: list[int] = []
        self._unclosed: list[int] = []
        """Numbers that now stand for the null device, and are closed once no caller uses them."""

    def pipe(self, use: PipeUse, ends: list[int]) -> tuple[int, int]:
        read_end, write_end = open_pair(os.pipe, ends)
        ours = read_end if use is PipeUse.OUTPUT else write_end
        if use is PipeUse.STAGE:
            self._grow(write_end, _STAGE_PIPE_SIZE, id(ends))
            self._stage_inputs[read_end] = ends
        else:
            os.set_blocking(ours, False)
        self._held.hold(ours)
        return read_end, write_end

    def hold_for_function(self, stdin: int) -> Callback | None:
        """A function reads its pipe in our process, so the watcher needs that read end too.

        The supervisor makes the returned call once the function has ended.
        """
        if (ends := self._stage_inputs.get(stdin)) is None:
            return None
        copy = duplicate(stdin, ends)
        self._held.hold(copy)
        return partial(self.close, copy, ends)

    def pty(
        self, plan: PtyPlan, ends: list[int], all_reaped: Callable[[], bool]
    ) -> tuple[int, int, int]:
        screen, theirs = open_pair(os.openpty, ends)
        if plan.raw:
            tty.setraw(theirs, termios.TCSANOW)
        modes = termios.tcgetattr(theirs)
        modes[3] = modes[3] | termios.ECHO if plan.echo else modes[3] & ~termios.ECHO
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        termios.tcsetwinsize(theirs, (plan.rows, plan.columns))
        os.set_blocking(screen, False)
        # Closing our last copy hangs up on a child that has closed its own and still runs, so
        # one stays open until the run ends.
        keyboard = Keyboard(
            duplicate(screen, ends), _write, self._poller, plan.raw, os.ttyname(theirs)
        )
        self._held.hold(keyboard.end)
        write_end = duplicate(screen, ends)
        self._keyboards[write_end] = self._keyboards[keyboard.end] = keyboard
        self._slave_copies[duplicate(theirs, ends)] = _SlaveCopy(ends, theirs, all_reaped)
        return screen, write_end, theirs

    def close_slave_copies(self) -> None:
        """Close our copies for the runs whose stages are all reaped, so their output can end."""
        for end, (ends, original, all_reaped) in self._slave_copies.copy().items():
            # The original is open until the launch is over, and with it the spawning of stages.
            if original not in ends and all_reaped():
                self.close(end, ends)

    def input_state(self, end: int) -> InputState:
        if end in self._keyboards:
            return self._keyboards[end].state()
        return InputState(has_unread=any(fcntl.ioctl(end, termios.FIONREAD, bytes(4))))

    def answer_queries(self, end: int, answers: bytes) -> None:
        # In line mode nobody is waiting for them, and they would spoil the next line of input.
        with suppress(OSError, termios.error):
            if not termios.tcgetattr(end)[3] & termios.ICANON:
                _write(end, answers)

    def resize(self, end: int, rows: int, columns: int) -> None:
        termios.tcsetwinsize(end, (rows, columns))

    def read(self, end: int) -> Data | None:
        try:
            count = os.readv(end, (self._buffer,))
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # How a pseudo-terminal ends on Linux.
                raise
            return b""
        if count == _USUAL_SIZE:
            self._grow(end, _GROWN_SIZE)
        elif not count:
            self._held.release(end, has_ended=True)
        return self._buffer[:count] if count else b""

    def write(self, end: int, data: Data) -> int:
        if end in self._keyboards:
            return self._keyboards[end].type(data)
        if self._is_in_use(end):
            return 0  # The caller's data would land in the middle of ours.
        if (count := _write(end, data)) == _USUAL_SIZE:
            self._grow(end, _GROWN_SIZE)
        return count

    def write_now(
        self, end: int, ends: list[int], data: bytes, is_next: Callable[[], bool]
    ) -> bool:
        """Write all of it or none, from the caller's thread, if ``is_next`` says that it may.

        This races with the supervisor, which may close the end or write queued input to it. We
        would then write to a reused number, or out of order. So we enter ourselves in ``_callers``
        and only then check that the end is open and nothing is queued. The supervisor changes
        those first and then checks ``_callers``. At least one of us sees the other, and gives way.
        """
        fits = len(data) <= select.PIPE_BUF and end not in self._keyboards
        # A signal handler that sends from inside this call has the same entry, and removes it. So
        # the supervisor is free to write what that handler waits for, and it cannot hang.
        caller = end, native.thread.get_ident()
        try:
            self._callers.add(caller)
            allowed = fits and _is_sigpipe_ignored() and end in ends and is_next()
            with suppress_system_errors():
                return allowed and native.os.write(end, data) > 0
            return False  # The pipe is full or broken, and the supervisor deals with both.
        finally:
            self._callers.discard(caller)

    def _is_in_use(self, end: int) -> bool:
        return bool(self._callers) and any(each == end for each, _ in self._callers.copy())

    def close_unused(self) -> None:
        for end in self._unclosed.copy():
            if not self._is_in_use(end):
                self._unclosed.remove(end)
                native.os.close(end)

    def close(self, end: int, ends: list[int]) -> None:
        if end not in ends:
            return
        self._held.release(end)
        self._stage_inputs.pop(end, None)
        self._growth.pop((0, end), None)
        self._slave_copies.pop(end, None)
        if (keyboard := self._keyboards.pop(end, None)) is not None:
            if end == keyboard.end:
                keyboard.stop()
            elif keyboard.end in ends:
                keyboard.end_input()
        # Another thread may fork at any point here, and its child closes all that ``ends`` holds.
        # If we closed the number first, the child might close another file that had reused it. If
        # we unlisted it first, the child would keep the pipe open. So the null device takes the
        # pipe's place, then the number is unlisted, and only then is it closed.
        try:
            os.dup2(self._null, end, inheritable=False)
        finally:
            ends.remove(end)
            self._unclosed.append(end)
            self.close_unused()
        if any(end == each.original for each in self._slave_copies.copy().values()):
            self.close_slave_copies()

    def discard(self, end: int, ends: list[int]) -> None:
        def read_and_drop() -> None:
            if end in self._discarded and self.read(end) == b"":
                self._poller.unwatch(end)
                self.close(end, self._discarded)

        self._poller.watch(end, read_and_drop, False)
        self._discarded.append(end)
        ends.remove(end)

    def close_all(self) -> None:
        """Close the ends that belong to no run. A forked child calls this too, and shares the
        poller with its parent, so the poller is left alone."""
        self._unclosed += self._discarded
        self._discarded.clear()
        self.close_unused()

    def forget_growth(self, ends: list[int]) -> None:
        """A pipe between stages outlives our ends of it, so it counts until its run is over."""
        for key in [key for key in self._growth.copy() if key[0] == id(ends)]:
            del self._growth[key]

    def _grow(self, end: int, size: int, run: int = 0) -> None:
        if (run, end) in self._growth or not hasattr(fcntl, "F_SETPIPE_SZ"):
            return
        used = sum(self._growth.copy().values())
        if used >= _MOST_GROWTH // 2:
            size = _GROWN_SIZE  # So that a few long pipelines do not take it all.
        if used + size <= _MOST_GROWTH:
            self._growth[run, end] = size
            with suppress_system_errors():
                fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, size)


def _write(end: int, data: Data) -> int:
    try:
        return _write_without_sigpipe(end, data)
    except BlockingIOError:
        return 0
    except OSError as error:
        if error.errno == errno.EIO:
            raise BrokenPipeError from None
        raise


def _is_sigpipe_ignored() -> bool:
    return native.signal_handler(signal.SIGPIPE) == signal.SIG_IGN


def _write_without_sigpipe(end: int, data: Data) -> int:
    """Command-line tools often restore SIGPIPE's default, and our write must not kill them."""
    if _is_sigpipe_ignored():
        return native.os.write(end, data)
    # macOS raises it at the whole process, so blocking it in this thread would not be enough.
    unnamed = _DARWIN_F_SETNOSIGPIPE if sys.platform == "darwin" else None
    if (command := getattr(fcntl, "F_SETNOSIGPIPE", unnamed)) is not None:
        fcntl.fcntl(end, command, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return native.os.write(end, data)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class SavedModes:
    """The modes of the user's terminal, which a child that is killed cannot put back itself.

    A launch saves them, and the supervisor restores them.
    """

    def __init__(self, ends: list[int]) -> None:
        self._terminal: int | None = None
        with suppress_system_errors(termios.error):  # There may be no terminal, as in CI.
            descriptor = native.os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
            with native.OwnedFile(descriptor) as terminal:
                self._modes = termios.tcgetattr(terminal)
                self._terminal = duplicate(terminal.fileno(), ends)

    def restore(self) -> None:
        with suppress(OSError, termios.error):
            # In the background the terminal is someone else's, and SIGTTOU would stop us.
            if self._terminal is not None and os.tcgetpgrp(self._terminal) == os.getpgrp():
                termios.tcsetattr(self._terminal, termios.TCSANOW, self._modes)


# Questions about the descriptors that a stage is given, and ways for it to open them by name.


def has_reader(write_end: int) -> bool:
    """Whether any process still has the pipe's other end open."""
    poller = native.select.poll()
    poller.register(write_end, native.select.POLLOUT)
    # Linux reports a pipe with no reader as an error, and macOS as a hang-up.
    unread = native.select.POLLERR | native.select.POLLHUP
    return not any(events & unread for _, events in poller.poll(0))


def data_file(data: bytes, ends: list[int]) -> int:
    """A file that holds ``data`` and has no name. Its descriptor is added to ``ends``."""
    with nameless_file("data") as file:
        os.fchmod(file.fileno(), 0o600)  # ssh-keygen refuses a key that others could read.
        with open(file.fileno(), "wb", closefd=False) as writer:
            writer.write(data)
            writer.seek(0)
        return duplicate(file.fileno(), ends)


def path_of(end: int) -> str:
    """Some minimal systems, such as AWS Lambda, have ``/proc`` and no ``/dev/fd``."""
    for path in (f"/dev/fd/{end}", f"/proc/self/fd/{end}"):
        if os.access(path, os.F_OK):
            return path
    reason = (
        f"as_file needs /dev/fd/{end}, which does not exist; on FreeBSD, mount fdescfs on /dev/fd, "
        "and on Linux, mount /proc"
    )
    raise CannotStart(SpawnFailure.OTHER, reason, errno.ENOTSUP, None)


def let_user_open(end: int, user: int) -> None:
    """Linux checks permissions again when a process opens ``/dev/stdout`` or ``/dev/fd/N``."""
    with suppress_system_errors():  # Then we cannot change user either, and the spawn will say so.
        if stat.S_ISFIFO(os.fstat(end).st_mode):
            # The stages at a pipe's two ends may run as different users. It has no name, so only
            # a process that holds it can make use of this mode.
            os.fchmod(end, 0o666)
        else:
            os.fchown(end, user, -1)
