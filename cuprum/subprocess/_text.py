"""Text mode, as the standard module has it."""

import io
import os
from subprocess import PIPE, SubprocessError
from typing import Any

from cuprum.subprocess._arguments import PopenArguments


class Codec:
    """Converts one call's input and output, in text mode or not. For the caller's thread."""

    def __init__(self, given: PopenArguments, depth: int) -> None:
        """``depth`` counts our functions above this one, so that an ``EncodingWarning`` can name
        the user's line."""
        text, newlines = given.text, given.universal_newlines
        if text is not None and newlines is not None and bool(text) != bool(newlines):
            raise SubprocessError("text and universal_newlines disagree; pass only one of them")
        self._names: tuple[str, str] | None = None
        if given.encoding or given.errors or text or newlines:
            encoding = io.text_encoding(given.encoding, depth + 2)
            if PIPE in (given.stdin, given.stdout, given.stderr):
                # This resolves "locale", and refuses an unknown name before anything starts.
                stream = io.TextIOWrapper(io.BytesIO(), encoding, given.errors)
                self._names = stream.encoding, stream.errors or "strict"

    def encode(self, input: Any) -> bytes | None:
        if input is None or (isinstance(input, str | bytes) and not input):
            return None
        if self._names is None:
            return input if type(input) is bytes else bytes(memoryview(input))
        if not isinstance(input, str):
            raise TypeError(f"in text mode, input must be str, not {type(input).__name__}")
        return input.replace("\n", os.linesep).encode(*self._names)

    def decode(self, output: bytes) -> str | bytes:
        if self._names is None:
            return output
        return output.decode(*self._names).replace("\r\n", "\n").replace("\r", "\n")
