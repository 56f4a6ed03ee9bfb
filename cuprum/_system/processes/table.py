"""The ``ProcessTable`` protocol: the questions that we ask about the machine's processes."""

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
    """The part that counts towards a memory limit, which leaves out the clean pages of files."""


class ProcessTable(Protocol):
    """The machine's processes. Any thread may ask, and any process may end while we do.

    Where a method has a body here, that is the answer for a system that cannot tell.
    """

    resolution: float
    """How many seconds earlier than the truth an entry's ``started`` may be."""
    counts_reaped: bool
    """Whether the CPU time of a child that has been waited for is added to its parent's."""

    keeps_session_ids: bool
    """Whether the id of a reaped process stays in use for as long as its session has members."""

    def now(self) -> float:
        """The present time in seconds, on the clock of ``Entry.started``."""

    def calibrate(self, child: int, moment: float) -> float:
        """Correct our clock if the system's has been set, going by a child's start time.

        ``moment`` is what ``now`` returned just before that child was spawned. Return what it
        should have been.
        """
        return moment

    def pids(self, since: float | None = None, skip: Identities = frozenset()) -> list[int]:
        """List the pids of the machine's processes. Raise OSError if the list cannot be trusted.

        To save work, it may leave out processes that started before ``since``, and those in
        ``skip``.
        """

    def entry(self, pid: int) -> Entry | None:
        """Read one process. Return None if it is gone, or hidden from us."""

    def predates(self, entry: Entry, moment: float) -> bool:
        """True if the process is sure to have started before ``moment``. Always False for 0."""

    def marks(self, pid: int) -> list[str]:
        """The ids of the runs that the process descends from, as its environment lists them.

        Nothing else of its environment is kept.
        """

    def hides_marks(self, pid: int) -> bool:
        """True if the process is alive, and we may not read its environment."""

    def could_descend_from_us(self, pid: int) -> bool:
        """False if the process lacks something that all our descendants inherit, such as our
        user."""

    def work(self, pid: int) -> Work:
        """The CPU time that the process has used, and the bytes that it has written.

        Where the system counts them, that includes the children that it has reaped, such as a
        build's compilers.
        """

    def traffic(self, pids: Iterable[int]) -> Traffic:
        """Figures that change when data moves on these processes' sockets. Empty if none is
        seen."""
        return frozenset()

    def can_write_to(self, pid: int, files: set[tuple[int, int]]) -> bool | None:
        """Whether the process has one of these files open for writing, or None if we cannot tell.

        Each file is given as its device and its inode.
        """

    def counters(self, pid: int) -> Counters:
        """The process's CPU time, page faults and resident memory, with 0 for what is not known."""

    def peak(self, pid: int) -> int:
        """The most bytes that the process has had resident since its ``exec``, or 0 if not
        known."""
        return 0

    def unbacked(self, pid: int) -> int | None:
        """The process's resident bytes that no file on disk backs: anonymous and shared memory.

        Return None if they cannot be told from the rest.
        """
        return None

    def share(self, pid: int) -> Share | None:
        """The process's share of memory, or None if not known. This is slow for a large process."""
        return None

    def argv(self, pid: int) -> tuple[str, ...]: ...

    def waiting_for(self, pid: int, stdin: int | None) -> str | None:
        """What the process is blocked on, in the words of ``ProcessInfo.waiting_for``.

        ``stdin`` is a descriptor of ours for the run's input, by which we recognise a read of it.
        """
        return None

    def activities(self, stages: Sequence[int], stdin: int) -> Sequence[Activity]:
        """What these processes and their descendants are doing. Empty if that cannot be seen."""
        return ()

    def children(self, pid: int, thread: int | None = None) -> list[int] | None:
        """The pids of the children of a process, or of one of its threads.

        Return None if the system keeps no such lists. ``children_by_parent`` works there too.
        """
        return None


def children_by_parent(table: ProcessTable) -> dict[int, list[int]]:
    """Map each pid to its children's pids, the slow way: by asking every process for its parent."""
    children = defaultdict(list)
    for entry in filter(None, map(table.entry, table.pids())):
        children[entry.parent].append(entry.pid)
    return children
