"""What the supervisor and the caller's side share of one run.

Each attribute is written by one side alone, which then wakes the other. So neither ever waits for a
lock that the other holds.
"""

import os
import sys
from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.requests import Request
from cuprum._core.state import State
from cuprum._core.usage import Ledger, Reading
from cuprum._engine.buffer import Buffer, Capture
from cuprum._engine.launch import Launch
from cuprum._engine.plan import Plan
from cuprum._engine.system import Callback, Data
from cuprum._host.interrupts import ignoring


class Happening(Enum):
    """The kinds of notice."""

    STARTED = auto()
    SIGNALLED = auto()
    EXITED = auto()


class Notice(NamedTuple):
    """Something that the supervisor did or saw, for the caller's side to tell the observers."""

    what: Happening
    at: int
    stage: int | None
    pid: int
    value: int | None = None
    """The signal, or the return code."""


class Feed:
    """Input on its way from the caller's side to the first stage."""

    def __init__(self) -> None:
        self.pieces: deque[Data] = deque()
        self.queued = 0
        self.ended = False
        """The caller's side has no more to give."""
        # Written by the supervisor
        self.written = 0
        self.idle = True
        """It holds no piece that is partly written, and wants to hear of the next."""
        self.closed = False

    @property
    def has_room(self) -> bool:
        return self.queued - self.written < READ_AHEAD

    @property
    def is_flushed(self) -> bool:
        return not self.pieces and self.idle  # In this order: ``idle`` is cleared before a pop.


class SharedRun:
    """One run, from the first request to the last byte of output."""

    def __init__(self, plan: Plan, state: State, started_at: int, live: bool) -> None:
        self.plan = plan
        self.started_at = started_at
        self.live = live
        self.launch = Launch(plan)
        self.feed = Feed()
        self.buffers = [Buffer() for _ in plan.outputs]

        # Written by the caller's side
        self.requests: list[Request] = []
        self.signals: deque[tuple[int, bool]] = deque()
        """Each with whether it is for the stages' whole process groups."""
        self.host_signal: int | None = None
        """The signal to the host, under ``handle_signals``, for which this run is being ended."""
        self.is_in_main_block = False
        """Whether a block of the main thread will stop it when an exception unwinds that block."""
        self.deferred: tuple[int, Request] | None = None
        """A signal to the host, and the request that its block is to make for it."""
        self.terminal_sizes: deque[tuple[int, int]] = deque()
        self.heartbeat_at = 0
        self.listeners: list[Callback] = []

        # Written by the supervisor, until it sets ``done``
        self.state = state
        self.captures = [Capture(*plan.keep or (None,)) for _ in plan.outputs]
        self.notices: list[Notice] = []
        self.ledger = Ledger()
        self.tree: tuple[Reading, ...] = ()
        """As it was just before a timeout or a limit ended the run."""
        self.fault: BaseException | None = None
        """The first error on our own side."""
        self.crashed = False
        """The supervisor itself failed, so ``state`` stops short of FINISHED."""
        self.left_a_writer = False
        """Set by the caller's side: a process that runs on still has an atomic file open."""
        self.committed = False
        """Set by the caller's side, once the atomic files are in place."""
        self.finished_at = 0
        self.done = False

    def shares_our_group(self) -> bool:
        """Whether the keyboard's signals reach it. A standard call's child may have moved away."""
        tree = self.launch.tree
        if sys.platform != "win32" and self.plan.stages[0].standard and tree and tree.children:
            with ignoring(OSError):
                return os.getpgid(tree.children[0].pid) == os.getpgrp()
        return self.plan.terminal

    def notify(self) -> None:
        """Wake all who wait for this run."""
        for listener in self.listeners.copy():
            listener()
