"""The questions that we ask about processes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from cuprum._core.idle import Traffic, Work
from cuprum._core.membership import Entry
from cuprum._core.prompts import Activity
from cuprum._core.usage import Counters

Identities: TypeAlias = frozenset[tuple[int, float]]
"""Pids with their start times, which tell a process from a later one with the same pid."""


class Share(NamedTuple):
    """A process's resident bytes, with each shared page split among those who hold it."""

    resident: int
    charged: int
    """Without the clean pages of files."""


class ProcessTable(Protocol):
    """The host's processes. Any thread may ask."""

    resolution: float
    """How much earlier than the truth an entry's ``started`` may be."""
    counts_reaped: bool
    """Whether the CPU time of a child that has been waited for is added to its parent's."""

    keeps_session_ids: bool
    """Whether the id of a reaped process stays in use for as long as its session has members."""

    def now(self) -> float:
        """On the clock of ``Entry.started``."""

    def calibrate(self, child: int, moment: float) -> float:
        """Check ``now`` against a child that was spawned just after that ``moment``, and return the
        moment as it should have been."""

    def pids(self, since: float | None = None, but: Identities = frozenset()) -> list[int]:
        """It may leave out those that predate ``since``, and those in ``but``. It raises if it
        cannot be trusted."""

    def entry(self, pid: int) -> Entry | None:
        """None if it is gone, or hidden from us."""

    def predates(self, entry: Entry, moment: float) -> bool:
        """Whether it is sure to have started before ``moment``. That is never so for 0."""

    def marks(self, pid: int) -> list[str]:
        """The runs that it descends from. Nothing else of its environment is kept."""

    def hides_marks(self, pid: int) -> bool:
        """Whether it is alive, and we are refused its environment."""

    def could_descend_from_us(self, pid: int) -> bool:
        """False if it lacks something that all our descendants inherit, such as our user."""

    def work(self, pid: int) -> Work:
        """Its totals, with those of the children that it has reaped, such as a build's
        compilers."""

    def traffic(self, pids: Iterable[int]) -> Traffic:
        """Empty if nothing can be seen of their sockets."""

    def can_write_to(self, pid: int, files: set[tuple[int, int]]) -> bool | None:
        """Whether it has one of those devices and inodes open to write. None if that is unknown."""

    def counters(self, pid: int) -> Counters:
        """Zeros for what cannot be read."""

    def peak(self, pid: int) -> int:
        """The most that it has had resident since its ``exec``, or 0 if that is not known."""

    def unbacked(self, pid: int) -> int | None:
        """Its resident bytes that no file on disk backs, which are its anonymous and its shared
        memory. None if they cannot be told from the rest."""

    def share(self, pid: int) -> Share | None:
        """This is slow for a large process. None if it is not known."""

    def argv(self, pid: int) -> tuple[str, ...]: ...

    def waiting_for(self, pid: int, stdin: int | None) -> str | None:
        """As in ``ProcessInfo``. ``stdin`` is a descriptor of ours for the run's input."""

    def activities(self, stages: Sequence[int], stdin: int) -> Sequence[Activity]:
        """What these processes and their descendants are doing. Empty if that cannot be seen."""

    def children(self, pid: int, thread: int | None = None) -> list[int] | None:
        """Those of the process, or of one thread of it. None if the system keeps no such list."""


def children_by_parent(table: ProcessTable) -> dict[int, list[int]]:
    """The slow way, which asks every process for its parent."""
    children = defaultdict(list)
    for entry in filter(None, map(table.entry, table.pids())):
        children[entry.parent].append(entry.pid)
    return children
