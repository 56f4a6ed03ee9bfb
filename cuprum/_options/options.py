"""The options of a run. Each is declared once, with its type, default, check and description.

Type checkers read the types, ``Settings`` reads the defaults and checks, and the manual prints the
descriptions. A default is written in the form that the option's check returns, so a duration's
default is in integer nanoseconds.
"""

import os
import signal
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from inspect import cleandoc
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias, TypedDict

from cuprum._command import arguments, attributes
from cuprum._command.arguments import Env, PathArg
from cuprum._command.attributes import Account
from cuprum._command.secrets import Secret
from cuprum._command.via import Via, checked_via
from cuprum._core.state import CleanupScope
from cuprum._options import checks
from cuprum._options.checks import Duration, nanoseconds, non_negative
from cuprum._options.values import (
    File,
    Keep,
    Limits,
    Line,
    Pty,
    Retry,
    Stream,
    keep_ends,
    pty_modes,
    resource_limits,
)


class Writable(Protocol):
    """Anything that output can be written to."""

    def write(self, data: Any, /) -> object: ...


class HasFileno(Protocol):
    """Anything that stands for a descriptor."""

    def fileno(self) -> int: ...


class AsyncReadable(Protocol):
    """An async file or stream, or an upload."""

    async def read(self, size: int, /) -> str | bytes: ...


class SendStream(Protocol):
    """One of anyio's streams, or a channel."""

    async def send(self, data: bytes, /) -> object: ...


class TrioSendStream(Protocol):
    """One of trio's streams."""

    async def send_all(self, data: bytes, /) -> object: ...


IdleOn: TypeAlias = Literal["work", "output"]
StopTarget: TypeAlias = Literal["tree", "stages"]
Piece: TypeAlias = str | bytes | bytearray | memoryview | Secret
Pieces: TypeAlias = Iterable[Piece] | AsyncIterable[Piece] | AsyncReadable
Source: TypeAlias = Stream | int | os.PathLike[str] | HasFileno
Sink: TypeAlias = Writable | SendStream | TrioSendStream | Callable[[bytes], object]
Destination: TypeAlias = Source | File | Sink


class Option(NamedTuple):
    """An option's default, and the check that validates and converts a value that the user gives.

    The check is called with the option's name, for its error message, and the value.
    """

    default: object
    check: Callable[[str, object], object]


class Defaults(TypedDict, total=False):
    """The options that a scope can set as well as a call."""

    timeout: Annotated[Duration, Option(None, nanoseconds)]
    """Wall time for the whole run. No limit by default; zero or less starts nothing."""
    idle_timeout: Annotated[Duration, Option(None, nanoseconds)]
    """End a run that makes no progress for this long."""
    idle_on: Annotated[IdleOn, Option("work", checks.choice_of(IdleOn))]
    """What counts as progress beside output and heartbeats: ``"work"`` (the default) adds CPU time,
    bytes written and socket traffic anywhere in the tree, and ``"output"`` adds nothing."""
    limits: Annotated[Limits | None, Option(None, resource_limits)]
    """The most memory, CPU time and processes that the whole tree may use. Past one, the run is
    ended at once with :class:`LimitExceeded`."""
    grace: Annotated[Duration, Option(2_000_000_000, non_negative)]
    """From ``stop_signal`` to SIGKILL. 2 seconds by default."""
    drain: Annotated[Duration, Option(500_000_000, non_negative)]
    """How long pipes and background jobs get after the last stage has ended, and a killed process
    to die. 0.5 seconds by default; output cannot extend it."""
    echo: Annotated[bool, Option(False, checks.flag)]
    """Also copy captured output to ``sys.stdout`` and ``sys.stderr`` as it arrives."""
    max_output: Annotated[int | None, Option(256 << 20, checks.or_none(checks.count))]
    """Bytes captured per stream, and characters per line, past which the run is ended with
    :class:`OutputLimitExceeded`. 256 MiB by default; ``None`` lifts it."""
    mask_output: Annotated[bool | None, Option(None, checks.or_none(checks.flag))]
    """By default, secrets are masked in what ``echo`` and ``on_line`` get. ``True`` masks them in
    files and sinks too, and ``False`` in none of these. The result stays exact."""
    retry: Annotated[Retry | None, Option(None, checks.none_or_a(Retry))]
    """Run again after a failure or a timeout. ``timeout`` is per attempt, and a budget covers them
    all. It is not for :func:`start` or :func:`detach`."""
    trace: Annotated[bool, Option(False, checks.flag)]
    """Print ``+`` and the command to ``sys.stderr`` before it starts."""
    dry_run: Annotated[bool, Option(False, checks.flag)]
    """Trace, start nothing, touch no file, and return a ``SKIPPED`` result. A command that is
    ``read_only`` runs even so."""
    via: Annotated[Via | None, Option(None, checked_via)]
    """Where each command runs, unless it has a ``via`` of its own. ``None`` is this machine. See
    :doc:`remote`."""


class Options(Defaults, total=False):
    """The options of a run, for a wrapper's ``**options: Unpack[Options]``."""

    stop_signal: Annotated[int, Option(int(signal.SIGTERM), checks.signal_number)]
    """SIGTERM by default. SIGCONT follows it, so that a stopped process can act on it."""
    stop_target: Annotated[StopTarget, Option("tree", checks.choice_of(StopTarget))]
    """Who gets ``stop_signal``: every process (the default), or only the stages' own, so that a
    master can wind its workers down. After ``grace`` the whole tree is killed."""
    spare: Annotated[Iterable[str], Option((), checks.program_names)]
    """Names of programs that a clean-up leaves alone, with their descendants, once they have left
    the stage's session: shared daemons such as ``"sccache"`` or ``"tmux"``."""
    check: Annotated[bool, Option(True, checks.flag)]
    """Raise :class:`CommandFailed` for a failing stage (the default). A timeout always raises."""
    fail_fast: Annotated[bool, Option(True, checks.flag)]
    """A failing stage ends the others (the default). ``False`` lets them finish."""
    input: Annotated[Piece | Pieces | None, Option(None, checks.input_source)]
    """Text, bytes, or an iterable of either, fed to the first stage with back-pressure. The async
    calls also take an async iterable, or an object with an async ``read(size)``."""
    stdin: Annotated[Source, Option(None, checks.stream)]
    """``DEVNULL`` (the default), ``INHERIT``, a ``Path``, a file that has a ``fileno()``, or
    ``PIPE`` for :meth:`Process.send`."""
    stdout: Annotated[Destination | Sequence[Destination], Option(None, checks.stream)]
    """``CAPTURE`` (the default), ``DEVNULL``, ``INHERIT``, a ``Path``, a :class:`File`, a
    writable object, a callable that takes bytes, or a list of several of these. The async calls
    also take an async one: see :doc:`async`."""
    stderr: Annotated[Destination | Sequence[Destination], Option(None, checks.stream)]
    """As ``stdout``, or ``STDOUT`` to merge the two in the order written."""
    on_line: Annotated[
        Callable[[Line], object] | None, Option(None, checks.or_none(checks.awaitable_callback))
    ]
    """Called with each :class:`Line` of either stream, without its ending. The async calls also
    take an async function."""
    label: Annotated[str | None, Option(None, checks.none_or_a(str))]
    """Names the run in its result, messages, log records and spans, and on each echoed line."""
    keep: Annotated[Keep | None, Option(None, keep_ends)]
    """Run on in constant memory, keeping the two ends of each stream."""
    encoding: Annotated[str, Option("utf-8", checks.codec)]
    """For all text, in and out. ``"utf-8"`` by default. Nothing is stripped or translated."""
    errors: Annotated[str, Option("replace", checks.codec)]
    """The codec's error handler. By default, output is decoded with ``"replace"``, and input that
    cannot be encoded is an error."""
    cwd: Annotated[PathArg | None, Option(None, arguments.directory)]
    """The working directory, from which a command's own relative one starts. ``PWD`` names it."""
    env: Annotated[Env | None, Option((), arguments.overlay)]
    """Laid over the parent's environment. A value of ``None`` removes a name."""
    inherit_env: Annotated[bool, Option(True, checks.flag)]
    """``False`` starts from an empty environment."""
    user: Annotated[Account | None, Option(None, attributes.account)]
    """The name or id of the user that each command runs as, unless it names its own. It gets that
    user's groups, and none of ours. POSIX only, as are the next three."""
    group: Annotated[Account | None, Option(None, attributes.account)]
    """The primary group, by name or id."""
    extra_groups: Annotated[Iterable[Account] | None, Option(None, attributes.accounts)]
    """All the supplementary groups."""
    umask: Annotated[int | None, Option(None, attributes.umask)]
    """The permissions that new files do not get, such as ``0o077``."""
    pass_fds: Annotated[Iterable[int] | None, Option(None, attributes.open_descriptors)]
    """Descriptors of ours that stay open, under the same numbers, in each command that lists none
    of its own. POSIX only."""
    leftovers: Annotated[
        Literal["group", "all", "keep"], Option(CleanupScope.HOLDERS, checks.leftovers)
    ]
    """What to stop after a run that ended by itself: its background jobs, daemons too, or nothing.
    By default a job runs on, unless one still holds the run's output after ``drain``: the jobs are
    then stopped, and the run fails. With ``limits`` the default is ``"group"``. A run that is ended
    early loses its whole tree."""
    terminal: Annotated[bool, Option(False, checks.flag)]
    """Give the child the user's terminal, and restore its modes afterwards. The three streams then
    default to ``INHERIT``."""
    pty: Annotated[bool | Pty, Option(None, pty_modes)]
    """Give the child a pseudo-terminal, and capture that as stdout. A :class:`Pty` sets its size
    and modes."""


OPTIONS: dict[str, Option] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items()
}
"""The default and the check of every option, by name, collected from the annotations above."""


def with_option_names(docstring: str | None) -> str:
    """Add the names of all the options to a function's docstring, for ``help``."""
    names = [f"``{name}``" for name in OPTIONS]
    rows = ",\n".join(", ".join(names[at : at + 6]) for at in range(0, len(names), 6))
    return f"{cleandoc(docstring or '')}\n\nIt takes these :ref:`options <options>`:\n{rows}."
