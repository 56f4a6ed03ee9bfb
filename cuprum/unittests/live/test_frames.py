"""Reads of one piece, against a plain model, however the output is cut up on the way."""

import re
from contextlib import contextmanager
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cuprum import CuprumError, start
from cuprum._engine.shared import Buffer
from cuprum._io.frames import LOOK_BACK
from cuprum._io.subscription import TextAhead
from cuprum.testing import Script, simulate

LITERALS = st.sampled_from(["a", "é", "😀b", "\n", "\r\n", "aba"])
CALLS = st.one_of(
    st.tuples(st.just("expect"), st.lists(st.sampled_from("abé😀\n"), min_size=1, max_size=3)),
    st.tuples(st.just("regex"), st.sampled_from(["[ab]é", r"\r?\n", "a.*?b", "^a"])),
    st.tuples(st.just("text"), LITERALS),
    st.tuples(st.just("bytes"), LITERALS.map(str.encode) | st.just(b"\x9f")),
    st.tuples(st.just("size"), st.integers(0, 6)),
    st.tuples(st.sampled_from(["available", "line", "chunk", "pause"]), st.none()),
)


def length_of(data, characters):
    """The bytes behind so many characters, where each stray byte is one."""
    text = data.decode(errors="surrogateescape")
    return len(text[:characters].encode(errors="surrogateescape"))


def call_and_check(process, kind, argument, unread, timeout):
    """How many bytes the call should have consumed."""
    text = unread.decode(errors="surrogateescape")
    if kind in ("expect", "regex"):
        patterns = argument if kind == "expect" else [re.compile(argument)]
        found = process.expect_sync(*patterns, timeout=timeout)
        matches = [(re.search(each, text), n) for n, each in enumerate(patterns)]
        _, index, match = min((match.start(), n, match) for match, n in matches if match)
        assert (found.index, found.before) == (index, text[: match.start()])
        assert found.match[0] == match[0]
        return length_of(unread, match.end())
    if kind in ("text", "bytes"):
        whole = text if kind == "text" else unread
        piece = process.read_until_sync(argument, timeout=timeout)
        assert piece == whole[: whole.index(argument) + len(argument)]
        return length_of(unread, len(piece)) if kind == "text" else len(piece)
    if kind == "line":
        with process.lines() as lines:
            assert next(lines, "") == re.split("\r?\n", text)[0]
        return unread.find(b"\n") + 1 or len(unread)
    if kind == "pause":
        process.wait_sync(1)
        return 0
    if kind == "size":
        piece = process.read_sync(argument, timeout=timeout)
        assert len(piece) == argument
    else:
        piece = process.read_available() if kind == "available" else next(process.chunks(), b"")
    assert unread.startswith(piece)
    return len(piece)


def is_in(kind, argument, unread):
    text = unread.decode(errors="surrogateescape")
    if kind == "size":
        return len(unread) >= argument
    if kind in ("expect", "regex"):
        return re.search("|".join(argument) if kind == "expect" else argument, text)
    return argument in (text if kind == "text" else unread)


@settings(derandomize=True, deadline=None, max_examples=250)
@given(
    st.text("abé😀\r\n", min_size=5, max_size=40),
    st.lists(st.integers(0, 160), max_size=25),
    st.lists(st.tuples(CALLS, st.sampled_from([0, 1.5, None])), min_size=2, max_size=15),
)
@example("aébbb", [2, 3], [(("text", "a"), 0), (("text", "é"), 0), (("size", 2), None)])
@example("aébbb", [2, 3], [(("text", "aé"), 0), (("text", "a"), 1.5), (("size", 2), None)])
def test_every_byte_comes_out_once_and_in_order(text, cuts, calls):
    unread, script = text.encode(), Script()
    for first, last in pairwise(sorted({0, len(unread), *(cut % len(unread) for cut in cuts)})):
        # Output on another pipe keeps the pieces apart, so that those which were read are freed.
        script = script.out(unread[first:last]).err("-").sleep(1)
    with simulate(), start(script.command(), errors="surrogateescape") as process:
        for (kind, argument), timeout in calls:
            try:
                unread = unread[call_and_check(process, kind, argument, unread, timeout) :]
            except TimeoutError:
                assert timeout is not None
            except EOFError:
                assert not is_in(kind, argument, unread)
        assert b"".join(process.chunks()) == unread


def test_half_a_character_is_kept_for_a_read_of_bytes(cuprum_world):
    script = Script()
    for piece in (b"a\xc3", b"\xa9b", b"c"):
        script = script.out(piece).err("-").sleep(1)
    with start(script.command()) as process:
        with pytest.raises(TimeoutError):
            process.expect_sync("never", timeout=1.5)
        process.expect_sync("a", timeout=0)
        process.wait_sync()
        assert process.read_available() == "ébc".encode()


@contextmanager
def counting_work(monkeypatch):
    """The bytes taken from buffers, and the characters taken from subscriptions."""

    def counted(real, size):
        def method(*args):
            work[0] += size(value := real(*args))
            return value

        return method

    work = [0]
    monkeypatch.setattr(Buffer, "read", counted(Buffer.read, lambda c: len(c.data) if c else 0))
    monkeypatch.setattr(TextAhead, "between", counted(TextAhead.between, len))
    yield work


READS = {
    "literal": lambda p, size, **o: len(p.expect_sync("end", **o).before) + 3,
    "regex": lambda p, size, **o: len(p.expect_sync(re.compile("en+d"), **o).before) + 3,
    "separator": lambda p, size, **o: len(p.read_until_sync(b"end", **o)),
    "size": lambda p, size, **o: len(p.read_sync(size, **o)),
}


@pytest.mark.parametrize("read", READS)
def test_a_wait_across_100_megabytes_takes_each_byte_a_few_times(read, monkeypatch):
    argv = ["sh", "-c", "head -c 100000000 /dev/zero; printf end; sleep 30"]
    with counting_work(monkeypatch) as work, start(argv) as process:
        assert READS[read](process, 10**8 + 3, timeout=120) == 10**8 + 3
    assert 10**8 < work[0] < 4 * 10**8


@pytest.mark.parametrize("read", READS)
def test_so_does_polling_for_a_reply_that_comes_a_byte_at_a_time(read, monkeypatch, cuprum_world):
    steps = [("out", b"x"), ("sleep", 10**9)] * 500
    cuprum_world.on("drip", script=Script(tuple(steps)).out("end").hang())
    with counting_work(monkeypatch) as work, start(["drip"]) as process:
        while True:
            try:
                assert READS[read](process, 503, timeout=2.5) == 503
                break
            except TimeoutError:
                pass
    assert cuprum_world.now == 500 and work[0] < 10 * 500


def test_and_ready_on_one_line_of_16_megabytes(monkeypatch, cuprum_world):
    steps = [("out", b"x" * 100_000), ("sleep", 10**9)] * 160
    cuprum_world.on("server", script=Script(tuple(steps)).out("\nup\n").hang())
    with counting_work(monkeypatch) as work, start(["server"]) as process:
        assert process.ready_sync(line="up|^x$", timeout=1000)[0] == "up"
    assert work[0] < 5 * 16_000_000


@pytest.mark.parametrize("junk", [0, 300, 3 * LOOK_BACK])
def test_how_far_back_a_regex_looks(junk, cuprum_world):
    def found(length):
        script = Script().out("." * junk + "<" + "x" * (length - 1)).sleep(1).out(">")
        with start(script.command()) as process:
            try:
                return process.expect_sync(re.compile("<x*>"), timeout=9).before == "." * junk
            except CuprumError:
                return False

    assert found(LOOK_BACK) and not found(LOOK_BACK + 1)


def test_our_own_steps_neither_cut_a_match_short_nor_make_one(cuprum_world):
    numbers = [str(10**9 + n) for n in range(3000)]
    cuprum_world.on("numbers", script=Script().out(" ".join(numbers) + " " + "x" * 99_999 + "."))
    with start(["numbers"]) as process:
        patterns = re.compile(r"\d+"), re.compile("x$"), re.compile("^x"), "."
        found = [process.expect_sync(*patterns, timeout=9) for _ in range(3001)]
    assert [each.match[0] for each in found] == [*numbers, "."]
