"""``transform`` and ``as_file``, and the list of stages that a run has because of them.

``transform`` makes a stage out of a Python function. ``as_file`` can put a command inside another
command's arguments, so the stages of a run form a tree, which :func:`flatten` turns into a list.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, overload

from cuprum._command.arguments import flag
from cuprum._command.attributes import refuse_on_windows
from cuprum._command.command import (
    Command,
    CommandSpec,
    FileArgument,
    FixedData,
    Pipeline,
    commands_of,
    parts_of,
)
from cuprum._command.display import Verbatim, escape
from cuprum._command.secrets import Secret

Pieces: TypeAlias = Iterable[str | bytes]


@dataclass(frozen=True, repr=False, kw_only=True)
class Transform(Command):
    """A stage that is a function. Its ``argv`` is only a name to show."""

    function: Callable[[Iterator[Any]], Pieces]
    binary: bool = True

    def __call__(self, *args: object, **changes: object) -> NoReturn:
        raise TypeError("a transform has no arguments and no options")

    replace = __call__

    def _shown(self, secrets: frozenset[str]) -> tuple[str, ...]:
        return tuple(map(Verbatim, super()._shown(secrets)))


@overload
def transform(
    function: Callable[[Iterator[str]], Pieces], binary: Literal[False] = False
) -> Command: ...
@overload
def transform(function: Callable[[Iterator[bytes]], Pieces], binary: Literal[True]) -> Command: ...
def transform(function: Callable[[Iterator[Any]], Pieces], binary: bool = False) -> Command:
    """Make a pipeline stage out of a Python function.

    The stage can go anywhere in a pipeline, and runs in a thread of its own. ``function`` is given
    an iterator of lines, with their line endings, and yields text or bytes. With ``binary=True``,
    it is given chunks of bytes instead of lines.

    If the function raises an exception, the run raises that exception. The next stage is stopped
    before it can see the end of its input, so it cannot mistake a part for the whole.
    """
    if isinstance(function, Command | Pipeline):
        raise TypeError("transform needs a function; a command goes in a pipeline as it is, with |")
    if not callable(function) or iscoroutinefunction(function) or isasyncgenfunction(function):
        raise TypeError("transform needs an ordinary function, such as a generator")
    flag("binary", binary)
    name = escape(str(getattr(function, "__name__", type(function).__name__)))
    return Transform(CommandSpec((f"transform({name})",)), function=function, binary=binary)


def as_file(source: str | bytes | Secret | Command | Pipeline) -> FileArgument:
    """Pass data, or a command's output, to a program that expects the path of a file.

    This is like bash's ``<(...)``. It returns an argument that is replaced by a path when the
    command runs, and the file has no name on disk. You can add text to the argument, as in
    ``"file:" + as_file(...)``.

    If you give text, bytes or a :class:`Secret`, the program can open the file more than once, and
    can seek in it. If you give a command or a pipeline, the file is a pipe that carries its stdout.
    Those commands become stages of the run, listed after the main ones, and the run fails if one of
    them fails.
    """
    refuse_on_windows("as_file")
    if isinstance(source, str | bytes | Secret):
        return FileArgument((FixedData(source),))
    if not isinstance(source, Command | Pipeline):
        given = type(source).__name__
        raise TypeError(f"as_file takes text, bytes, a Secret or a command, not {given}")
    return FileArgument((Pipeline(commands_of(source)),))


class Node(NamedTuple):
    """One stage in the list that :func:`flatten` returns, with its links to the other stages."""

    command: Command
    follows: bool
    """Whether its stdin is the output of the stage before it."""
    producers: list[int]
    """For each ``as_file(command)`` in this stage's arguments, in order, the index of the stage
    that writes the file. For a pipeline, that is its last stage."""


def flatten(main: tuple[Command, ...]) -> list[Node]:
    """List the stages of a run: the main pipeline first, and then the commands in ``as_file``."""
    nodes = [Node(command, index > 0, []) for index, command in enumerate(main)]
    for reader in nodes:  # The list grows as we go, so nested substitutions are reached too.
        for word in reader.command.argv:
            for part in parts_of(word) if isinstance(word, FileArgument) else ():
                if isinstance(part, Pipeline):
                    nodes += [Node(each, n > 0, []) for n, each in enumerate(part.commands)]
                    reader.producers.append(len(nodes) - 1)
    return nodes
