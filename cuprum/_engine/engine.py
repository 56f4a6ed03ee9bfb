"""What the front ends need of whoever turns the loop: the supervisor, or a simulated world."""

from collections.abc import Awaitable
from typing import Protocol

from cuprum._engine.loop import Loop
from cuprum._engine.system import Callback
from cuprum._engine.wakeup import AsyncWakeup, Wakeup


class Engine(Protocol):
    loop: Loop
    threaded: bool
    """Whether runs go on while nobody waits. If not, the front ends start no threads either."""
    orphaned: bool
    """True in a forked child, whose copy of the engine must not touch the parent's runs."""

    def now(self) -> int: ...

    def post(self, message: Callback) -> None: ...

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        """Until the wakeup rings or the time comes. It may return early."""

    def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> Awaitable[None]: ...
