"""``Process.interact``: joins the user's terminal to a run's pseudo-terminal. POSIX only."""

import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cuprum._command.secrets import StreamMasker
from cuprum._core import prompts
from cuprum._host import native
from cuprum._host.files import is_writable, ready_among
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback, PipeWakeup
from cuprum._run.run import Run

_KEYBOARD, _SCREEN = 0, 1
"""The descriptors of this program's stdin and stdout."""
# We check the window's size after at most this many seconds. SIGWINCH would tell us at once, but
# signal handlers belong to the user's program, and can be set only from the main thread.
_TICK = 0.1


def interact(run: Run, read_output: Callable[[], bytes], escape: bytes) -> None:
    """Pass keys to the child, and its output to the screen.

    Return when the escape key is pressed, the run ends, or the user's terminal goes away.
    """
    secrets = set() if run.settings.mask_output is False else run.secrets
    masker, size = StreamMasker(secrets, run.settings.encoding), None
    woken = PipeWakeup()
    with _raw_mode(), _handed_over(run, woken.notify):
        # A program can send queries to its terminal, such as where the cursor is. We have answered
        # those in the output so far, so we remove them, or the user's terminal would answer again.
        _show(masker.feed(prompts.QUERY.sub(rb"\1", read_output())))
        while True:
            if size != (size := termios.tcgetwinsize(_KEYBOARD)) and all(size):
                run.output.resize_terminal(*size)
            run.poll()
            # We check for the end before we read, so that the last read gets all remaining output.
            is_over = run.result is not None
            _show(masker.feed(read_output()))
            if is_over:
                break
            ready = ready_among([_KEYBOARD, woken.fileno()], _TICK)
            # The masker holds back text that could be the start of a secret. If nothing follows for
            # a whole tick, that text may be the end of a prompt, which the user has to see.
            if not ready:
                _show(masker.flush())
            woken.clear()
            if _KEYBOARD in ready and not _pass_keys_on(run, escape):
                break
        _show(masker.flush())


def _pass_keys_on(run: Run, escape: bytes) -> bool:
    """Send the child what the user has typed. Return False at the escape key or at end of file."""
    typed = b""
    with suppress_system_errors():
        typed = native.os.read(_KEYBOARD, 4096)
    keys, found, _ = typed.partition(escape) if escape else (typed, b"", b"")
    if keys:
        run.input.queue(keys)
    return bool(typed) and not found


def _show(data: bytes) -> None:
    while data:
        with suppress(BlockingIOError):
            data = data[native.os.write(_SCREEN, data) :]
        if data:
            is_writable(_SCREEN, _TICK)


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Put the user's terminal in raw mode, so that every key goes to the child, even Ctrl-C."""
    modes = termios.tcgetattr(_KEYBOARD)
    try:
        tty.setraw(_KEYBOARD, termios.TCSADRAIN)
        yield
    finally:
        with suppress(termios.error):  # The terminal may have gone.
            termios.tcsetattr(_KEYBOARD, termios.TCSADRAIN, modes)


@contextmanager
def _handed_over(run: Run, wake: Callback) -> Iterator[None]:
    """Leave the child's terminal queries to the user's terminal, and ``wake`` at the run's news."""
    run.listeners.append(wake)
    try:
        run.output.hand_terminal_over(True)
        yield
    finally:
        run.listeners.remove(wake)
        run.output.hand_terminal_over(False)
