"""The interface through which an entry point starts a call and waits for it.

It has four implementations. A ``Run`` is a single run, and a ``Retrying`` makes one ``Run`` for
each attempt. An ``UnsupervisedRun`` makes a ``Run`` only if its command does not end early. A
``DryRun`` only prints its command.
"""

from abc import ABC, abstractmethod

from cuprum._engine.supervisor import Engine
from cuprum._host.threads import Callback
from cuprum._results.messages import RunView
from cuprum._results.result import Result
from cuprum._run.waiting import Steps


class Invocation(ABC):
    """One call of ``run``, or one target of a batch.

    No method waits for the processes. The owner calls ``begin`` once, and then calls ``poll`` each
    time that it is woken, until ``result`` is set.
    """

    engine: Engine
    listeners: list[Callback]
    """The callbacks that wake whoever is waiting, when it is worth polling again."""
    result: Result | None = None
    view: RunView | None = None
    """What is known of the latest attempt. A dry run has none."""

    @abstractmethod
    def begin(self) -> None:
        """Start the call."""

    @abstractmethod
    def poll(self) -> int | None:
        """Do the work that is due, and set ``result`` if the call has ended.

        Return the time at which to poll again, or None if only a listener's call need wake the
        owner.
        """

    @abstractmethod
    def interrupt(self, interruption: BaseException) -> None:
        """Begin to stop the call, because this exception has interrupted whoever was waiting."""

    # The defaults below suit a dry run, which has no processes.

    def error(self) -> BaseException | None:
        """The exception that the call should raise, if any. Ask only once it has its result."""
        return None

    def stop(self) -> None:  # noqa: B027
        """Ask for the processes to be stopped, because nobody needs them any more. Do not wait."""

    def until_stopped(self) -> Steps[None]:
        """After ``interrupt`` or ``stop``, wait for the processes to be gone."""
        yield from ()

    def conclude_later(self) -> None:  # noqa: B027
        """Arrange for the call to reach its result, although nobody is going to wait for it."""

    @property
    def has_spawned(self) -> bool:
        """Whether all the stages of the latest attempt were started."""
        return (view := self.view) is not None and view.state.stages[-1].pid is not None

    @property
    def holds_descriptors(self) -> bool:
        """Whether the call may have descriptors open, which its end would free for another run."""
        return self.view is not None and self.result is None

    def from_start_to_result(self) -> Steps[None]:
        """Begin the call, and wait until it has its result."""
        self.begin()
        while True:
            again = self.poll()
            if self.result is not None:
                return
            yield again

    def checked_result(self) -> Result:
        """Return the result of a call that has ended, or raise its error."""
        if (error := self.error()) is not None:
            raise error
        assert self.result is not None
        return self.result
