"""Each operation is written once, as a generator of waits. A driver here blocks or awaits them."""

import signal
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from cuprum._engine.system import Callback
from cuprum._engine.wakeup import AsyncWakeup, Wakeup, in_trio

if TYPE_CHECKING:
    from cuprum._engine.engine import Engine

T = TypeVar("T")
Steps: TypeAlias = Generator[int | None, None, T]
"""Yields the time by which to resume if no wakeup rings. What interrupts a wait is thrown in."""


class Interrupted(KeyboardInterrupt):
    """Like Ctrl-C, but it passes another signal on to the tree."""

    def __init__(self, number: int) -> None:
        self.signal = number


def drive(engine: "Engine", listeners: list[Callback], steps: Steps[T]) -> T:
    wakeup = Wakeup()
    listeners.append(wakeup.notify)
    try:
        until = next(steps)
        while True:
            try:
                engine.wait(wakeup, until)
            except BaseException as interruption:
                until = steps.throw(interruption)
            else:
                until = next(steps)
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        listeners.remove(wakeup.notify)
        steps.close()


async def drive_async(
    engine: "Engine", listeners: list[Callback], steps: Steps[T], *, shielded: bool = False
) -> T:
    """Steps that go on after an interruption are cleaning up, and are shielded from then on.

    A native ``Task.cancel()`` breaks through the shield, and is thrown in like the first.
    """
    wakeup = AsyncWakeup()
    listeners.append(wakeup.notify)
    shield = None
    try:
        until = next(steps)
        while True:
            try:
                if shielded and shield is None and _scopes_exist():
                    import anyio

                    shield = anyio.CancelScope(shield=True).__enter__()
                await engine.wait_async(wakeup, until)
            except GeneratorExit:
                shield = None  # The task is gone, and its scopes with it.
                raise
            except BaseException as interruption:
                shielded = True
                until = steps.throw(interruption)
            else:
                until = next(steps)
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        listeners.remove(wakeup.notify)
        steps.close()
        if shield is not None:
            shield.__exit__(None, None, None)


def guarded(
    work: Steps[T],
    interrupt: Callable[[BaseException], None],
    wind_down: Callable[[], Steps[object]],
) -> Steps[T]:
    """Do ``work``. Whatever interrupts it is raised only once its processes are gone."""
    try:
        return (yield from work)
    except GeneratorExit as closing:
        interrupt(closing)
        raise
    except BaseException as first:
        raised = latest = first
        while True:
            try:
                interrupt(latest)
                yield from wind_down()
                break
            except (GeneratorExit, Exception) as error:
                interrupt(error)
                raise
            except BaseException as again:
                latest = again
                if isinstance(again, KeyboardInterrupt | SystemExit):
                    raised = again
        if raised is first:
            raise
        raise raised from None


def signal_for(interruption: BaseException) -> int | None:
    """The signal that the tree should get in place of its stop signal."""
    if isinstance(interruption, Interrupted):
        return interruption.signal
    if isinstance(interruption, KeyboardInterrupt) or _asyncio_saw_ctrl_c():
        return int(signal.SIGINT)
    return None


def _asyncio_saw_ctrl_c() -> bool:
    """``asyncio.run`` turns Ctrl-C into a plain cancellation, and only its handler remembers.

    Should that private count ever go, the tree gets its usual stop signal.
    """
    if "asyncio" not in sys.modules:
        return False
    handler = getattr(signal.getsignal(signal.SIGINT), "func", None)
    return bool(getattr(getattr(handler, "__self__", None), "_interrupt_count", 0))


def _scopes_exist() -> bool:
    """Plain asyncio has no cancel scopes, and need not wait for anyio to be imported."""
    return "anyio" in sys.modules or in_trio()


async def not_if_cancelled() -> None:
    if _scopes_exist():
        import anyio

        await anyio.lowlevel.checkpoint_if_cancelled()
