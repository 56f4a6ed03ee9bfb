"""Adapts the function of a ``Transform``, a pipeline stage written in Python, to streams of bytes.

We decode the stage's input into lines for the function, and encode what the function yields. This
code runs on the stage's own thread.
"""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import Any

from cuprum._command.composition import Transform
from cuprum._host.gathering import Gatherer
from cuprum._io.lines import WholeLines
from cuprum._options.settings import Settings
from cuprum._results.errors import OutputLimitExceeded
from cuprum._results.text import new_decoder


def apply(stage: Transform, settings: Settings, chunks: Iterator[bytes]) -> Any:
    """Call the stage's function on its input, ``chunks``, and return what it is to write."""
    # Unless the caller says otherwise, bytes that are not text pass through a filter unharmed.
    encoding, errors = settings.encoding, str(settings.given.get("errors", "surrogateescape"))
    texts = _decoded(chunks, new_decoder(encoding, errors))
    items = chunks if stage.binary else chain.from_iterable(_lines(texts, stage, settings))
    output = stage.function(items)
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
        raise TypeError(f"{stage.argv[0]} must yield str or bytes, not {type(piece).__name__}")

    return Gatherer(output, encode)


def _decoded(chunks: Iterator[bytes], decoder: codecs.IncrementalDecoder) -> Iterator[str]:
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def _lines(texts: Iterator[str], stage: Transform, settings: Settings) -> Iterator[Iterator[str]]:
    """Split the texts into lines, which keep their endings.

    The lines come in batches, so that no Python code runs between one line and the next.
    """
    whole_lines, limit = WholeLines("\n"), settings.max_output
    for text in texts:
        yield io.StringIO(whole_lines.take(text, is_last=False), newline="\n")
        if limit is not None and whole_lines.held_size > limit:
            what = f"was sent a line longer than max_output={limit}; try binary=True"
            raise OutputLimitExceeded(f"{stage.argv[0]} {what}")
    yield io.StringIO(whole_lines.take("", is_last=True), newline="\n")
