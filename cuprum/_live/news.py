"""What a pipe has brought since we last told of it, in bounded memory and safe to show."""

import re

from cuprum._command.masking import StreamMasker
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._results.decoding import new_decoder
from cuprum._results.excerpt import KeptOutput

_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_LONGEST_ESCAPE = 4096


class PipeNews:
    """It keeps the two ends of what is new. For the caller's side, one reader at a time.

    A report may fall in the middle of a character, an escape sequence or a secret. None of those
    can be recognised from a half, so that half waits for the next report.
    """

    def __init__(self, source: Subscription, secrets: set[str]) -> None:
        self.source = source
        self._secrets = secrets
        self._encoding = source.settings.encoding
        self._masker = StreamMasker(secrets, self._encoding)
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        self._unfinished = b""
        self._told_early = b""
        """What the masker still holds, though we have shown it as the end of a prompt."""

    def gather(self, size: int) -> None:
        """Take what has come, and keep ``size`` bytes of each end."""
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
        """If the program ``is_waiting``, an ending that only might begin a secret is shown."""
        head, tail, dropped = bytes(self._head), bytes(self._tail), self._dropped
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        if dropped:
            head = self._unfinished + self._not_yet_told(
                self._masker.feed(head) + self._masker.flush(cut=True)
            )
            self._told_early = b""
            last = self._masker.feed(tail)
        else:
            head, last = b"", self._unfinished + self._not_yet_told(self._masker.feed(head + tail))
        if is_over:
            last += self._not_yet_told(self._masker.flush(cut=is_cut))
        elif is_waiting:
            held = self._masker.peek()
            last += held.removeprefix(self._told_early)
            self._told_early = held
        end = len(last) if is_over else self._end_of_whole_text(last)
        self._unfinished = last[end:]
        return KeptOutput(head + last[:end], len(head), dropped)

    def _not_yet_told(self, data: bytes) -> bytes:
        told = self._told_early
        if told.startswith(data):
            self._told_early = told[len(data) :]
            return b""
        self._told_early = b""
        return data.removeprefix(told)

    def _end_of_whole_text(self, data: bytes) -> int:
        if escape := _UNFINISHED_ESCAPE.search(data, max(len(data) - _LONGEST_ESCAPE, 0)):
            return escape.start()
        decoder = new_decoder(self._encoding, "replace")
        decoder.decode(data)
        return len(data) - len(decoder.getstate()[0])
