"""The ``System`` of Linux, macOS and the BSDs, put together from the modules beside this one."""

import os
from contextlib import suppress
from functools import partial

from cuprum._engine.plan import Plan, PtyPlan, StagePlan
from cuprum._engine.system import Activities, Exit, Function, ProcessTree
from cuprum._host import native
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import Callback
from cuprum._system import processes
from cuprum._system.directories import check_cwd
from cuprum._system.functions import FunctionThread
from cuprum._system.ports import is_listening
from cuprum._system.posix import pipes, spawn
from cuprum._system.posix.pipes import Pipes
from cuprum._system.posix.records import FileRecord, Records, encoded, file_summary
from cuprum._system.posix.search import search_processes
from cuprum._system.posix.tree import Context, PosixTree
from cuprum._system.processes.table import children_by_parent

_LAST_PID = "/proc/sys/kernel/ns_last_pid"


class _PosixFunction(FunctionThread):
    """A function stage whose input pipe stays open if this program dies.

    The function dies with us. If its pipe closed too, the stage that writes to the pipe would die
    of SIGPIPE before it could clean up.
    """

    def __init__(self, function: Function, pipes: Pipes) -> None:
        super().__init__(function)
        self._pipes = pipes
        self._close_input: Callback | None = None

    def start(self, stdin: int | None, stdout: int | None) -> None:
        if stdin is not None:
            self._close_input = self._pipes.hold_for_function(stdin)
        super().start(stdin, stdout)

    def reap(self) -> Exit | None:
        if (exit := super().reap()) is not None and self._close_input is not None:
            self._close_input()
            self._close_input = None
        return exit


class PosixSystem(Pipes):
    """One supervisor's access to Linux, macOS or a BSD. Its thread makes and closes this object.

    This class has no watcher. Real runs use the subclass in ``watcher/process.py``, which adds one.
    """

    now = staticmethod(native.time.monotonic_ns)
    locate = staticmethod(spawn.locate)
    check_directory = staticmethod(check_cwd)
    is_listening = staticmethod(is_listening)
    search = staticmethod(search_processes)
    has_reader = staticmethod(pipes.has_reader)
    data_file = staticmethod(pipes.data_file)
    path_of = staticmethod(pipes.path_of)
    let_user_open = staticmethod(pipes.let_user_open)

    def __init__(self) -> None:
        super().__init__()
        self._records = Records()
        self._trees: dict[str, PosixTree] = {}
        """The trees of the runs that are not yet over, by their run ids."""
        self._temporaries: set[str] = set()
        self._children: dict[int, list[int]] = {}
        """This and the next attribute are the cache of ``_children_of``."""
        self._children_stale_at = 0
        self._last_pid = self._null
        """See ``Context.last_pid``. Reading the null device gives nothing, which is no pid."""
        with suppress_system_errors():
            self._last_pid = native.owned(native.os.open(_LAST_PID, os.O_RDONLY))
        descriptors = self._null.fileno(), self._last_pid.fileno()
        self._context = Context(*descriptors, self._poller, self._records, self._children_of)
        self.wake = self._poller.wake
        self.watch = self._poller.watch
        self.unwatch = self._poller.unwatch

    def poll(self, timeout: int | None) -> list[Callback]:
        self._held.tidy()
        self.close_unused()
        return self._poller.poll(timeout)

    def set_temporary(self, path: str, exists: bool) -> None:
        if exists:
            self._temporaries.add(path)
            self._records.put(path, encoded(FileRecord(path)), file_summary(path))
        else:
            self._records.remove(path)
            self._temporaries.discard(path)
            # The supervisor sleeps with no timeout while any temporary file exists. If this was
            # the last, it must be told, or it never retires.
            self.wake()

    def has_temporaries(self) -> bool:
        return bool(self._temporaries)

    def close(self) -> None:
        # The file is dropped and not closed, since a caller's thread may be writing a record.
        self._records.file = None
        self._last_pid.close()
        super().close()

    def forget(self, ends: list[int]) -> None:
        """In a forked child, close its copies of the runs' descriptors and of our own."""
        for end in ends:
            with suppress(OSError):
                native.os.close(end)
        self.close()

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        if thoroughly:
            spawn.check_executable(stage, program)

    def new_function(self, function: Function) -> FunctionThread:
        return _PosixFunction(function, self)

    def new_tree(self, plan: Plan, ends: list[int]) -> PosixTree:
        on_close = partial(self._forget_tree, plan.run_id, ends)
        tree = PosixTree(plan, ends, self._context, on_close)
        if plan.outer_run is not None and (outer := self._trees.get(plan.outer_run)):
            tree.outer = outer
            outer.inner.add(tree)
        self._trees[plan.run_id] = tree
        return tree

    def pty(self, plan: PtyPlan, tree: ProcessTree, ends: list[int]) -> tuple[int, int, int]:
        assert isinstance(tree, PosixTree)
        stages = tree.children
        return self.open_pty(plan, ends, lambda: all(s.reaped_at is not None for s in stages))

    def activities(self, tree: ProcessTree, stdin: int) -> Activities:
        assert isinstance(tree, PosixTree)
        stages = [child.pid for child in tree.children if child.reaped_at is None]
        return Activities(processes.machine.activities(stages, stdin))

    def inherited(self, stream: int) -> int | None:
        """Return our standard stream's number, or None if a child could not inherit the stream."""
        with suppress_system_errors():
            return stream if os.get_inheritable(stream) else None
        return None

    def _forget_tree(self, run_id: str, ends: list[int]) -> None:
        self.forget_growth(ends)
        self._trees.pop(run_id, None)

    def _children_of(self, pid: int) -> list[int]:
        """Return the pids of a process's children.

        Where the system keeps no lists of children, every process has to be asked for its parent.
        That is slow, and many runs may time out together. So the answer is reused for as long as it
        took to get, which limits this work to half of the supervisor's time.
        """
        if (children := processes.machine.children(pid)) is not None:
            return children
        if (began := self.now()) >= self._children_stale_at:
            self._children = children_by_parent(processes.machine)
            self._children_stale_at = 2 * self.now() - began
        return self._children.get(pid, [])
