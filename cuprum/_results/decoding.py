"""Decoders for output that comes in pieces, which agree with decoding all of it at once."""

import codecs
import sys
from typing import Any

_BYTE_ORDERS = ("le", "be") if sys.byteorder == "little" else ("be", "le")


def new_decoder(encoding: str, errors: str) -> codecs.IncrementalDecoder:
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        return _OptionalBomDecoder([f"{name}-{order}" for order in _BYTE_ORDERS], errors)
    if name == "utf-8-sig":
        return _OptionalBomDecoder(["utf-8"], errors)
    return codecs.getincrementaldecoder(encoding)(errors)


class _OptionalBomDecoder(codecs.IncrementalDecoder):
    """A decoder that lets a byte-order mark choose the encoding, and takes the first without one.

    That is what ``bytes.decode`` does, whereas the standard incremental decoders raise if the mark
    is missing. It is for one thread at a time.
    """

    def __init__(self, encodings: list[str], errors: str) -> None:
        super().__init__(errors)
        self._marks = ["\ufeff".encode(each) for each in encodings]
        self._decoders = [codecs.getincrementaldecoder(each)(errors) for each in encodings]
        self._pending = b""
        self._choice = -1
        """The index of the encoding, or -1 until enough bytes have come to choose one."""

    def decode(self, input: Any, final: bool = False) -> str:
        data, self._pending = self._pending + input, b""
        if self._choice < 0:
            may_be_a_mark = any(mark.startswith(data) and mark != data for mark in self._marks)
            if may_be_a_mark and not final:
                self._pending = data
                return ""
            self._choice = next((n for n, m in enumerate(self._marks) if data.startswith(m)), 0)
            data = data.removeprefix(self._marks[self._choice])
        decoder = self._decoders[self._choice]
        decoder.reset()
        text = decoder.decode(data, final)
        self._pending = decoder.getstate()[0]
        return text

    def getstate(self) -> tuple[bytes, int]:
        return self._pending, self._choice + 1

    def setstate(self, state: tuple[bytes, int]) -> None:
        self._pending, self._choice = state[0], state[1] - 1
