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
    """The longest that the whole run may take, in seconds or as a ``timedelta``. After that, cuprum
    stops the run and raises :class:`TimeoutExpired`. There is no limit by default. With zero or
    less, nothing is started."""
    idle_timeout: Annotated[Duration, Option(None, nanoseconds)]
    """Stop the run, and raise :class:`TimeoutExpired`, if it makes no progress for this long."""
    idle_on: Annotated[IdleOn, Option("work", checks.choice_of(IdleOn))]
    """What counts as progress for ``idle_timeout``. With ``"output"``, only output and calls of
    :meth:`Process.heartbeat` count. With ``"work"`` (the default), it also counts if any process of
    the run uses CPU time, writes bytes or has traffic on a socket."""
    limits: Annotated[Limits | None, Option(None, resource_limits)]
    """A :class:`Limits` with the most memory, CPU time and processes that the run's whole tree may
    use. If the run goes over a limit, cuprum kills it at once and raises :class:`LimitExceeded`."""
    grace: Annotated[Duration, Option(2_000_000_000, non_negative)]
    """How long processes have to exit after ``stop_signal``, before cuprum kills them with SIGKILL.
    The default is 2 seconds."""
    drain: Annotated[Duration, Option(500_000_000, non_negative)]
    """How long cuprum waits, after the last stage has ended, for the output pipes to close and for
    background jobs to finish. It is also how long cuprum waits for a killed process to disappear.
    The default is 0.5 seconds, and further output does not extend it."""
    echo: Annotated[bool, Option(False, checks.flag)]
    """``True`` also copies the captured output to ``sys.stdout`` and ``sys.stderr`` as it
    arrives."""
    max_output: Annotated[int | None, Option(256 << 20, checks.or_none(checks.count))]
    """The most bytes that cuprum captures from each stream, and the most characters in one line. If
    there are more, it stops the run and raises :class:`OutputLimitExceeded`. The default is 256
    MiB, and ``None`` means no limit."""
    mask_output: Annotated[bool | None, Option(None, checks.or_none(checks.flag))]
    """Where each :class:`Secret` is masked in the command's output. By default, secrets are masked
    for ``echo`` and ``on_line``. ``True`` also masks them for the files, functions and objects that
    you give as ``stdout`` or ``stderr``. ``False`` masks them for none of these. The output in the
    result is never changed."""
    retry: Annotated[Retry | None, Option(None, checks.none_or_a(Retry))]
    """A :class:`Retry`, to run the command again after a failure or a timeout. Each attempt gets
    the whole ``timeout``, whereas a :func:`budget` covers all the attempts together. :func:`start`
    and :func:`detach` do not take this option."""
    trace: Annotated[bool, Option(False, checks.flag)]
    """``True`` prints ``+`` and the command to ``sys.stderr`` before the command starts."""
    dry_run: Annotated[bool, Option(False, checks.flag)]
    """``True`` prints the command as ``trace`` does, but does not start it or touch any file. The
    result has the outcome ``SKIPPED``. A command that was made with ``read_only=True`` still
    runs."""
    via: Annotated[Via | None, Option(None, checked_via)]
    """A :class:`Via` that says where to run each command that has no ``via`` of its own. ``None``
    means this machine. See :doc:`remote`."""


class Options(Defaults, total=False):
    """The type of the options above. If your function passes options on to cuprum, annotate them as
    ``**options: Unpack[Options]``."""

    stop_signal: Annotated[int, Option(int(signal.SIGTERM), checks.signal_number)]
    """The signal with which cuprum asks processes to stop. The default is SIGTERM. cuprum sends
    SIGCONT after it, so that a suspended process can act on it too."""
    stop_target: Annotated[StopTarget, Option("tree", checks.choice_of(StopTarget))]
    """Which processes get ``stop_signal``. With ``"tree"`` (the default), every process of the run
    gets it. With ``"stages"``, only the commands' own processes do, so that a server can shut down
    its workers itself. Either way, the whole tree is killed after ``grace``."""
    spare: Annotated[Iterable[str], Option((), checks.program_names)]
    """The names of shared daemons that cuprum must not stop, such as ``"sccache"`` or ``"tmux"``.
    Such a program is left running, with its descendants, once it has moved out of the command's
    session, as a daemon does."""
    check: Annotated[bool, Option(True, checks.flag)]
    """By default, a stage that fails raises :class:`CommandFailed`. With ``False``, you get the
    result instead. A timeout raises an error either way."""
    fail_fast: Annotated[bool, Option(True, checks.flag)]
    """By default, when one stage of a pipeline fails, cuprum stops the others. ``False`` lets them
    finish."""
    input: Annotated[Piece | Pieces | None, Option(None, checks.input_source)]
    """Text, bytes, or an iterable of either, to write to the first stage's stdin. An iterable is
    read only as fast as the command takes the data. The async calls also take an async iterable, or
    an object with an async ``read(size)``."""
    stdin: Annotated[Source, Option(None, checks.stream)]
    """Where the first stage reads from: ``DEVNULL`` (the default), ``INHERIT``, a ``Path``, or a
    file that has a ``fileno()``. Pass ``PIPE`` if you want to use :meth:`Process.send`."""
    stdout: Annotated[Destination | Sequence[Destination], Option(None, checks.stream)]
    """Where stdout goes: ``CAPTURE`` (the default), ``DEVNULL``, ``INHERIT``, a ``Path``, a
    :class:`File`, an object with a ``write`` method, a function that takes bytes, or a list of
    several of these. In the async calls, the object or function may be async: see :doc:`async`."""
    stderr: Annotated[Destination | Sequence[Destination], Option(None, checks.stream)]
    """Where stderr goes. It takes the same values as ``stdout``, and also ``STDOUT``, which merges
    the two streams in the order in which they were written."""
    on_line: Annotated[
        Callable[[Line], object] | None, Option(None, checks.or_none(checks.awaitable_callback))
    ]
    """A function to call with each :class:`Line` of stdout and stderr, without its line ending. The
    async calls also take an async function."""
    label: Annotated[str | None, Option(None, checks.none_or_a(str))]
    """A name for the run. It appears in the result, in messages, log records and spans, and on each
    line that ``echo`` prints."""
    keep: Annotated[Keep | None, Option(None, keep_ends)]
    """A :class:`Keep`, to capture only the start and the end of each stream. The command can then
    write any amount, and your program's memory does not grow."""
    encoding: Annotated[str, Option("utf-8", checks.codec)]
    """The encoding of all text, both input and output. The default is ``"utf-8"``. cuprum does not
    strip whitespace or translate line endings."""
    errors: Annotated[str, Option("replace", checks.codec)]
    """What to do with text that does not fit the encoding, as for ``bytes.decode``. By default,
    output is decoded with ``"replace"``, and input that cannot be encoded is an error."""
    cwd: Annotated[PathArg | None, Option(None, arguments.directory)]
    """The working directory. cuprum also sets the variable ``PWD`` to it. If a command has a
    relative ``cwd`` of its own, that path starts from here."""
    env: Annotated[Env | None, Option((), arguments.overlay)]
    """Environment variables to add to those of your program, or to change. A value of ``None``
    removes the variable."""
    inherit_env: Annotated[bool, Option(True, checks.flag)]
    """``False`` starts from an empty environment, instead of your program's."""
    user: Annotated[Account | None, Option(None, attributes.account)]
    """The name or id of the user to run each command as, unless the command has a ``user`` of its
    own. The command gets that user's groups, and none of your program's. POSIX only."""
    group: Annotated[Account | None, Option(None, attributes.account)]
    """The name or id of the command's primary group. POSIX only."""
    extra_groups: Annotated[Iterable[Account] | None, Option(None, attributes.accounts)]
    """The complete list of the command's supplementary groups. POSIX only."""
    umask: Annotated[int | None, Option(None, attributes.umask)]
    """The permissions to withhold from the files that the command creates, such as ``0o077``. POSIX
    only."""
    pass_fds: Annotated[Iterable[int] | None, Option(None, attributes.open_descriptors)]
    """File descriptors of your program that stay open in each command, under the same numbers. A
    command that has its own ``pass_fds`` gets those instead. POSIX only."""
    leftovers: Annotated[
        Literal["group", "all", "keep"], Option(CleanupScope.HOLDERS, checks.leftovers)
    ]
    """Which processes to stop if they are still running after the command has finished by itself.
    ``"group"`` stops its background jobs, ``"all"`` also stops its daemons, and ``"keep"`` stops
    nothing.

    By default, background jobs keep running. But if one still has the run's output open after
    ``drain``, cuprum stops the jobs and the run fails. With ``limits``, the default is ``"group"``.
    When a run is ended early, as by a timeout, its whole tree is stopped whatever this option says.
    """
    terminal: Annotated[bool, Option(False, checks.flag)]
    """``True`` lets the command use the user's terminal, as an editor needs to, and restores the
    terminal's settings afterwards. ``stdin``, ``stdout`` and ``stderr`` then default to
    ``INHERIT``."""
    pty: Annotated[bool | Pty, Option(None, pty_modes)]
    """``True`` runs the command on a pseudo-terminal, and captures what it prints there as stdout.
    Pass a :class:`Pty` to choose the terminal's size and settings."""


OPTIONS: dict[str, Option] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items()
}
"""The default and the check of every option, by name, collected from the annotations above."""


def with_option_names(docstring: str | None) -> str:
    """Add the names of all the options to a function's docstring, for ``help``."""
    names = [f"``{name}``" for name in OPTIONS]
    rows = ",\n".join(", ".join(names[at : at + 6]) for at in range(0, len(names), 6))
    return f"{cleandoc(docstring or '')}\n\nIt takes these :ref:`options <options>`:\n{rows}."
