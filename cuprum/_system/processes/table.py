"""The questions that we ask about processes."""

from collections import defaultdict
from typing import NamedTuple, Protocol

from cuprum._core.idle import Work

LONGEST_NAME = 15  # Linux cuts a process's name short, and the BSDs a little later.


class Entry(NamedTuple):
    """One process. ``pid`` and ``started`` together tell it from a later holder of its pid."""

    pid: int
    parent: int
    group: int
    session: int
    started: float
    """Seconds, on the clock of its table."""
    zombie: bool
    name: str


class ProcessTable(Protocol):
    """The host's processes. It holds no state, so any thread may ask."""

    resolution: float
    """How much earlier than the truth an entry's ``started`` may be."""

    def now(self) -> float: ...

    def pids(self) -> list[int]:
        """It raises if the listing cannot be trusted."""

    def entry(self, pid: int) -> Entry | None:
        """None if it is gone, or hidden from us."""

    def predates(self, entry: Entry, moment: float) -> bool:
        """Whether it is sure to have started before that reading of ``now``. None has before 0."""

    def marks(self, pid: int) -> list[str]:
        """The runs that it descends from. Nothing else of its environment is kept."""

    def work(self, pid: int) -> Work:
        """Its totals, with those of the children that it has reaped, such as a build's
        compilers."""

    def may_write_to(self, pid: int, file: tuple[int, int], is_regular: bool) -> bool:
        """Whether it has that device and inode open. True if that cannot be told."""

    def children(self, pid: int, thread: int | None = None) -> list[int] | None:
        """Those of the process, or of one thread of it. None if the system keeps no such list."""


def children_by_parent(table: ProcessTable) -> dict[int, list[int]]:
    """The slow way, which asks every process for its parent."""
    children = defaultdict(list)
    for entry in filter(None, map(table.entry, table.pids())):
        children[entry.parent].append(entry.pid)
    return children
