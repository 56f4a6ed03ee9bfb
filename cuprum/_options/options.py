"""The options of a run: their types for type checkers, each with its contract."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from cuprum._command.arguments import Env, PathArg
from cuprum._command.attributes import Account
from cuprum._command.secrets import Secret
from cuprum._options.durations import Duration
from cuprum._options.limits import Limits
from cuprum._options.retry import Retry
from cuprum._options.streams import File, Keep, Line, Pty, Stream


class Writable(Protocol):
    """Anything that output can be written to."""

    def write(self, data: Any, /) -> object: ...


class HasFileno(Protocol):
    """Anything that stands for a descriptor."""

    def fileno(self) -> int: ...


Piece: TypeAlias = str | bytes | bytearray | memoryview | Secret
Source: TypeAlias = Stream | int | os.PathLike[str] | HasFileno
Destination: TypeAlias = (
    Stream | int | os.PathLike[str] | File | Writable | HasFileno | Callable[[bytes], object]
)


class Defaults(TypedDict, total=False):
    """Those that a scope can also set."""

    timeout: Duration
    """Wall time for the whole run. No limit by default; zero or less starts nothing."""
    idle_timeout: Duration
    """End a run that makes no progress for this long."""
    idle_on: Literal["work", "output"]
    """What counts as progress beside output and heartbeats: ``"work"`` (the default) adds CPU time
    and bytes written anywhere in the tree, ``"output"`` adds nothing."""
    limits: Limits | None
    """The most memory, CPU time and processes that the whole tree may use. Past one, the run is
    ended at once with :class:`LimitExceeded`."""
    grace: Duration
    """From ``stop_signal`` to SIGKILL. 2 seconds by default."""
    drain: Duration
    """How long pipes and background jobs get after the last stage has ended, and a killed process
    to die. 0.5 seconds by default; output cannot extend it."""
    echo: bool
    """Also copy captured output to ``sys.stdout`` and ``sys.stderr`` as it arrives."""
    max_output: int | None
    """Bytes captured per stream, and characters per line, past which the run is ended with
    :class:`OutputLimitExceeded`. 256 MiB by default; ``None`` lifts it."""
    mask_output: bool | None
    """By default, secrets are masked in what ``echo`` and ``on_line`` get. ``True`` masks them in
    files and sinks too, and ``False`` in none of these. The result stays exact."""
    retry: Retry | None
    """Run again after a failure or a timeout. ``timeout`` is per attempt, and a budget covers them
    all. It is not for :func:`start` or :func:`detach`."""
    trace: bool
    """Print ``+`` and the command to ``sys.stderr`` before it starts."""
    dry_run: bool
    """Trace, start nothing, touch no file, and return a ``SKIPPED`` result. A command that is
    ``read_only`` runs even so."""


class _CommonOptions(Defaults, total=False):
    """Those of every entry point."""

    stop_signal: int
    """SIGTERM by default. SIGCONT follows it, so that a stopped process can act on it."""
    stop_target: Literal["tree", "stages"]
    """Who gets ``stop_signal``: every process (the default), or only the stages' own, so that a
    master can wind its workers down. After ``grace`` the whole tree is killed."""
    spare: Iterable[str]
    """Names of programs that a clean-up leaves alone, with their descendants, once they have left
    the stage's session: shared daemons such as ``"sccache"`` or ``"tmux"``."""
    check: bool
    """Raise :class:`CommandFailed` for a failing stage (the default). A timeout always raises."""
    fail_fast: bool
    """A failing stage ends the others (the default). ``False`` lets them finish."""
    stdin: Source
    """``DEVNULL`` (the default), ``INHERIT``, a ``Path``, an open file, or ``PIPE`` for
    :meth:`Process.send`."""
    stdout: Destination | Sequence[Destination]
    """``CAPTURE`` (the default), ``DEVNULL``, ``INHERIT``, a ``Path``, a :class:`File`, a
    writable object, a callable that takes bytes, or a list of several of these."""
    stderr: Destination | Sequence[Destination]
    """As ``stdout``, or ``STDOUT`` to merge the two in the order written."""
    on_line: Callable[[Line], object] | None
    """Called with each :class:`Line` of either stream, without its ending."""
    label: str | None
    """Names the run in its result, messages, log records and spans, and on each echoed line."""
    keep: Keep | None
    """Run on in constant memory, keeping the two ends of each stream."""
    encoding: str
    """For all text, in and out. ``"utf-8"`` by default. Nothing is stripped or translated."""
    errors: str
    """The codec's error handler. By default, output is decoded with ``"replace"``, and input that
    cannot be encoded is an error."""
    cwd: PathArg | None
    """The working directory, from which a command's own relative one starts. ``PWD`` names it."""
    env: Env | None
    """Laid over the parent's environment. A value of ``None`` removes a name."""
    inherit_env: bool
    """``False`` starts from an empty environment."""
    user: Account | None
    """The name or id of the user that each command runs as, unless it names its own. It gets that
    user's groups, and none of ours. POSIX only, as are the next three."""
    group: Account | None
    """The primary group, by name or id."""
    extra_groups: Iterable[Account] | None
    """All the supplementary groups."""
    umask: int | None
    """The permissions that new files do not get, such as ``0o077``."""
    pass_fds: Iterable[int] | None
    """Descriptors of ours that stay open, under the same numbers, in each command that lists none
    of its own. POSIX only."""
    leftovers: Literal["group", "all", "keep"]
    """What to stop after a run that ended by itself: what is still in a stage's session (the
    default), daemons too, or nothing. A run that is ended early always loses its whole tree."""
    terminal: bool
    """Give the child the user's terminal, and restore its modes afterwards. The three streams then
    default to ``INHERIT``."""
    pty: bool | Pty
    """Give the child a pseudo-terminal, and capture that as stdout. A :class:`Pty` sets its size
    and modes."""


class Options(_CommonOptions, total=False):
    """Those of the async entry points."""

    input: Piece | Iterable[Piece] | AsyncIterable[Piece] | None
    """Text, bytes, or an iterable of either (async too, on the async calls), fed to the first
    stage with back-pressure."""


class BlockingOptions(_CommonOptions, total=False):
    """Those of the blocking entry points."""

    input: Piece | Iterable[Piece] | None
