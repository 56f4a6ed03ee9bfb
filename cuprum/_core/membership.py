"""Decides which processes belong to a run, from a listing of the machine's processes.

We signal only what this module names, so a mistake here would hit a stranger. No single test finds
every process of a run, so a process is ours if any of these holds:

- It is in the session of one of the stages. A daemon leaves that session with ``setsid``.
- Its environment has the run's mark. A program can clear its environment, or hide it.
- It descends from a process that is ours. That link is lost when its parent exits.
- An earlier search found it, and its start time shows that it is still the same process.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cuprum._core.state import CleanupScope
from cuprum._core.usage import Counters

UNKNOWN = -1
"""In place of a group or a session that the system will not tell us."""
LONGEST_NAME = 15  # Linux cuts a process's name short, and the BSDs a little later.


class Entry(NamedTuple):
    """One process in a listing.

    Pids are reused, so it takes ``pid`` and ``started`` together to identify a process.
    """

    pid: int
    parent: int
    group: int
    session: int
    started: float
    """When the process started, in seconds, on the clock of the process table that listed it."""
    zombie: bool
    name: str
    counters: Counters | None = None
    """What the process has used. None if the process table needs a separate call to find that
    out."""
    is_fork: bool = False
    """True if the process is known not to have called ``exec`` since it was forked."""


class Leader(NamedTuple):
    """What we know of a stage. Unless it shares our terminal, it leads a session and a group."""

    pid: int
    leads_session: bool
    reaped_at: float | None = None
    """When the stage was reaped, on the same clock as ``Entry.started``. None until then."""
    lingers: bool = True
    """Whether its session may have had other members when it was reaped."""


class RunIdentity(NamedTuple):
    """All that tells one run's processes from the rest."""

    mark: str
    stages: Sequence[Leader]
    known: Mapping[int, float]
    """The pids that earlier searches have found, with their start times."""
    adopted: Sequence[Leader] = ()
    """For a shell session, the stages of finished scripts, whose jobs it has taken over."""
    nested_marks: Sequence[str] = ()
    """The marks of nested runs that still stop their own processes. If we stopped those too, they
    would be signalled twice."""
    shared_group: int | None = None
    """Our own process group, if the stages have stayed in it."""
    shared_session: int | None = None
    """The session of that group, if we know it. The watcher, which cleans up if the user's program
    dies, has a session of its own. It can learn this one only from a member of the group."""
    spare: Sequence[str] = ()
    """The names of daemons that are to be left alone."""


class Listing:
    """The machine's processes at one moment, indexed so that many runs can share it."""

    def __init__(self, processes: Iterable[tuple[Entry, Sequence[str]]], resolution: float) -> None:
        """Each process comes with its marks. A start time may be up to ``resolution`` too early."""
        self.entries: dict[int, Entry] = {}
        self.resolution = resolution
        self.by_parent: dict[int, list[int]] = defaultdict(list)
        self.by_session: dict[int, list[int]] = defaultdict(list)
        self.by_mark: dict[str, list[int]] = defaultdict(list)
        self.unmarked: list[Entry] = []
        for entry, marks in processes:
            self.entries[entry.pid] = entry
            self.by_parent[entry.parent].append(entry.pid)
            self.by_session[entry.session].append(entry.pid)
            for mark in marks:
                self.by_mark[mark].append(entry.pid)
            if not marks and not entry.zombie:
                self.unmarked.append(entry)

    def with_descendants(self, pids: Iterable[int]) -> set[int]:
        return {pid for pid, _ in walk_tree(pids, lambda pid: self.by_parent.get(pid, ()))}

    def parents_first(self, pids: Collection[int]) -> list[Entry]:
        """Return the entries of ``pids`` and of their descendants, with parents before children."""
        roots = [pid for pid in pids if self.entries[pid].parent not in pids]
        walk = walk_tree(roots, lambda pid: self.by_parent.get(pid, ()))
        return [self.entries[pid] for pid, _ in walk]


class Members(NamedTuple):
    """The processes of one run in a listing."""

    pids: set[int]
    """The pids of all of them, including zombies and the processes of nested runs."""
    stage_by_group: dict[int, int]
    """For each stage whose group id is known to be still ours, the stage's index."""


def members_of(run: RunIdentity, listing: Listing) -> Members:
    """Find a run's processes in a listing, by the four tests at the top of this file."""
    entries = listing.entries
    ours = set(listing.by_mark.get(run.mark, ()))
    ours.update(p for p, at in run.known.items() if p in entries and entries[p].started == at)
    stage_by_group = {}
    for index, leader in enumerate([*run.stages, *run.adopted]):
        if leader.reaped_at is None and leader.pid in entries:
            ours.add(leader.pid)
        if leader.leads_session and _session_is_ours(leader, ours, listing):
            ours.update(listing.by_session.get(leader.pid, ()))
            if index < len(run.stages):
                stage_by_group[leader.pid] = index
    return Members(listing.with_descendants(ours), stage_by_group)


def _session_is_ours(leader: Leader, ours: set[int], listing: Listing) -> bool:
    """Whether the session whose id is this stage's pid is still the stage's own.

    Once a stage is reaped and its session is empty, that id can go to a stranger. So after the
    reaping, the session is ours only if it has a member that we know, or one that is older than the
    reaping. Start times are too coarse to settle a near tie. We then go by whether the session
    still had members at the reaping.
    """
    members = listing.by_session.get(leader.pid, ())
    if leader.reaped_at is None or any(pid in ours for pid in members):
        return True
    latest = leader.reaped_at - (0 if leader.lingers else listing.resolution)
    return leader.pid not in members and any(listing.entries[p].started <= latest for p in members)


def without_nested_runs(run: RunIdentity, listing: Listing, members: Members) -> list[Entry]:
    """Return the members that no nested run is looking after, in the order of their pids."""
    nested = [pid for mark in run.nested_marks for pid in listing.by_mark.get(mark, ())]
    return [listing.entries[pid] for pid in sorted(members.pids - listing.with_descendants(nested))]


def within_scope(
    run: RunIdentity, members: Members, entries: Sequence[Entry], scope: CleanupScope
) -> list[Entry]:
    """The live processes among ``entries`` that the scope covers.

    A job may have a process group of its own, as under ``timeout`` or ``set -m``. Only leaving the
    session makes it a daemon, which the scope of groups leaves out.
    """
    if scope is CleanupScope.GROUPS:
        sessions = {*members.stage_by_group, *_shared_sessions(run, entries)}
        if run.shared_group is None and any(stage.lingers for stage in run.stages):
            # OpenBSD tells us of no session but our own, so a job looks just like a daemon.
            sessions.add(UNKNOWN)
        entries = [entry for entry in entries if entry.session in sessions]
    return [entry for entry in entries if not entry.zombie]


def without_spared(run: RunIdentity, listing: Listing, entries: Sequence[Entry]) -> list[Entry]:
    """Leave out the daemons that the ``spare`` option names, and all that they have started.

    A program counts as a daemon only if it has left the stages' sessions.
    """
    sessions = {*(stage.pid for stage in run.stages), *_shared_sessions(run, entries)}
    named = [e.pid for e in entries if is_spared_name(run, e) and e.session not in sessions]
    spared = listing.with_descendants(named)
    # An orphan of a spared daemon has lost the link to its parent, but is still in the session that
    # the daemon leads.
    led = {listing.entries[pid].session for pid in spared} & spared
    spared = listing.with_descendants(spared.union(*(listing.by_session[pid] for pid in led)))
    return [entry for entry in entries if entry.pid not in spared]


def is_spared_name(run: RunIdentity, entry: Entry) -> bool:
    return _plain_name(entry.name) in map(_plain_name, run.spare)


def _plain_name(name: str) -> str:
    return name.partition(":")[0][:LONGEST_NAME]  # tmux, for one, renames itself "tmux: server".


def _shared_sessions(run: RunIdentity, entries: Iterable[Entry]) -> set[int]:
    """Return the session that the stages share with the user's program, if any, as a set."""
    if run.shared_session is not None:
        return {run.shared_session}
    return {entry.session for entry in entries if entry.group == run.shared_group}


def descendants_of_unsupervised(
    listing: Listing, mark: str, leader: int, child: int | None, known: Mapping[int, float]
) -> list[Entry]:
    """The live tree of a ``Popen`` child, which belongs to no run. Parents come first.

    ``leader`` is the pid that the child had, and ``child`` is the same unless it has been reaped.
    """
    ours = set(listing.by_mark.get(mark, ()))
    ours.update(p for p, e in listing.entries.items() if p == child or known.get(p) == e.started)
    # Once the leader is reaped, only a member that we know shows that the session is still its own.
    if not ours.isdisjoint(session := listing.by_session.get(leader, ())):
        ours.update(session)
    return [e for e in listing.parents_first(listing.with_descendants(ours)) if not e.zombie]


def walk_tree(
    roots: Iterable[int], children_of: Callable[[int], Iterable[int]]
) -> Iterator[tuple[int, int | None]]:
    """Each root and each descendant, breadth first, with its parent. A root's parent is None.

    A process's children are asked for only after it has been yielded. Each pid comes once, since
    pids that are reused while we read can make the links look like a cycle.
    """
    parents: dict[int, int | None] = dict.fromkeys(roots)
    waiting = deque(parents)
    while waiting:
        pid = waiting.popleft()
        yield pid, parents[pid]
        for child in children_of(pid):
            if child not in parents:
                parents[child] = pid
                waiting.append(child)
