"""Collects the requests to end a run: from its caller, from failures, and from signals."""

from cuprum._core import events, requests
from cuprum._core.requests import Interruption, Request
from cuprum._engine.shared import SharedRun
from cuprum._engine.supervisor import Engine
from cuprum._host import event_loops, signals
from cuprum._options.settings import Settings


class StopRequests:
    """The requests to end one run. Any thread, signal handler or finalizer may add one.

    A *program signal*, in the names here, is a stop signal that the user's program got inside
    ``handle_signals``.
    """

    def __init__(
        self,
        shared: SharedRun,
        engine: Engine,
        settings: Settings,
        earlier_ctrl_cs: int | None,
        in_main_block: bool,
    ) -> None:
        self.made: list[Request] = []
        """All the requests so far. The verdict reads this list, since a request may have come too
        late for the reducer."""
        self.engine = engine
        self._shared = shared
        self._settings = settings
        self._in_main_block = in_main_block
        self._for_signal: tuple[int, Request] | None = None
        """The first signal that the user's program received, and what it asks of this run."""
        self._earlier_ctrl_cs = earlier_ctrl_cs
        """How often Ctrl-C had been pressed before an async run was made. ``asyncio.run`` turns
        Ctrl-C into a plain cancellation, so only a rise in this count tells the two apart."""

    def tell(self, request: Request) -> None:
        """Record a request, and send it to the supervisor."""
        self.made.append(request)
        if not self._shared.is_inherited:
            self._shared.send(request)

    def tell_unless_already_signalled(self, request: Request) -> Request:
        """Send a request that an exception may have caused, and return the request that applies.

        A program signal raises an exception in the main thread. That exception is only an echo of
        the signal, so we use the signal's request in its place, and send it only if nobody has yet.
        If the echo counted as a second request, the tree would be killed without its grace.
        """
        if self._for_signal is not None:
            request = self._for_signal[1]
        if not self.has_passed_program_signal_on:
            self.tell(request)
        return request

    def classify(self, error: BaseException) -> Interruption:
        """Say what kind of interruption an exception is, which decides the signal that we send."""
        if isinstance(error, Exception | GeneratorExit | SystemExit):
            return Interruption.ORDINARY
        earlier = self._earlier_ctrl_cs
        was_pressed = earlier is not None and event_loops.ctrl_c_count() > earlier
        if not was_pressed and not isinstance(error, KeyboardInterrupt):
            return Interruption.CANCELLATION
        typed = self._shared.launch.shares_our_group() and signals.is_in_foreground()
        return Interruption.TYPED_CTRL_C if typed else Interruption.CTRL_C

    # Program signals

    @property
    def program_signal(self) -> int | None:
        return None if self._for_signal is None else self._for_signal[0]

    @property
    def has_passed_program_signal_on(self) -> bool:
        """Whether the request for the first program signal has been sent to the supervisor."""
        return self._for_signal is not None and id(self._for_signal[1]) in map(id, self.made)

    def for_earlier_program_signal(self) -> Request | None:
        """The request that keeps a run from starting, if the program is already shutting down."""
        if (number := signals.signal_for_this_thread()) is None:
            return None
        self._for_signal = number, events.Cancelled(self.engine.now())
        return self._for_signal[1]

    def on_program_signal(
        self, number: int, *, is_first: bool, was_delivered: bool, forward: bool
    ) -> None:
        """Act on a stop signal that the user's program has got. Its signal handler calls this.

        ``was_delivered`` says that the terminal has sent the tree that signal too. ``forward``
        passes the signal on even if the run has a ``stop_signal`` of its own.
        """
        names_its_own = self._settings.is_set("stop_signal") and not forward
        now = self.engine.now()
        request = requests.for_program_signal(now, number, names_its_own, was_delivered)
        self._for_signal = self._for_signal or (number, request)
        for _ in range(requests.cancellations_for_program_signal(is_first, self._in_main_block)):
            self.tell(request)
