"""Opens, reads, writes and closes the pipes and pseudo-terminals of the runs.

It also saves the modes of the user's own terminal, and has the helpers that let a stage open one of
our descriptors by a path, as ``as_file`` needs.

Every descriptor that is opened for a run is added at once to the run's list of ``ends``. The
supervisor closes whatever is on that list when the run is over, and a forked child closes its
copies of the same descriptors.
"""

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
"""The default capacity of a Linux pipe. When one read or write moves this much, the pipe was the
bottleneck, and we enlarge it to ``_GROWN_SIZE``."""
_GROWN_SIZE = 256 << 10
_STAGE_PIPE_SIZE = 1 << 20  # The most that an ordinary user may ask for.
# Linux gives a user 64 MiB of pipe buffers, and after that shrinks all their new pipes.
_MOST_GROWTH = 16 << 20
_DARWIN_F_SETNOSIGPIPE = 73  # Python has no name for it before 3.13.


def open_pair(call: Callable[[], tuple[int, int]], ends: list[int]) -> tuple[int, int]:
    """Open two descriptors with ``call``, such as ``os.pipe``, and add them to ``ends``.

    Both are above 2. If the user's program has closed a standard stream, a new descriptor gets that
    number, and the program would take our pipe for its stream. So we hold on to such a pair until
    we have a higher one.
    """
    ends += call()
    first, second = ends[-2:]
    if first > 2 and second > 2:
        return first, second
    higher = open_pair(call, ends)
    for end in (first, second):
        ends.remove(end)
        native.os.close(end)
    return higher


def duplicate(end: int, ends: list[int]) -> int:
    """Copy a descriptor to a number above 2, and add the copy to ``ends``."""
    ends.append(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))
    return ends[-1]


class _SlaveCopy(NamedTuple):
    """Our own copy of the child's end of a pseudo-terminal, for the supervisor to close.

    macOS discards unread output 0.6 s after the last copy is closed. While ours is open, an exiting
    child waits instead until its output has been read.
    """

    ends: list[int]
    original: int
    """The descriptor that we copied, which the stages are given."""
    all_reaped: Callable[[], bool]


class Pipes:
    """The part of ``PosixSystem`` that has the pipes and pseudo-terminals of its runs.

    Launches open them on the callers' threads, and the supervisor reads, writes and closes them.
    Any thread may call ``write_now``. There is no lock, so a dict or a set that another thread may
    add to is copied before we loop over it. ``write_now`` and ``close_end`` explain the two harder
    races.
    """

    def __init__(self) -> None:
        self._poller = Poller()
        self._null = native.owned(native.os.open(os.devnull, os.O_RDWR), "r+")
        self._held = HeldEnds(self._poller.wake)
        self.hold = self._held.hold
        # This makes a cycle, so it comes after all that can fail for lack of descriptors.
        self._poller.after_exit = self.close_slave_copies
        self._buffer = memoryview(bytearray(_GROWN_SIZE))
        self._growth: dict[tuple[int, int], int] = {}
        """The size of each pipe that we have enlarged, to keep the total under ``_MOST_GROWTH``.
        The key is ``(id(ends), end)`` for a pipe between stages, and ``(0, end)`` for any other."""
        self._keyboards: dict[int, Keyboard] = {}
        """The keyboard of each pseudo-terminal, under two keys: the end to which the run's input is
        written, and the keyboard's own copy of that end."""
        self._slave_copies: dict[int, _SlaveCopy] = {}
        self._stage_inputs: dict[int, list[int]] = {}
        """For the read end of each pipe between two stages, the ``ends`` of its run."""
        self._callers: set[tuple[int, int]] = set()
        """The end and the thread of each ``write_now`` that is under way."""
        self._discarded: list[int] = []
        """The ends that ``discard_end`` has taken over from their runs."""
        self._unclosed: list[int] = []
        """Descriptors that ``close_end`` has pointed at the null device. The supervisor really
        closes each in ``close_unused``, once no ``write_now`` is using its number."""

    def pipe(self, use: PipeUse, ends: list[int]) -> tuple[int, int]:
        read_end, write_end = open_pair(os.pipe, ends)
        if use is PipeUse.STAGE:
            self._grow(write_end, _STAGE_PIPE_SIZE, id(ends))
            self._stage_inputs[read_end] = ends
        else:
            os.set_blocking(read_end if use is PipeUse.OUTPUT else write_end, False)
        return read_end, write_end

    def hold_for_function(self, stdin: int) -> Callback | None:
        """Keep the pipe that a function stage reads open after our death (see ``held.py``).

        Return a callback that closes our copy, for the supervisor to call once the function has
        ended. Return None if the function's input is not a pipe from another stage.
        """
        if (ends := self._stage_inputs.get(stdin)) is None:
            return None
        copy = duplicate(stdin, ends)
        self.hold([copy])
        return partial(self.close_end, copy, ends)

    def open_pty(
        self, plan: PtyPlan, ends: list[int], all_reaped: Callable[[], bool]
    ) -> tuple[int, int, int]:
        """Open a pseudo-terminal. Return the end that we read, the one we write, and the child's.

        Our two ends are both the master side. ``all_reaped`` tells whether the run's stages have
        all been reaped.
        """
        screen, theirs = open_pair(os.openpty, ends)
        if plan.raw:
            tty.setraw(theirs, termios.TCSANOW)
        modes = termios.tcgetattr(theirs)
        modes[3] = modes[3] | termios.ECHO if plan.echo else modes[3] & ~termios.ECHO
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        termios.tcsetwinsize(theirs, (plan.rows, plan.columns))
        os.set_blocking(screen, False)
        # Closing our last copy of the master side would send SIGHUP to a child that has closed its
        # own end and still runs. So the keyboard has a copy that stays open until the run ends.
        copy = duplicate(screen, ends)
        keyboard = Keyboard(copy, _write, self._poller, plan.raw, os.ttyname(theirs))
        self.hold([keyboard.end])
        write_end = duplicate(screen, ends)
        self._keyboards[write_end] = self._keyboards[keyboard.end] = keyboard
        # See ``_SlaveCopy`` for why we keep the child's end open too.
        self._slave_copies[duplicate(theirs, ends)] = _SlaveCopy(ends, theirs, all_reaped)
        return screen, write_end, theirs

    def close_slave_copies(self) -> None:
        """Close our copies for the runs whose stages are all reaped, so their output can end."""
        for end, (ends, original, all_reaped) in self._slave_copies.copy().items():
            # ``all_reaped`` is also true before the first stage has been spawned. The original
            # stays in ``ends`` until the launch is over, which tells us that no more stages will
            # come.
            if original not in ends and all_reaped():
                self.close_end(end, ends)

    def input_state(self, end: int) -> InputState:
        if end in self._keyboards:
            return self._keyboards[end].state()
        return InputState(has_unread=any(fcntl.ioctl(end, termios.FIONREAD, bytes(4))))

    def answer_queries(self, end: int, answers: bytes) -> None:
        """Type our answers to a program's terminal queries, such as for the cursor's position."""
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
            if error.errno != errno.EIO:  # On Linux, EIO is how a pseudo-terminal's output ends.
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
        # A caller is inside ``write_now``, and its data could land in the middle of ours. Taking
        # nothing has the supervisor try again later.
        if self._is_in_use(end):
            return 0
        if (count := _write(end, data)) == _USUAL_SIZE:
            self._grow(end, _GROWN_SIZE)
        return count

    def write_now(
        self, end: int, ends: list[int], data: bytes, is_next: Callable[[], bool]
    ) -> bool:
        """Write all of ``data`` or none of it, from the caller's thread. True if it was written.

        ``is_next`` tells whether all the input that was queued earlier has been written.

        This races with the supervisor, which may close the end or write queued input to it. We
        would then write to a reused descriptor number, or out of order. So we add ourselves to
        ``_callers``, and only then check that the end is in ``ends`` and that nothing is queued. On
        the other side, the end leaves ``ends``, or the input is queued, before the supervisor
        checks ``_callers``. So at least one of us sees the other, and gives way.
        """
        # The system writes up to PIPE_BUF bytes to a pipe whole or not at all.
        fits = len(data) <= select.PIPE_BUF and end not in self._keyboards
        # A signal handler that sends from inside this call has the same entry in ``_callers``, and
        # removes it. The supervisor is then free to write whatever that handler waits for, so the
        # handler cannot hang.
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
        """True if some thread is inside ``write_now`` for this end."""
        return bool(self._callers) and any(each == end for each, _ in self._callers.copy())

    def close_unused(self) -> None:
        """Finish closing the descriptors in ``_unclosed`` that no ``write_now`` is using."""
        for end in self._unclosed.copy():
            if not self._is_in_use(end):
                self._unclosed.remove(end)
                native.os.close(end)

    def close_end(self, end: int, ends: list[int]) -> None:
        """Close an end and take it out of ``ends``, unless that has been done already.

        A run's caller may close only an end that is not held.

        Closing the end to which we write a pseudo-terminal's input types the end-of-file key.
        """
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
        # Another thread may fork at any point here, and its child closes all that ``ends`` lists.
        # If we closed the number first, the child might close another file that had reused it. If
        # we unlisted it first, the child would keep the pipe open. So the null device takes the
        # pipe's place, then the number is unlisted, and only then is it closed.
        try:
            os.dup2(self._null.fileno(), end, inheritable=False)
        finally:
            ends.remove(end)
            (self._unclosed.append if self._is_in_use(end) else native.os.close)(end)
        copies = self._slave_copies
        if copies and any(end == each.original for each in copies.copy().values()):
            self.close_slave_copies()

    def close_ended(self, ends: list[int]) -> None:
        """Close the output pipes of a run that has ended early. Its caller does this.

        No process can write to them any more, so it does no harm if a fork keeps a copy.
        """
        while ends:
            self._held.release(ends[-1], has_ended=True)
            native.os.close(ends.pop())

    def discard_end(self, end: int, ends: list[int]) -> None:
        """Take an output pipe over from its run, and drop whatever comes until the pipe ends.

        A shell session's background job outlives its script's run, and would die of SIGPIPE if we
        closed the pipe.
        """

        def read_and_drop() -> None:
            if end in self._discarded and self.read(end) == b"":
                self._poller.unwatch(end)
                self.close_end(end, self._discarded)

        self._poller.watch(end, read_and_drop, False)
        # The end joins one list before it leaves the other, so that the child of a fork in another
        # thread always finds it in one of them, and closes its copy.
        self._discarded.append(end)
        ends.remove(end)

    def close(self) -> None:
        """Close all that belongs to no run. A forked child calls this too."""
        self._held.close()
        self._unclosed += self._discarded
        self._discarded.clear()
        self.close_unused()
        self._null.close()
        self._poller.close()

    def forget_growth(self, ends: list[int]) -> None:
        """Stop counting a finished run's pipes between stages towards ``_MOST_GROWTH``.

        Such a pipe outlives our own ends of it, so ``close_end`` cannot do this.
        """
        for key in self._growth.copy():
            if key[0] == id(ends):
                del self._growth[key]

    def _grow(self, end: int, size: int, run: int = 0) -> None:
        """Enlarge a pipe, at most once, if the system can and the total allows it."""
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
    """Write without blocking, and return how many bytes were taken.

    A pseudo-terminal that has gone gives EIO, which we report as a broken pipe.
    """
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
    """Write in such a way that a broken pipe raises an error, and sends us no SIGPIPE.

    Python ignores that signal, but command-line tools often restore its default action, and our
    write must not kill them.
    """
    if _is_sigpipe_ignored():
        return native.os.write(end, data)
    # macOS sends SIGPIPE to the whole process, so blocking it in this thread would not be enough.
    unnamed = _DARWIN_F_SETNOSIGPIPE if sys.platform == "darwin" else None
    if (command := getattr(fcntl, "F_SETNOSIGPIPE", unnamed)) is not None:
        fcntl.fcntl(end, command, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return native.os.write(end, data)
    finally:
        # Consume the signal, or it would be delivered as soon as we unblock it.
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


def has_reader(write_end: int) -> bool:
    """Whether any process still has the pipe's other end open."""
    poller = native.select.poll()
    poller.register(write_end, native.select.POLLOUT)
    # Linux reports a pipe with no reader as an error, and macOS as a hang-up.
    unread = native.select.POLLERR | native.select.POLLHUP
    return not any(events & unread for _, events in poller.poll(0))


def data_file(data: bytes, ends: list[int]) -> int:
    """Make a file that has no name and holds ``data``. Return its descriptor, added to ``ends``."""
    with nameless_file("data") as file:
        os.fchmod(file.fileno(), 0o600)  # ssh-keygen refuses a key that others could read.
        with open(file.fileno(), "wb", closefd=False) as writer:
            writer.write(data)
            writer.seek(0)
        return duplicate(file.fileno(), ends)


def path_of(end: int) -> str:
    """Return the path by which a child that inherits this descriptor can open it.

    Some minimal systems, such as AWS Lambda, have ``/proc`` and no ``/dev/fd``.
    """
    for path in (f"/dev/fd/{end}", f"/proc/self/fd/{end}"):
        if os.access(path, os.F_OK):
            return path
    reason = (
        f"as_file needs /dev/fd/{end}, which does not exist; on FreeBSD, mount fdescfs on /dev/fd, "
        "and on Linux, mount /proc"
    )
    raise CannotStart(SpawnFailure.OTHER, reason, errno.ENOTSUP, None)


def let_user_open(end: int, user: int) -> None:
    """Let a stage that runs as another user open this pipe or file by its path.

    Linux checks permissions again when a process opens ``/dev/stdout`` or ``/dev/fd/N``.
    """
    # If this is refused then we cannot change user either, and the spawn will say so.
    with suppress_system_errors():
        if stat.S_ISFIFO(os.fstat(end).st_mode):
            # The stages at a pipe's two ends may run as different users. It has no name, so only
            # a process that holds it can make use of this mode.
            os.fchmod(end, 0o666)
        else:
            os.fchown(end, user, -1)
