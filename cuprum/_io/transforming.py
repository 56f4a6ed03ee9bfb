"""Adapts the function of a ``Transform``, a pipeline stage written in Python, to streams of bytes.

We decode the stage's input into lines for the function, and encode what the function yields. This
code runs on the stage's own thread.
"""

import codecs
import io
from collections.abc import Iterator
from itertools import chain

from cuprum._command.composition import Transform
from cuprum._host.gathering import Gatherer
from cuprum._io.lines import WholeLines
from cuprum._options.settings import Settings
from cuprum._results.errors import OutputLimitExceeded
from cuprum._results.text import new_decoder


def apply(stage: Transform, settings: Settings, chunks: Iterator[bytes]) -> Gatherer:
    """Call the stage's function on its input, ``chunks``, and return what it is to write."""
    # Unless the caller says otherwise, bytes that are not text pass through a filter unharmed.
    encoding, errors = settings.encoding, str(settings.given.get("errors", "surrogateescape"))
    decoder, whole_lines = new_decoder(encoding, errors), WholeLines("\n")

    def batches() -> Iterator[Iterator[str]]:
        """The lines come in batches, so that no Python code runs between one line and the next."""
        for chunk in chain(chunks, [b""]):
            text = whole_lines.take(decoder.decode(chunk, not chunk), is_last=not chunk)
            yield io.StringIO(text, newline="\n")
            if (limit := settings.max_output) is not None and whole_lines.held_size > limit:
                what = f"was sent a line longer than max_output={limit}; try binary=True"
                raise OutputLimitExceeded(f"{stage.argv[0]} {what}")

    output = stage.function(chunks if stage.binary else chain.from_iterable(batches()))
    if isinstance(output, str | bytes):
        output = [output]
    elif output is None:
        raise TypeError(f"{stage.argv[0]} returned None; it has to yield its output")
    encoder = codecs.getincrementalencoder(encoding)(errors)

    def encode(piece: object) -> bytes:
        if isinstance(piece, str):
            return encoder.encode(piece)
        if isinstance(piece, bytes | bytearray | memoryview):
            return bytes(piece)
        message = f"{stage.argv[0]} must yield str or bytes, not {type(piece).__name__}"
        raise TypeError(message) from None

    return Gatherer(output, encode)
