"""``interact``: joins the user's terminal to a run's pseudo-terminal. POSIX only."""

import os
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cuprum._command.secrets import StreamMasker
from cuprum._core import prompts
from cuprum._host import native
from cuprum._host.files import is_writable
from cuprum._host.signals import suppress_system_errors
from cuprum._run.run import Run

_KEYBOARD, _SCREEN = 0, 1
# We look at the window's size this often. SIGWINCH would need a handler, which is the host's to
# set, and only on its main thread.
_TICK = 0.1


def interact(run: Run, read_output: Callable[[], bytes], escape: bytes) -> None:
    """Until the escape key, the end of the run, or the loss of the user's terminal."""
    secrets = set() if run.settings.mask_output is False else run.secrets
    masker, size = StreamMasker(secrets, run.settings.encoding), None
    with _woken_by(run) as woken, _raw_mode(), _handed_over(run):
        # We have answered the queries so far, and the user's terminal must not do so again.
        _show(masker.feed(prompts.QUERY.sub(rb"\1", read_output())))
        while True:
            if size != (size := termios.tcgetwinsize(_KEYBOARD)) and all(size):
                run.output.resize_terminal(*size)
            run.poll()
            is_over = run.result is not None
            _show(masker.feed(read_output()))
            if is_over:
                break
            ready = _readable(_KEYBOARD, woken)
            if not ready:  # What was held back as the possible start of a secret may be a prompt.
                _show(masker.flush())
            if woken in ready:
                native.os.read(woken, 4096)
            if _KEYBOARD in ready and not _pass_keys_on(run, escape):
                break
        _show(masker.flush())


def _pass_keys_on(run: Run, escape: bytes) -> bool:
    """Whether to go on."""
    typed = b""
    with suppress_system_errors():
        typed = native.os.read(_KEYBOARD, 4096)
    keys, found, _ = typed.partition(escape) if escape else (typed, b"", b"")
    if keys:
        run.input.queue(keys)
    return bool(typed) and not found


def _readable(*descriptors: int) -> list[int]:
    """On macOS only ``select`` works on a terminal. Elsewhere ``poll`` also takes high numbers."""
    if sys.platform == "darwin":
        return native.select.select(descriptors, [], [], _TICK)[0]
    poller = native.select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, native.select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(_TICK * 1000)]


def _show(data: bytes) -> None:
    while data:
        with suppress(BlockingIOError):
            data = data[native.os.write(_SCREEN, data) :]
        if data:
            is_writable(_SCREEN, _TICK)


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Every key then goes to the child's terminal, Ctrl-C too."""
    modes = termios.tcgetattr(_KEYBOARD)
    try:
        tty.setraw(_KEYBOARD, termios.TCSADRAIN)
        yield
    finally:
        with suppress(termios.error):  # The terminal may have gone.
            termios.tcsetattr(_KEYBOARD, termios.TCSADRAIN, modes)


@contextmanager
def _handed_over(run: Run) -> Iterator[None]:
    try:
        run.output.hand_terminal_over(True)
        yield
    finally:
        run.output.hand_terminal_over(False)


@contextmanager
def _woken_by(run: Run) -> Iterator[int]:
    """A descriptor that becomes readable when the run has news."""
    ends = os.pipe()
    os.set_blocking(ends[1], False)
    # The supervisor may be calling ``wake`` just as we leave. So the pipe is closed only when the
    # last reference to that function goes, and its number cannot have been reused meanwhile.
    files = native.owned(ends[0], "r"), native.owned(ends[1], "w")

    def wake() -> None:
        files[1].write(b"\0")

    run.listeners.append(wake)
    try:
        yield ends[0]
    finally:
        run.listeners.remove(wake)
