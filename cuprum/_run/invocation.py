"""What every entry point waits for: one run, or several under ``retry``, or none in a dry run."""

from abc import ABC, abstractmethod

from cuprum._engine.supervisor import Engine
from cuprum._host.threads import Callback
from cuprum._io.input import Feeder
from cuprum._results.messages import RunView
from cuprum._results.result import Result
from cuprum._run.waiting import Steps


class Invocation(ABC):
    """One call of ``run``, or one target of a batch. Nothing in it blocks."""

    engine: Engine
    listeners: list[Callback]
    result: Result | None = None
    async_feeder: Feeder | None = None
    """If its input is an async iterable, what has to be run in a task."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def poll(self) -> int | None:
        """Do what is due, and say when to come back if nothing wakes us."""

    @abstractmethod
    def interrupt(self, interruption: BaseException) -> None: ...

    # The rest has something to do only where there are processes.

    def error(self) -> BaseException | None:
        """What the call should raise, once it has its result."""
        return None

    def stop(self) -> None:  # noqa: B027
        """From any thread: nobody has any more use for it."""

    def until_stopped(self) -> Steps[None]:
        yield from ()

    def conclude_later(self) -> None:  # noqa: B027
        """Nobody is going to wait for it."""

    @property
    def view(self) -> RunView | None:
        """What is known of the latest attempt. A dry run has none."""
        return None

    @property
    def has_spawned(self) -> bool:
        """Whether all the stages of the latest attempt were started."""
        return (view := self.view) is not None and view.state.stages[-1].pid is not None

    @property
    def holds_descriptors(self) -> bool:
        return self.view is not None and self.result is None

    def from_start_to_result(self) -> Steps[None]:
        self.begin()
        while True:
            again = self.poll()
            if self.result is not None:
                return
            yield again

    def checked_result(self) -> Result:
        if (error := self.error()) is not None:
            raise error
        assert self.result is not None
        return self.result
