"""The POSIX System."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Query, SearchResult
from cuprum._system.directories import check_cwd
from cuprum._system.ports import is_listening
from cuprum._system.posix import programs
from cuprum._system.posix.descriptors import Descriptors
from cuprum._system.posix.exits import ExitWatch
from cuprum._system.posix.growth import Growth
from cuprum._system.posix.lifeline import Lifelines
from cuprum._system.posix.pipes import Pipes
from cuprum._system.posix.poller import new_poller
from cuprum._system.posix.tree import PosixTree, Shared


class PosixSystem:
    now = staticmethod(time.monotonic_ns)
    locate = staticmethod(programs.locate)
    is_listening = staticmethod(is_listening)

    def __init__(self) -> None:
        self._descriptors = Descriptors()
        self._growth = Growth()
        self._pipes = Pipes(self._descriptors, self._growth)
        self._lifelines = Lifelines(self._descriptors)
        self._is_open = False
        self.pipe = self._pipes.pipe
        self.stock_up = self._pipes.stock_up
        self.pty = self._pipes.pty
        self.read = self._pipes.read
        self.write = self._pipes.write
        self.close_end = self._pipes.close

    def open(self) -> None:
        self._poller = new_poller(self._descriptors)
        self._exits = ExitWatch(self._descriptors, self._poller)
        self._shared = Shared(self._descriptors, self._exits, self._lifelines, self._growth)
        self.poll = self._exits.poll
        self.wake = self._poller.wake
        self.watch = self._poller.watch
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        self._lifelines.close()
        self._pipes.close_spares()
        self._poller.close()

    def forget(self) -> None:
        if self._is_open:
            with suppress(OSError):  # A kqueue is not inherited, so it is closed already.
                self.close()
        self._descriptors.close_all()

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        check_cwd(stage.cwd)
        if thoroughly:
            programs.check_executable(stage, program)

    def new_tree(self, plan: Plan) -> PosixTree:
        return PosixTree(plan, self._shared)

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        from cuprum._system.posix.search import search_processes

        return search_processes(queries)

    def inherited(self, stream: int) -> int | None:
        try:
            return stream if os.get_inheritable(stream) else None
        except OSError:
            return None

    def unwatch(self, end: int) -> None:
        self._poller.unwatch(end)
        self._exits.expect_exit()
