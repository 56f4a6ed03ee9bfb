"""Output as programs really write it, however it is cut up on the way."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cuprum
from cuprum._engine.shared import Buffer, Capture
from cuprum._io.lines import Lines, LineStyle, next_lines
from cuprum._io.subscription import Subscription
from cuprum._options.settings import Settings
from cuprum._results.text import new_decoder
from cuprum.testing import Script

seeded = settings(derandomize=True, deadline=None, max_examples=400)


def in_pieces(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@seeded
@given(
    st.text("aé😀\r\n\x0b\u2028", max_size=12),
    st.lists(st.integers(0, 50)),
    st.sampled_from(["utf-8", "utf-16"]),
    st.booleans(),
    st.none() | st.integers(0, 6),
)
@example("a\r\r\nb", [2, 3], "utf-8", False, None)
@example("ab\r\n", [3], "utf-8", False, 2)
def test_lines_do_not_depend_on_where_reads_fall(text, cuts, encoding, cr, limit):
    buffer, lines = Buffer(), []
    options = Settings("test", {"encoding": encoding, "max_output": limit})
    splitter = Lines(Subscription(buffer, options, bool))
    for order, piece in enumerate([*in_pieces(text.encode(encoding), cuts), b""]):
        buffer.append(order, piece) if piece else setattr(buffer, "closed", True)
        while batch := next_lines([splitter], LineStyle(cr)):
            lines += batch
    expected = re.split("\r\n|\n|\r" if cr else "\r?\n", text)
    expected = expected if expected[-1] else expected[:-1]
    too_long = [n for n, line in enumerate(expected) if limit is not None and len(line) > limit]
    assert (lines, splitter.overflowed) == (expected[: min(too_long, default=None)], bool(too_long))


@seeded
@given(st.text("aé\r\n\u2028", max_size=12), st.lists(st.integers(0, 50)), st.booleans())
def test_nor_do_their_endings(text, cuts, cr):
    buffer, lines = Buffer(), []
    splitter = Lines(Subscription(buffer, Settings("test", {}), bool))
    for order, piece in enumerate([*in_pieces(text.encode(), cuts), b""]):
        buffer.append(order, piece) if piece else setattr(buffer, "closed", True)
        while batch := next_lines([splitter], LineStyle(cr, keepends=True)):
            lines.append(next(batch))
            splitter.consume_taken()
    pattern = "[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+" if cr else "[^\n]*\n|[^\n]+"
    assert lines == re.findall(pattern, text)


@seeded
@given(st.binary(max_size=30), st.lists(st.integers(0, 50)), st.integers(0, 12), st.integers(0, 12))
def test_nor_does_what_is_kept(data, cuts, head, tail):
    capture = Capture(head, tail)
    for piece in in_pieces(data, cuts):
        capture.add(memoryview(piece))
    assert capture.ends() == (data[:head], data[head:][-tail:] if tail else b"")
    assert capture.dropped == max(len(data) - head - tail, 0)


@pytest.mark.parametrize(
    ("data", "options", "cr", "lines"),
    [
        ("é\r\n€\nend".encode(), {}, False, ["é", "€", "end"]),
        (b"1%\r99%\rdone\r\n", {}, False, ["1%\r99%\rdone"]),
        (b"1%\r99%\rdone\r\n", {}, True, ["1%", "99%", "done"]),
        (b"\xef\xbb\xbfa\n", {}, False, ["\ufeffa"]),
        (b"\xef\xbb\xbfa\n", {"encoding": "utf-8-sig"}, False, ["a"]),
        ("\u0a0a\r\né".encode("utf-16"), {"encoding": "utf-16"}, False, ["\u0a0a", "é"]),
        (b"caf\xe9\x85\n", {"encoding": "latin-1"}, False, ["café\x85"]),
        (b"a\xc3", {}, False, ["a\ufffd"]),
    ],
)
def test_a_real_child_that_writes_a_byte_at_a_time(data, options, cr, lines):
    script = Script()
    for byte in data:
        script = script.out(bytes([byte])).sleep(0.003)
    with cuprum.start(script.command(), **options) as process:
        assert list(process.lines(cr=cr)) == lines


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("order", ["le", "be"])
def test_lines_agree_with_stdout_with_or_without_a_byte_order_mark(encoding, mark, order):
    script = Script().out(f"{mark}é\n😀\n".encode(f"{encoding}-{order}"))
    with cuprum.start(script.command(), encoding=encoding) as process:
        assert list(process.lines()) == process.wait_sync().stdout.splitlines()


@seeded
@given(
    st.lists(st.sampled_from([b"\xff\xfe", b"\xfe\xff", b"\xef\xbb", b"\xbf", b"\0\0", b"a"])),
    st.lists(st.integers(0, 50)),
    st.sampled_from(["utf-16", "utf-32", "utf-8-sig"]),
)
def test_decoding_in_pieces_agrees_with_decoding_at_once(parts, cuts, encoding):
    data, text, state = b"".join(parts), "", new_decoder(encoding, "replace").getstate()
    for piece in [*in_pieces(data, cuts), b""]:
        decoder = new_decoder(encoding, "replace")
        decoder.setstate(state)
        text, state = text + decoder.decode(piece, final=not piece), decoder.getstate()
    assert text == data.decode(encoding, "replace")
