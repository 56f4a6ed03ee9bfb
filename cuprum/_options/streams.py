"""The values that say where a stream goes and how much of it is kept."""

from enum import Enum
from typing import Final

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._command.frozen import Frozen


class Stream(Enum):
    CAPTURE = "CAPTURE"
    DEVNULL = "DEVNULL"
    INHERIT = "INHERIT"
    PIPE = "PIPE"
    STDOUT = "STDOUT"

    def __repr__(self) -> str:
        return f"cuprum.{self.name}"


CAPTURE: Final = Stream.CAPTURE
DEVNULL: Final = Stream.DEVNULL
INHERIT: Final = Stream.INHERIT
PIPE: Final = Stream.PIPE
STDOUT: Final = Stream.STDOUT


class File(Frozen):
    """A file for ``stdout`` or ``stderr``. An atomic one is replaced only by a successful run."""

    path: str
    append: bool
    atomic: bool

    def __init__(self, path: PathArg, append: bool = False, atomic: bool = False) -> None:
        if flag("append", append) & flag("atomic", atomic):
            raise ValueError("a File cannot be both append and atomic")
        vars(self).update(path=arguments.path("a File's path", path), append=append, atomic=atomic)


class Keep(Frozen):
    """Keep the first ``head`` and the last ``tail`` bytes of each stream, and count the rest."""

    head: int
    tail: int

    def __init__(self, head: int = 0, tail: int = 0) -> None:
        vars(self).update(head=count("head", head), tail=count("tail", tail))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def count(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value
