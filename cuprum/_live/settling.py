"""``Process.settle``: waits until a run has ended, wants input, or has gone quiet.

``Settling`` runs the wait. It asks a ``_PromptWatch`` whether the process is waiting for input, and
a ``_SilenceWatch`` whether it has gone quiet. Each call ends with a *report* of the output that is
new since the last call, which ``UnreportedOutput`` collects.

A *look* is one inspection of what each of the run's processes is blocked in. A *checkpoint* asks
the supervisor to empty the output pipes, and to say whether any input is still unread.
``_core/prompts.py`` judges from those two whether the process is at a prompt.
"""

import re
from dataclasses import dataclass

from cuprum._command.escape_sequences import without_escapes
from cuprum._command.secrets import StreamMasker
from cuprum._core import idle, prompts
from cuprum._core.deadlines import soonest
from cuprum._core.prompts import InputOutputCounts, SettleReason
from cuprum._core.state import Outcome, RunPhase
from cuprum._host import native
from cuprum._io.lines import Lines
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._live.exchange import Exchange
from cuprum._live.reading import Streams, Waiter
from cuprum._options.checks import Duration, count, nanoseconds
from cuprum._results import errors
from cuprum._results.excerpt import KeptOutput, excerpt
from cuprum._results.messages import command_of
from cuprum._results.result import Result
from cuprum._results.text import new_decoder
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
"""Matches a terminal escape sequence that has begun, but not ended, at the end of the data."""
_LONGEST_ESCAPE = 4096
"""How many bytes from the end we search for the start of such a sequence."""


class UnreportedOutput:
    """The output of one pipe since the last report. Only one caller may use it at a time.

    To bound the memory, it keeps only the start (the head) and the end (the tail) of that output.

    A report may fall in the middle of a character, an escape sequence or a secret. None of those
    can be recognised from a part, so that part waits for the next report.
    """

    def __init__(self, source: Subscription, secrets: set[str]) -> None:
        self.source = source
        self._encoding = source.settings.encoding
        self._masker = StreamMasker(secrets, self._encoding)
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        self._unfinished = b""
        """The part of a character or of an escape sequence that the last report left out."""
        self._shown_early = b""
        """Bytes that the masker still holds back, but which we have already reported as the end of
        a prompt. They must not be reported again when the masker releases them."""

    def gather(self, size: int) -> None:
        """Consume the output that has come, and keep ``size`` bytes of its head and of its tail."""
        source, arrived = self.source, self.source.buffer.end
        while source.place.byte < arrived:
            if missed := source.missed:
                self._dropped += len(self._tail) + missed
                self._tail.clear()
                source.skip_to(source.place.byte + missed)
            elif chunk := next_chunk([source]):
                room = 0 if self._dropped or self._tail else max(size - len(self._head), 0)
                self._head += chunk[1][:room]
                self._tail += chunk[1][room:]
                excess = max(len(self._tail) - size, 0)
                self._dropped += excess
                del self._tail[:excess]

    def take(self, *, is_waiting: bool, is_over: bool, is_cut: bool) -> KeptOutput:
        """Return the gathered output for a report, with secrets masked, and start afresh.

        The masker holds back an ending that could be the start of a secret. If the program
        ``is_waiting``, that ending is shown all the same, since it may be the end of a prompt.
        ``is_over`` says that no more output will come, and ``is_cut`` that the program may have
        been stopped in the middle of a secret.
        """
        head, tail, dropped = bytes(self._head), bytes(self._tail), self._dropped
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        if dropped:
            masked = self._masker.feed(head) + self._masker.flush(cut=True)
            head = self._unfinished + self._not_yet_shown(masked)
            self._shown_early = b""
            last = self._masker.feed(tail)
        else:
            head, last = b"", self._unfinished + self._not_yet_shown(self._masker.feed(head + tail))
        if is_over:
            last += self._not_yet_shown(self._masker.flush(cut=is_cut))
        elif is_waiting:
            held = self._masker.peek()
            last += held.removeprefix(self._shown_early)
            self._shown_early = held
        end = len(last) if is_over else self._end_of_whole_text(last)
        self._unfinished = last[end:]
        return KeptOutput(head + last[:end], len(head), dropped)

    def _not_yet_shown(self, data: bytes) -> bytes:
        """Remove from the masker's output the bytes that an earlier report has already shown."""
        shown = self._shown_early
        if shown.startswith(data):
            self._shown_early = shown[len(data) :]
            return b""
        self._shown_early = b""
        return data.removeprefix(shown)

    def _end_of_whole_text(self, data: bytes) -> int:
        """The length of the data without any unfinished escape sequence or character at its end."""
        if escape := _UNFINISHED_ESCAPE.search(data, max(len(data) - _LONGEST_ESCAPE, 0)):
            return escape.start()
        decoder = new_decoder(self._encoding, "replace")
        decoder.decode(data)
        return len(data) - len(decoder.getstate()[0])


# We keep this many bytes for each character of ``limit``, and never fewer than the second number.
# Escape sequences and redrawn lines can make output many times as long as its text.
_BYTES_PER_CHARACTER, _LEAST_KEPT = 16, 64 << 10
_LONGEST_CHECKPOINT = 1_000_000_000
"""How long we wait for the supervisor to answer a checkpoint."""
_LONGEST_PROMPT = 256
"""How many of the last bytes of each pipe we examine for a prompt."""


@dataclass(frozen=True)
class Settled:
    """What :meth:`Process.settle` found."""

    reason: SettleReason
    """Why ``settle`` returned, as a :class:`SettleReason`."""
    text: str
    """The new output of both streams since the last ``settle``, in the form that
    :meth:`Result.excerpt` gives."""
    result: Result | None
    """The run's :class:`Result`, or None if the run has not ended."""


class Settling:
    """The state that ``settle`` keeps between calls on one live run.

    It has subscriptions of its own, so it takes no output away from the run's other readers.
    """

    def __init__(self, run: Run, streams: Streams, exchange: Exchange) -> None:
        self._exchange = exchange
        self._run = run
        self._streams = streams
        self._unreported: list[UnreportedOutput] = []
        """One for each pipe, from the first call on."""
        self._callers: list[object] = []
        """A token for each call that is under way. Only the call whose token is first may go on."""

    def settle(self, timeout: Duration, quiet: Duration, limit: int, by: Waiter) -> Steps[Settled]:
        run = self._run
        deadline = run.deadline(nanoseconds("timeout", timeout))
        window = nanoseconds("quiet", quiet)
        count("limit", limit)
        # Two threads may get here at once. Each appends its token, which is atomic, and then checks
        # whether that token is first. If they checked before appending, both could go on.
        self._callers.append(me := object())
        try:
            if self._callers[0] is not me:
                raise errors.AlreadyReading(
                    f"another thread or task is in settle() for {command_of(run.view)}, and each "
                    "would take the other's text"
                )
            self._unreported = self._unreported or [*map(self._subscribe, self._streams.pipes)]
            with self._streams.waiting_for_child(by, timeout is None):
                return self._report((yield from self._wait(deadline, window, limit)), limit)
        finally:
            self._callers.remove(me)

    def _subscribe(self, pipe: Lines) -> UnreportedOutput:
        """Open our own subscription to a pipe, at the position that its readers have reached."""
        pipe.consume_taken()
        source = pipe.source.copy_at(pipe.source.place)
        source.open()
        return UnreportedOutput(source, self._run.secrets)

    def _wait(self, deadline: int | None, window: int | None, limit: int) -> Steps[SettleReason]:
        """Wait until there is a reason to return. ``window`` is the caller's ``quiet``."""
        run = self._run
        run.is_waited_for = True
        run.engine.catch_up()
        prompt = _PromptWatch(run, self._exchange)
        silence = None if window is None else _SilenceWatch(run, window)
        while True:
            again = run.poll()
            is_at_prompt = run.result is None and (yield from prompt.check(deadline))
            # We check for the end before we gather, so that the last report has all of the output.
            is_over = run.result is not None
            for each in self._unreported:
                each.gather(max(limit * _BYTES_PER_CHARACTER, _LEAST_KEPT))
            if is_over:
                return SettleReason.EXITED
            if is_at_prompt:
                return SettleReason.INPUT
            if silence is not None and silence.check():
                return SettleReason.QUIET
            if deadline is not None and run.engine.now() >= deadline:
                return SettleReason.RUNNING
            next_look = soonest(prompt.due, None if silence is None else silence.due)
            yield soonest(soonest(again, deadline), next_look)

    def _report(self, reason: SettleReason, limit: int) -> Settled:
        run = self._run
        result = run.result if reason is SettleReason.EXITED else None
        run.is_error_seen |= result is not None
        is_cut = result is not None and result.outcome is not Outcome.SUCCEEDED
        is_waiting = reason is not SettleReason.RUNNING
        pipes = [
            each.take(is_waiting=is_waiting, is_over=result is not None, is_cut=is_cut)
            for each in self._unreported
        ]
        text = excerpt(pipes, limit, run.settings.encoding, frozenset(run.secrets))
        return Settled(reason, text, result)


class _PromptWatch:
    """Finds out, during one call of ``settle``, whether the process is waiting at a prompt."""

    def __init__(self, run: Run, exchange: Exchange) -> None:
        self.due: int | None = run.engine.now()
        """The time of the next look, or None if no look is scheduled."""
        self._exchange = exchange
        self._run = run
        self._pause = 0
        self._earlier: InputOutputCounts | None = None
        """What the previous look's checkpoint found, if that look saw the process wanting input."""
        self._is_woken_by_change = False
        """True if a simulated system will wake us when it is worth looking again, so that we need
        no timer."""

    def check(self, deadline: int | None) -> Steps[bool]:
        """Take a look if one is due. Return True if it and the previous look both found a
        prompt."""
        run = self._run
        is_due = self.due is not None and run.engine.now() >= self.due
        if not (is_due or (self.due is None and self._is_woken_by_change)):
            return False
        # There is no use in looking if the caller cannot answer a prompt. Nor can we look at a
        # remote machine: we would see only the local client, which listens for input all the time.
        can_be_answered = run.input.takes_sends and not (run.input.is_ended or run.input.is_closed)
        if not can_be_answered or any(s.via for s in run.plan.stages):
            self.due, self._is_woken_by_change = None, False
            return False
        began = native.time.thread_time_ns()
        look = run.tree.activities()
        cost = native.time.thread_time_ns() - began
        seen = None
        if prompts.may_want_input(look.processes, self._last_lines()):
            seen = yield from self._checkpoint(deadline)
        if seen and not prompts.wants_input(look.processes, seen.input, self._last_lines()):
            seen = None
        earlier, self._earlier = self._earlier, seen
        confirmation = 0 if seen is None else prompts.confirmation(look.processes)
        if confirmation and (earlier is None or look.on_change is not None):
            # This may be a prompt, so look again soon to confirm it.
            self.due = run.engine.now() + confirmation
        elif look.on_change is not None:
            # This is a simulation, whose clock jumps to the next timer. If we always had a timer
            # set, a simulation that is stuck would run for ever, so we wait for a change instead.
            self.due, self._is_woken_by_change = None, True
            look.on_change(run.notify)
        else:
            self._pause = prompts.next_pause(self._pause, cost)
            self.due = run.engine.now() + max(self._pause, confirmation)
        return run.state.phase is RunPhase.RUNNING and prompts.is_at_prompt(earlier, seen)

    def _last_lines(self) -> list[str]:
        """The end of each pipe's unfinished last line, as far as it came after the last
        ``send``."""
        run, sent = self._run, enumerate(self._exchange.printed_before_send)
        ends = [run.output.latest(index, _LONGEST_PROMPT, after) for index, after in sent]
        texts = (without_escapes(end.decode(run.settings.encoding, "replace")) for end in ends)
        return [text.rpartition("\n")[2].rpartition("\r")[2] for text in texts]

    def _checkpoint(self, deadline: int | None) -> Steps[InputOutputCounts | None]:
        """Ask for a checkpoint and wait for it. Return None if it is late, or data is in
        transit."""
        run = self._run
        checkpoint = run.input.checkpoint()
        latest = soonest(deadline, run.deadline(_LONGEST_CHECKPOINT))
        # The supervisor writes ``answer`` before ``is_answered``, so we need no lock to read it.
        yield from run.until(lambda: checkpoint.is_answered, latest)
        return checkpoint.answer


class _SilenceWatch:
    """Tells when there has been neither output nor work for a while, as ``idle_timeout`` does."""

    def __init__(self, run: Run, window: int) -> None:
        self._run = run
        self._active_at = run.engine.now()
        self._received = sum(run.output.sizes())
        watch = idle.watch_from(window, True, self._active_at)
        self._watch = watch._replace(baseline=run.tree.work())

    @property
    def due(self) -> int | None:
        return self._watch.check_at

    def check(self) -> bool:
        """Return True if the run has now been quiet for the whole window."""
        now = self._run.engine.now()
        if (received := sum(self._run.output.sizes())) != self._received:
            self._received, self._active_at = received, now
        if self.due is not None and now < self.due:
            return False
        watch = idle.judge(self._watch, now, self._active_at, self._run.tree.work())
        self._watch = watch or self._watch
        return watch is None
