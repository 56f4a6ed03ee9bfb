"""The options of a run: their types, their defaults, and the check of each by itself."""

import codecs
import os
import signal
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from cuprum._command import arguments
from cuprum._command.arguments import Env, Overlay, PathArg
from cuprum._core.state import Reach
from cuprum._options.durations import Duration, nanoseconds, patience
from cuprum._options.streams import File, Keep, Stream, count, flag


class Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Piece: TypeAlias = str | bytes | bytearray | memoryview
Source: TypeAlias = Stream | int | os.PathLike[str] | HasFileno
Destination: TypeAlias = Stream | int | os.PathLike[str] | File | Writable | HasFileno


class _CommonOptions(TypedDict, total=False):
    timeout: Duration
    """Wall time for the whole run. No limit by default; zero or less starts nothing."""
    idle_timeout: Duration
    """End a run that makes no progress for this long."""
    idle_on: Literal["work", "output"]
    """What counts as progress beside output and heartbeats: ``"work"`` (the default) adds CPU time
    and bytes written anywhere in the tree, ``"output"`` adds nothing."""
    grace: Duration
    """From ``stop_signal`` to SIGKILL. 2 seconds by default."""
    drain: Duration
    """How long pipes and background jobs get after the last stage has ended, and a killed process
    to die. 0.5 seconds by default; output cannot extend it."""
    stop_signal: int
    """SIGTERM by default. SIGCONT follows it, so that a stopped process can act on it."""
    check: bool
    """Raise :class:`CommandFailed` for a failing stage (the default). A timeout always raises."""
    fail_fast: bool
    """A failing stage ends the others (the default). ``False`` lets them finish."""
    stdin: Source
    """``DEVNULL`` (the default), ``INHERIT``, a ``Path``, an open file, or ``PIPE`` for
    :meth:`Process.send`."""
    stdout: Destination
    """``CAPTURE`` (the default), ``DEVNULL``, ``INHERIT``, a ``Path``, a :class:`File`, or a
    writable object."""
    stderr: Destination
    """As ``stdout``, or ``STDOUT`` to merge the two in the order written."""
    echo: bool
    """Also copy captured output to ``sys.stdout`` and ``sys.stderr`` as it arrives."""
    on_line: Callable[[str], object] | None
    """Called with each line of either stream, without its ending."""
    max_output: int | None
    """Bytes captured per stream, and characters per line, past which the run is ended with
    :class:`OutputLimitExceeded`. 256 MiB by default; ``None`` lifts it."""
    keep: Keep | None
    """Run on in constant memory, keeping the two ends of each stream."""
    encoding: str
    """For all text, in and out. ``"utf-8"`` by default. Nothing is stripped or translated."""
    errors: str
    """The codec's error handler. ``"replace"`` by default."""
    cwd: PathArg | None
    """The working directory of each command that has none of its own."""
    env: Env | None
    """Laid over the parent's environment. A value of ``None`` removes a name."""
    inherit_env: bool
    """``False`` starts from an empty environment."""
    leftovers: Literal["group", "all", "keep"]
    """What to stop after a run that ended by itself: what is still in a stage's process group (the
    default), daemons too, or nothing. A run that is ended early always loses its whole tree."""
    terminal: bool
    """Give the child the user's terminal, and restore its modes afterwards. The three streams then
    default to ``INHERIT``."""
    pty: bool
    """Give the child a pseudo-terminal, and capture that as stdout."""


class Options(_CommonOptions, total=False):
    input: Piece | Iterable[Piece] | AsyncIterable[Piece] | None
    """Text, bytes, or an iterable of either (async too, on the async calls), fed to the first
    stage with back-pressure."""


class BlockingOptions(_CommonOptions, total=False):
    input: Piece | Iterable[Piece] | None


class Settings:
    """Checked options. The class holds the defaults, and an instance only what was given."""

    timeout: int | None = None
    idle_timeout: int | None = None
    idle_on = "work"
    grace: int | None = 2_000_000_000
    drain: int | None = 500_000_000
    stop_signal = int(signal.SIGTERM)
    check = True
    fail_fast = True
    input: bytes | Iterable[object] | AsyncIterable[object] | None = None
    stdin: object = None
    stdout: object = None
    stderr: object = None
    echo = False
    on_line: Callable[[str], object] | None = None
    max_output: int | None = 256 << 20
    keep: Keep | None = None
    encoding = "utf-8"
    errors = "replace"
    cwd: str | None = None
    env: Overlay = ()
    inherit_env = True
    leftovers = Reach.GROUPS
    terminal = False
    pty = False

    def __init__(self, caller: str, given: Mapping[str, object]) -> None:
        for name, value in given.items():
            if name not in _CHECKS:
                raise TypeError(_unknown(caller, name))
            setattr(self, name, _CHECKS[name](name, value))
        if "idle_on" in given and "idle_timeout" not in given:
            raise ValueError("idle_on means nothing without idle_timeout")
        if self.pty and self.terminal:
            raise ValueError("pty and terminal exclude each other")
        if self.pty and sys.platform == "win32":
            raise ValueError("pty is not available on Windows")
        if self.keep and given.get("max_output") is not None:
            assert self.max_output is not None
            if self.keep.head + self.keep.tail > self.max_output:
                raise ValueError("keep asks for more than max_output allows")
        if self.input is not None:
            self._settle_input(self.input)

    def _settle_input(self, source: object) -> None:
        """Input that is all there is encoded now, so that a mistake in it starts nothing."""
        if isinstance(source, Piece):
            self.input = self.encoder()(source)
        elif isinstance(source, list | tuple):
            self.input = b"".join(map(self.encoder(), source))
        elif not isinstance(source, Iterable | AsyncIterable):
            hint = "; a file goes in stdin" if isinstance(source, os.PathLike) else ""
            given = type(source).__name__
            raise TypeError(f"input must be str, bytes or an iterable of them, not {given}{hint}")

    def encoder(self) -> Callable[[object], bytes]:
        text = codecs.getincrementalencoder(self.encoding)(self.errors)

        def encode(piece: object) -> bytes:
            if isinstance(piece, str):
                return text.encode(piece)
            if isinstance(piece, bytes | bytearray | memoryview):
                return bytes(piece)
            raise TypeError(f"input must be str or bytes, not {type(piece).__name__}")

        return encode

    def decoder(self) -> codecs.IncrementalDecoder:
        return codecs.getincrementaldecoder(self.encoding)(self.errors)


def _unknown(caller: str, name: str) -> str:
    from difflib import get_close_matches

    hints = {
        "shell": "use shell('script') as the command",
        "capture_output": "output is captured by default",
        "text": "a result has both .stdout and .stdout_bytes",
    }
    close = get_close_matches(name, _CHECKS, 1)
    hint = hints.get(name) or (close and f"did you mean {close[0]!r}?")
    return f"{caller}() has no option {name!r}" + (f"; {hint}" if hint else "")


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def signal_number(name: str, value: object) -> int:
    number = int(count(name, value, 1))
    if number not in signal.valid_signals():
        raise ValueError(f"{name} is not a signal: {number}")
    if sys.platform == "win32" and number not in (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK):
        raise ValueError(f"{name} must be SIGTERM, SIGINT or SIGBREAK on Windows")
    return number


def callback(name: str, value: object) -> None:
    from inspect import iscoroutinefunction

    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    if iscoroutinefunction(value):
        raise TypeError(f"{name} is called and not awaited, so it cannot be async")


def _on_line(name: str, value: object) -> object:
    if value is not None:
        callback(name, value)
    return value


def _codec(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be str, not {type(value).__name__}")
    try:
        "".encode(value) if name == "encoding" else codecs.lookup_error(value)
    except LookupError as error:
        raise ValueError(f"{name}: {error}") from None
    return value


def _keep(name: str, value: object) -> object:
    if value is not None and not isinstance(value, Keep):
        raise TypeError(f"{name} must be Keep(head=..., tail=...), not {type(value).__name__}")
    return value


def _stream(name: str, value: object) -> object:
    if value is None:
        raise TypeError(f"{name}=None is ambiguous: say INHERIT or DEVNULL, or leave it out")
    return value


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "timeout": nanoseconds,
    "idle_timeout": nanoseconds,
    "idle_on": lambda name, value: one_of(name, value, ("work", "output")),
    "grace": patience,
    "drain": patience,
    "stop_signal": signal_number,
    "check": flag,
    "fail_fast": flag,
    "input": lambda name, value: value,
    "stdin": _stream,
    "stdout": _stream,
    "stderr": _stream,
    "echo": flag,
    "on_line": _on_line,
    "max_output": lambda name, value: None if value is None else count(name, value),
    "keep": _keep,
    "encoding": _codec,
    "errors": _codec,
    "cwd": arguments.directory,
    "env": arguments.overlay,
    "inherit_env": flag,
    "leftovers": lambda name, value: Reach(one_of(name, value, ("group", "all", "keep"))),
    "terminal": flag,
    "pty": flag,
}
