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
    """A Python stage, for any place in a pipeline. It runs in a thread of its own.

    ``function`` is given an iterator of lines with their endings (of byte chunks, if ``binary``),
    and yields text or bytes. If it raises, the run raises that, and the next stage is stopped
    before it can see the end of its input.
    """
    if isinstance(function, Command | Pipeline):
        raise TypeError("transform needs a function; a command goes in a pipeline as it is, with |")
    if not callable(function) or iscoroutinefunction(function) or isasyncgenfunction(function):
        raise TypeError("transform needs an ordinary function, such as a generator")
    flag("binary", binary)
    name = escape(str(getattr(function, "__name__", type(function).__name__)))
    return Transform(CommandSpec((f"transform({name})",)), function=function, binary=binary)


def as_file(source: str | bytes | Secret | Command | Pipeline) -> FileArgument:
    """An argument that becomes the path of a file with no name on disk, like bash's ``<(...)``.

    Text, bytes or a secret make a file that can be opened again and can seek. A command or pipeline
    makes a pipe that holds its stdout. Those commands are stages of the run, listed after the main
    ones, and their failure is the run's. ``"file:" + as_file(...)`` is an argument too.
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
