"""Input from async sources, from files, and from iterables that stop for a while."""

import asyncio
import gzip
import os
import select
import socket
import tempfile
import time
from functools import partial
from itertools import count

import anyio
import pytest

import cuprum
from cuprum import Secret, cmd, iter_bytes, run, shell, transform
from cuprum.unittests.asynchronous.support import AsyncFile
from cuprum.unittests.support import GENEROUS, SOON, in_time


def test_lines_are_input_only_with_their_line_ends():
    kept = cuprum.iter_lines(["seq", 3], keepends=True)
    assert cuprum.run_sync(["cat"], input=kept).stdout == "1\n2\n3\n"
    with cuprum.start(["seq", 3]) as process:
        for lines in (process.lines(), cuprum.iter_lines(["seq", 3])):
            with pytest.raises(ValueError, match="keepends=True"):
                cuprum.run_sync(["cat"], input=lines)


def test_our_own_readers_are_read_without_blocking(loop):
    async def pieces():
        for piece in "abc":
            await anyio.sleep(0.01)
            yield piece

    async def main():
        # The first run moves only while the event loop does.
        async with cuprum.start(["cat"], input=pieces()) as first:
            assert (await run(["cat"], input=first.chunks())).stdout == "abc"
        assert (await run(["cat"], input=iter_bytes(["cat"], input=pieces()))).stdout == "abc"
        async with cuprum.start(["cat"], input=pieces()) as first:
            assert (await run(["cat"], input=first.reader())).stdout == "abc"
        with in_time(), pytest.raises(cuprum.TimeoutExpired):
            await run(["cat"], input=iter_bytes(["sleep", 30]), timeout=0.05)

    loop(main)


def test_a_stream_is_read_in_blocks_and_not_by_lines():
    async def main():
        stream = asyncio.StreamReader()
        stream.feed_data(bytes(1 << 20))
        stream.feed_eof()
        assert int((await run(["wc", "-c"], input=stream)).stdout) == 1 << 20

    asyncio.run(main())


class Upload:
    def __init__(self, *pieces):
        self._pieces = iter(pieces)

    async def read(self, size):
        if isinstance(piece := next(self._pieces), Exception):
            raise piece
        return piece


def test_an_object_that_has_only_an_async_read(loop):
    assert loop(partial(run, ["cat"], input=Upload(b"a", "é", ""))).stdout == "aé"
    with pytest.raises(ConnectionError):
        loop(partial(run, shell("cat && touch whole"), input=Upload(b"a", ConnectionError())))
    with pytest.raises(TypeError, match=r"as input.* needs an async call"):
        cuprum.run_sync(["touch", "whole"], input=Upload())
    assert os.listdir() == []


def test_an_async_file_is_input_and_not_stdin(loop):
    with open(__file__) as file:
        file.readline()
        with pytest.raises(TypeError, match="pass data as input"):
            loop(partial(run, ["cat"], stdin=AsyncFile(file)))
        result = loop(partial(run, ["head", "-2"], input=AsyncFile(file)))
    assert result.stdout == "\nimport asyncio\n"


@pytest.mark.parametrize("make", [tempfile.SpooledTemporaryFile, tempfile.NamedTemporaryFile])
@pytest.mark.parametrize(("mode", "data"), [("w+b", b"head\nbody\n"), ("w+", "head\nbody\n")])
def test_stdin_from_a_temporary_file(run, make, mode, data):
    with make(mode=mode) as file:
        file.write(data)
        file.seek(0)
        file.readline()
        assert run(["cat"], stdin=file).stdout == "body\n"


def test_stdin_from_a_socket(run):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"a\n")
        assert run(["head", "-1"], stdin=ours).stdout == "a\n"


def test_stdin_is_not_a_descriptor_that_holds_other_bytes_than_its_file(run):
    with gzip.open("in.gz", "wb") as file:
        file.write(b"data")
    with gzip.open("in.gz") as file, pytest.raises(TypeError, match="pass data as input"):
        run(["cat"], stdin=file)


# Short pieces are gathered, which must change nothing but the speed.


def as_input(pieces, last, **options):
    return cuprum.run_sync(last, input=pieces, **options)


def as_transform(pieces, last, **options):
    return cuprum.run_sync(transform(lambda _: pieces) | last, **options)


both_ways = pytest.mark.parametrize("feed", [as_input, as_transform])


@both_ways
@pytest.mark.parametrize("line", ["a\n", b"a\n"])
def test_lines_are_passed_on_while_their_iterable_blocks(feed, line):
    os.mkfifo("answers")

    def pieces():
        with open(os.open("answers", os.O_RDWR), "rb", buffering=0) as answers:
            for size in (5, 1, 3000, 2):
                yield from [line] * size
                unanswered = 2 * size
                while unanswered and select.select([answers], [], [], GENEROUS)[0]:
                    unanswered -= len(answers.read(unanswered))
                assert not unanswered

    assert feed(pieces(), shell("cat >answers")).ok


@both_ways
def test_pieces_of_every_kind_keep_their_order(feed):
    def pieces():
        reused = bytearray(1)
        for kind in (str, bytes, str):
            yield from ["é" if kind is str else "é".encode()] * 3000
            for reused[0] in b"abc":
                yield reused
            yield "x" * 1000

    assert feed(pieces(), cmd("cat")).stdout == ("é" * 3000 + "abc" + "x" * 1000) * 3


@both_ways
@pytest.mark.parametrize("line", ["a\r\n\r", b"a\r\n\r"])
def test_gathering_changes_no_line_ends_and_takes_a_view_with_gaps(feed, line):
    pieces = iter([line, line, memoryview(b"b-c-")[::2], line, "\udcff"] * 50)
    assert feed(pieces, cmd("cat")).stdout_bytes == b"a\r\n\ra\r\n\rbca\r\n\r\xff" * 50


@both_ways
@pytest.mark.parametrize("kinds", [(str, str), (str, str.encode), (str.encode, str)])
def test_long_pieces_after_short_ones_are_not_drawn_far_ahead(feed, kinds):
    drawn, (short, long) = [], kinds

    def pieces():
        yield from [short("a")] * 100
        for piece in [long("x" * 300_000)] * 500:
            drawn.append(piece)
            yield piece

    with pytest.raises(cuprum.TimeoutExpired):
        feed(pieces(), cmd("sleep", 30), timeout=0.2)
    assert 0 < len(drawn) < 10


@both_ways
@pytest.mark.parametrize("mistake", [5, "\ud800"])
def test_a_bad_piece_among_short_ones_is_raised(feed, mistake):
    def pieces():
        yield from ["a"] * 10
        yield mistake
        time.sleep(0.05)

    with pytest.raises((TypeError, UnicodeEncodeError)):
        feed(pieces(), shell("cat && touch whole"))
    assert os.listdir() == []


def test_a_secret_among_short_pieces_is_masked():
    pieces = iter(["a"] * 10 + [Secret("hunter2"), "b"])
    assert as_input(pieces, cmd("cat")).excerpt() == "aaaaaaaaaa***b"


@both_ways
def test_large_pieces_after_short_ones_are_not_drawn_far_ahead(feed):
    def pieces():
        yield from ["a"] * 5000
        for _ in drawn:
            yield "x" * (1 << 20)

    drawn = count()
    with pytest.raises(cuprum.TimeoutExpired):
        feed(pieces(), cmd("sleep", 30), timeout=SOON)
    assert next(drawn) < 5


@both_ways
def test_an_iterable_that_turns_slow_is_not_drawn_on_after_a_timeout(feed):
    def pieces():
        yield from ["a"] * 10
        for _ in drawn:
            time.sleep(0.05)
            yield "a"

    drawn = count()
    with in_time(), pytest.raises(cuprum.TimeoutExpired):
        feed(pieces(), cmd("cat"), timeout=SOON)
    so_far = next(drawn)
    time.sleep(0.2)
    assert next(drawn) <= so_far + 2
