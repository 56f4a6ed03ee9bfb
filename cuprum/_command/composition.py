"""Stages that are Python functions, and arguments that are the path of another stage's output."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, overload

from cuprum._command.command import Command, FileArgument, Pipeline, commands_of
from cuprum._command.display import Verbatim, escape
from cuprum._command.secrets import Secret, secrets_among

Pieces: TypeAlias = Iterable[str | bytes]


@dataclass(frozen=True, repr=False, kw_only=True)
class Transform(Command):
    """A stage that is a function. Its ``argv`` is only a name to show."""

    _function: Callable[[Iterator[Any]], Pieces]
    _binary: bool = True

    def __call__(self, *args: object, **changes: object) -> NoReturn:
        raise TypeError("a transform has no arguments and no options")

    replace = __call__

    def _shown(self, secrets: frozenset[str]) -> tuple[str, ...]:
        return tuple(map(Verbatim, super()._shown(secrets)))


@dataclass(frozen=True)
class _Data:
    """The function of a stage that supplies fixed data."""

    data: str | bytes | Secret

    def __call__(self, _: object) -> list[Any]:
        return [self.data]


class DataSource(Transform):
    """What ``as_file`` makes of data. The engine has it as a stage, but no result lists it."""

    @property
    def _secrets(self) -> frozenset[str]:
        return secrets_among(vars(self._function).values())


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
    if not callable(function) or iscoroutinefunction(function) or isasyncgenfunction(function):
        raise TypeError("transform needs an ordinary function, such as a generator")
    if not isinstance(binary, bool):
        raise TypeError(f"binary must be True or False, not {type(binary).__name__}")
    name = escape(str(getattr(function, "__name__", type(function).__name__)))
    return Transform((f"transform({name})",), _function=function, _binary=binary)


def as_file(source: str | bytes | Secret | Command | Pipeline) -> FileArgument:
    """An argument that becomes the path of a pipe, as ``<(...)`` does in bash.

    The pipe holds ``source`` itself, or the stdout of a command or pipeline. Those commands are
    stages of the run, listed after the main ones, and their failure is the run's.
    """
    if sys.platform == "win32":
        raise ValueError("as_file is not available on Windows")
    if isinstance(source, str | bytes | Secret):
        return FileArgument((DataSource(("data",), _function=_Data(source)),))
    if not isinstance(source, Command | Pipeline):
        given = type(source).__name__
        raise TypeError(f"as_file takes text, bytes, a Secret or a command, not {given}")
    return FileArgument(commands_of(source))


class Node(NamedTuple):
    """A stage's place in the tree of a run."""

    command: Command
    follows: bool
    """Whether its stdin is the output of the stage before it."""
    files: dict[int, int]
    """For each argument that is a file, the stage whose output that is."""


def flatten(main: tuple[Command, ...]) -> list[Node]:
    """The main pipeline, then the substituted commands, and last of all the fixed data."""
    nodes: list[Node] = []
    commands: deque[tuple[Node, int, FileArgument]] = deque()
    data: deque[tuple[Node, int, FileArgument]] = deque()

    def add(pipeline: tuple[Command, ...]) -> None:
        for index, command in enumerate(pipeline):
            nodes.append(Node(command, index > 0, {}))
            for place, word in enumerate(command._argv):
                if type(word) is FileArgument:
                    is_data = isinstance(word._commands[0], DataSource)
                    (data if is_data else commands).append((nodes[-1], place, word))

    add(main)
    while commands or data:
        reader, place, argument = (commands or data).popleft()
        add(argument._commands)
        reader.files[place] = len(nodes) - 1
    return nodes
