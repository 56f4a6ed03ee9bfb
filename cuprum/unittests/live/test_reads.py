"""``expect``, ``read`` and their kin: what they raise, and how they get on with other reads."""

import re
import threading

import anyio
import pytest

from cuprum import (
    PIPE,
    CommandFailed,
    CuprumError,
    Outcome,
    OutputLimitExceeded,
    Secret,
    cmd,
    shell,
    start,
)
from cuprum.testing import Script
from cuprum.unittests.live.ways import collect, each_way, every_way
from cuprum.unittests.support import eventually, in_time

MIB = 1 << 20
READS = [("expect", "never"), ("read", 99), ("read_until", "never"), ("read_until", b"never")]


@every_way
async def test_all_reads_share_one_position(start):
    async with start(["cat"], stdin=PIPE) as cat:
        assert (cat.read_available(), cat.poll()) == (b"", None)
        await cat.send("one\né1.5 two: ".encode() + b"\xff\0rest\nlast")
        assert await anext(aiter(cat.lines())) == "one"
        found = await cat.expect("1x5", "two", re.compile(r"\d\.(\d)"), "1.", timeout=30)
        assert (found.index, found.match[1], found.before) == (2, "5", "é")
        assert await cat.read_until(": ", timeout=30) == " two: "
        assert await cat.read(1, timeout=30) == b"\xff"
        assert await cat.read_until(b"\n", timeout=30) == b"\0rest\n"
        assert cat.read_available() == b"last"
        assert await cat.request("again", timeout=30) == "again"
        cat.close_stdin()
        assert eventually(cat.poll).ok


@each_way
async def test_a_timeout_takes_nothing_and_quotes_what_came(start, cuprum_world):
    cuprum_world.on("ask", script=Script().out("key s3cr3t\n\x1b[1mName? ").err("hm\n").hang())
    async with start(["ask", Secret("s3cr3t")]) as process:
        for call, wanted in [*READS, ("expect", "s3cr3t!"), ("read_until", b"s3cr3t!")]:
            with pytest.raises(TimeoutError, match="within 5s, and is still running") as caught:
                await getattr(process, call)(wanted, timeout=5)
            assert isinstance(caught.value, CuprumError) and "s3cr3t" not in str(caught.value)
            assert str(caught.value).endswith(
                "\n  stderr | hm\n  stdout | key ***\n         | Name? "
            )
        found = await process.expect("Name", timeout=0)
        assert found.before == "key s3cr3t\n\x1b[1m" and "s3cr3t" not in repr(found)


def test_a_cancelled_read_takes_nothing(loop):
    async def main():
        async with start(["cat"], stdin=PIPE) as cat:
            await cat.send("some\n")
            await cat.ready(line="some", timeout=30)
            for call, wanted in READS:
                with anyio.move_on_after(0.01) as scope:
                    await getattr(cat, call)(wanted, timeout=None)
                assert scope.cancelled_caught
            with anyio.move_on_after(0):
                await cat.read(1, timeout=None)
            assert await cat.read(5, timeout=0) == b"some\n"

    loop(main)


@each_way
async def test_the_end_of_the_stream(start):
    for call, wanted in READS:
        async with start(shell("printf part; exit 3")) as process:
            with pytest.raises(CommandFailed):
                await getattr(process, call)(wanted, timeout=30)
        async with start(["printf", "part"]) as process:
            with pytest.raises(EOFError, match=r"code 0 before .*\n  stdout \| part") as caught:
                await getattr(process, call)(wanted, timeout=30)
            assert isinstance(caught.value, CuprumError) and caught.value.result.ok
            assert [process.read_available(), process.read_available()] == [b"part", b""]


def test_a_child_that_closes_its_output_and_runs_on():
    with in_time(), start(shell("exec sleep 30 >&-")) as process:
        with pytest.raises(EOFError, match="closed its output before it printed 'x'"):
            process.expect_sync("x", timeout=None)


@each_way
async def test_a_read_holds_no_more_than_max_output(start, cuprum_world):
    cuprum_world.on("x", script=Script().out("0123456789!" * 3).hang())
    async with start(["x"], max_output=10) as process:
        for call, wanted in [("read", 11), ("expect", "!"), ("read_until", b"!")]:
            with pytest.raises(OutputLimitExceeded, match="max_output=10"):
                await getattr(process, call)(wanted, timeout=5)
        assert process.read_available() == b"0123456789"
        assert await process.read(2, timeout=5) == b"!0"
        assert await process.read_until("!", timeout=5) == "123456789!"
    assert cuprum_world.now == 0


@each_way
async def test_of_several_pipes_the_first_to_complete_wins(start, cuprum_world):
    script = Script().out("ab").sleep(1).err("c abc").sleep(1).out("c").sleep(1).err("abc")
    async with start(script.command()) as process:
        await process.wait()
        pieces = [await process.read_until("abc", timeout=0, stream="both") for _ in range(3)]
        assert pieces == ["c abc", "abc", "abc"]
    async with start(
        Script().sleep(1).err("1st").command() | Script().err("2n").sleep(2).err("d").command()
    ) as process:
        assert await process.read(3, timeout=9, stream="stderr") == b"1st"
        assert await process.read(3, timeout=9, stream="stderr") == b"2nd"


def test_a_slow_series_of_reads_loses_nothing_and_a_late_one_says_so(cuprum_world):
    cuprum_world.on("flood", script=Script().out(b"x" * 40 * MIB).hang())
    with start(["flood"]) as process:
        for _ in range(10):
            assert len(process.read_sync(4 * MIB, timeout=9)) == 4 * MIB
            process.wait_sync(5)
    with start(["flood"]) as process:
        process.wait_sync(5)
        for read in (lambda: process.expect_sync("x", timeout=9), process.read_available):
            with pytest.raises(OutputLimitExceeded, match="dropped because nobody was reading"):
                read()


def test_poll_gives_a_failure_without_raising_it(cuprum_world):
    with start(Script().exit(3).command()) as process:
        assert process.poll().outcome is Outcome.FAILED


def test_a_second_read_is_refused_and_so_is_a_request(loop):
    async def read_on(cat):
        async for line in cat.lines():
            lines.append(line)
            got_one.set()

    async def main():
        nonlocal got_one
        got_one = anyio.Event()
        async with start(["cat"], stdin=PIPE) as cat, anyio.create_task_group() as group:
            group.start_soon(read_on, cat)
            await cat.send("one\n")
            await got_one.wait()
            for call, wanted in [("request", "never sent"), *READS]:
                with pytest.raises(CuprumError, match="stdout of `cat` is being read by another"):
                    await getattr(cat, call)(wanted, timeout=5)
            for read in (cat.read_available, lambda: cat.chunks(from_now=True)):
                with pytest.raises(RuntimeError, match="being read"):
                    read()
            with pytest.raises(RuntimeError, match="being read"):
                await anext(cat.lines("both"))
            assert cat.read_available("stderr") == b""
            await cat.send("two\n")
            cat.close_stdin()

    lines, got_one = [], None
    loop(main)
    assert lines == ["one", "two"]


def test_a_refused_request_does_not_put_later_ones_out_of_step():
    with start(["cat"], stdin=PIPE) as cat:
        reader = threading.Thread(target=lambda: cat.expect_sync("stop\n", timeout=30))
        reader.start()
        eventually(lambda: cat._streams._reads)
        with pytest.raises(RuntimeError, match="being read"):
            cat.request_sync("one", timeout=5)
        cat.send_sync("stop\n")
        reader.join()
        assert cat.request_sync("two", timeout=30) == "two"


@each_way
async def test_an_idle_reader_is_no_obstacle(start):
    async with start(["cat"], stdin=PIPE) as cat:
        await cat.send("1\n2\n3\n4\n")
        idle = aiter(cat.lines())
        assert await anext(idle) == "1"
        assert await anext(aiter(cat.lines())) == "2"
        assert await cat.read(2, timeout=30) == b"3\n"
        assert await anext(idle) == "4"
        assert await cat.request("5", timeout=30) == "5"
        await cat.send("6\n")
        cat.close_stdin()
        assert await collect(idle) == ["6"]


def test_nor_is_ones_own_idle_reader_of_the_other_stream(cuprum_world):
    cuprum_world.on("x", script=Script().err("first\n" * MIB).out("done"))
    with start(["x"]) as process, process.lines("stderr") as lines:
        assert next(lines) == "first"
        assert process.read_sync(4, timeout=9) == b"done"


def test_replies_of_every_shape():
    script = (
        r"read x; printf 'a\r\nextra\n'; read x; printf '\303'; sleep .05; printf '\251\n'; cat"
    )
    with start(shell(script), stdin=PIPE) as process:
        replies = [process.request_sync(line, timeout=30) for line in ("", "", "", "b\r", "c")]
    assert replies == ["a", "é", "", "b", "c"]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: p.expect_sync(timeout=1), TypeError, "at least one"),
        (lambda p: p.expect_sync(["a"], timeout=1), TypeError, "not list"),
        (lambda p: p.expect_sync(re.compile(b"a"), timeout=1), TypeError, "use read_until"),
        (lambda p: p.expect_sync("", timeout=1), ValueError, "empty"),
        (lambda p: p.read_until_sync(b"", timeout=1), ValueError, "empty"),
        (lambda p: p.read_until_sync(10, timeout=1), TypeError, "separator"),
        (lambda p: p.read_sync(-1, timeout=1), ValueError, "size"),
        (lambda p: p.read_available("stdin"), ValueError, "stream must be"),
        (lambda p: p.resize(24, 80), ValueError, "started with pty"),
        (lambda p: p.ready_sync(line="a", own=True, timeout=1), ValueError, "without port"),
        (lambda p: p.ready_sync(probe=True, timeout=1), TypeError, "callable"),
        (lambda p: p.ready_sync(probe=anyio.lowlevel.checkpoint, timeout=1), TypeError, "await"),
    ],
)
def test_mistakes(call, error, words, cuprum_world):
    cuprum_world.on("x", script=Script().hang())
    with start(cmd("x")) as process, pytest.raises(error, match=words):
        call(process)
