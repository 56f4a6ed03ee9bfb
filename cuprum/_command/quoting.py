"""Two helpers for writing text safely: into a message, and into the middle of a stream.

They are apart from ``display.py`` because the masking code needs them, and ``display.py`` imports
that code through ``arguments.py``.
"""

import codecs
from typing import TypeAlias

Codec: TypeAlias = tuple[str, str]
"""An encoding and an error handler."""
Span: TypeAlias = tuple[int, int]
"""The start and the end of a part of a text, as in a slice."""


def escape(text: str) -> str:
    """Spell out control characters, so that text can neither forge a line nor drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def encode_without_bom(text: str, encoding: str) -> bytes:
    """Encode the text as it would be in the middle of a stream, with no byte-order mark."""
    encoder = codecs.getincrementalencoder(encoding)("replace")
    # An encoder writes its byte-order mark on the first call, so that call is thrown away.
    encoder.encode("")
    return encoder.encode(text, final=True)
