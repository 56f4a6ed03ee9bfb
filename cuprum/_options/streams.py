"""The values that say where a stream goes and how much of it is kept."""

from dataclasses import dataclass
from enum import Enum
from typing import Final

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._options.checks import count, flag


class Stream(Enum):
    """The named places that a stream can go to."""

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


@dataclass(frozen=True)
class File:
    """A file for ``stdout`` or ``stderr``. An atomic one is replaced only by a successful run."""

    path: str
    append: bool
    atomic: bool

    def __init__(self, path: PathArg, append: bool = False, atomic: bool = False) -> None:
        if flag("append", append) & flag("atomic", atomic):
            raise ValueError("a File cannot be both append and atomic")
        vars(self).update(path=arguments.path("a File's path", path), append=append, atomic=atomic)


@dataclass(frozen=True)
class Keep:
    """Keep the first ``head`` and the last ``tail`` bytes of each stream, and count the rest."""

    head: int = 0
    tail: int = 0

    def __post_init__(self) -> None:
        count("head", self.head)
        count("tail", self.tail)
