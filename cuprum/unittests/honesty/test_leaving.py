"""Leaving the block of a live process loses nothing without saying so."""

import asyncio
import gzip
import os
import pickle
from operator import attrgetter
from pathlib import Path

import anyio
import pytest

import cuprum
from cuprum import CAPTURE, DEVNULL, PIPE, CommandFailed, CuprumError, File, Keep, Outcome, shell
from cuprum.unittests.live.ways import collect, each_way
from cuprum.unittests.support import in_time

ATOMIC = File("out", atomic=True)
SLOW_GZIP = shell("sleep 0.1; gzip")


@each_way
async def test_a_process_whose_input_is_closed_is_waited_for_beyond_the_grace(start, via):
    async with start(SLOW_GZIP, stdin=PIPE, stdout=ATOMIC, grace=0, via=via) as process:
        await process.send("data")
        process.close_stdin()
    assert gzip.decompress(Path("out").read_bytes()) == b"data" and process.poll().ok


@each_way
async def test_that_wait_is_under_its_own_timeout(start):
    with in_time(), pytest.raises(cuprum.TimeoutExpired):
        async with start(["sleep", 30], stdin=PIPE, timeout=0.3, grace=0) as process:
            process.close_stdin()


@pytest.mark.parametrize("owner", ["start", "session"])
def test_and_it_can_be_cancelled(loop, owner):
    async def main():
        with anyio.move_on_after(0.3) as scope:
            if owner == "start":
                async with cuprum.start(["sleep", 30], stdin=PIPE) as process:
                    process.close_stdin()
            else:
                async with cuprum.shell_session() as session:
                    session.detach("sleep 30", stdin=PIPE).close_stdin()
        return scope.cancelled_caught

    with in_time():
        assert loop(main)


@each_way
async def test_the_grace_is_for_one_that_was_given_all_its_input_at_the_start(start):
    Path("in").write_text("data")
    for given in ({"input": "data"}, {"input": iter("data")}, {"stdin": Path("in")}):
        async with start(SLOW_GZIP, stdout=Path("out"), grace=30, **given):
            pass
        assert gzip.decompress(Path("out").read_bytes()) == b"data"


@each_way
async def test_an_open_reader_does_not_hold_it_back_meanwhile(start):
    async with start(["seq", 10**6], input="", stdout=[CAPTURE, ATOMIC], grace=10) as process:
        lines = process.lines()
        assert await anext(lines) == "1"
    assert Path("out").read_text().endswith("\n1000000\n")


@each_way
async def test_its_failure_is_raised(start):
    with pytest.raises(CommandFailed, match="code 3"):
        async with start(shell("cat; sleep 0.1; exit 3"), stdin=PIPE, grace=30) as process:
            process.close_stdin()


@each_way
async def test_stopping_it_after_the_grace_raises_wherever_its_output_goes(start):
    for stdout in (Path("out"), ATOMIC, CAPTURE, DEVNULL):
        with in_time(), pytest.raises(CuprumError, match=r"still at work.*wait\(\)") as caught:
            async with start(["sleep", 30], input="data", stdout=stdout, grace=0.1):
                pass
        assert caught.value.result.outcome is Outcome.STOPPED


@each_way
async def test_discarding_an_atomic_file_raises(start):
    for options in ({"stdout": ATOMIC, "stdin": PIPE}, {"stderr": ATOMIC}):
        with in_time(), pytest.raises(CuprumError, match=r"out' was not replaced.*wait"):
            async with start(["sleep", 30], grace=30, **options):
                pass
    assert os.listdir() == []


@each_way
async def test_what_loses_nothing_or_was_asked_for_is_stopped_at_once_and_quietly(start):
    with in_time():
        async with start(["sleep", 30], stdout=Path("log"), grace=30):
            pass
        async with start(["sleep", 30], input="", stdout=ATOMIC, grace=30) as process:
            await process.stop()
        with pytest.raises(ZeroDivisionError):
            async with start(["sleep", 30], input="", stdout=ATOMIC, grace=30):
                raise ZeroDivisionError
    assert process.poll().outcome is Outcome.STOPPED and os.listdir() == ["log"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_sessions_block_does_the_same_for_its_detached_scripts(is_async):
    def detach_both(session):
        session.detach("sleep 0.1; cat", input="data", stdout=File("whole", atomic=True))
        session.detach("sleep 30", stdout=ATOMIC)

    async def main():
        async with cuprum.shell_session(grace=10) as session:
            detach_both(session)

    with pytest.raises(CuprumError, match="out' was not replaced"):
        if is_async:
            asyncio.run(main())
        with cuprum.shell_session(grace=10) as session:
            detach_both(session)
    assert os.listdir() == ["whole"] and Path("whole").read_text() == "data"


# What the result keeps


def numbers(count):
    return "".join(f"{n}\n" for n in range(1, count + 1))


@each_way
async def test_output_that_nobody_has_read_is_kept_whole(start):
    async with start(shell("seq 100000; seq 100000 >&2")) as process:
        result = await process.wait()
    assert result.stdout == result.stderr == numbers(100_000) and not result.truncated


def assert_cut_at_line_ends(result, count):
    head, marker, tail = result.stdout.partition(f"[... {result.dropped} bytes omitted ...]\n")
    whole = numbers(count)
    assert marker and result.truncated and len(head) + result.dropped + len(tail) == len(whole)
    assert whole.startswith(head) and head.endswith("\n") and whole.endswith(f"\n{tail}")
    assert result.stdout_bytes == (head + tail).encode()
    return tail


@each_way
async def test_a_cut_that_nobody_asked_for_has_a_marker_and_makes_up_no_line(start):
    async with start(shell("seq 100000; read go"), stdin=PIPE) as process:
        await process.expect("100000\n", timeout=30)
        await process.send("\n")
        assert await collect(process.lines()) == []
        assert_cut_at_line_ends(await process.wait(), 100_000)


@each_way
async def test_stdout_raises_if_some_that_nobody_had_read_was_dropped(start, via):
    async with start(["seq", 3_000_000], via=via) as process:
        result = await process.wait()
    for each in (result, pickle.loads(pickle.dumps(result))):
        for take in (attrgetter("stdout"), attrgetter("stdout_bytes"), cuprum.Result.json):
            with pytest.raises(cuprum.OutputLimitExceeded, match="keep=") as caught:
                take(each)
            assert caught.value.result is each
    assert result.ok and result.truncated and "truncated" in repr(result)


def test_an_excerpt_and_an_error_still_have_the_newest_of_it():
    flood = shell("echo first; head -c 17000000 /dev/zero | tr '\\0' x; echo; echo last; exit 1")
    with pytest.raises(CommandFailed) as caught, cuprum.start(flood) as process:
        process.wait_sync()
    for text in (caught.value.stdout, caught.value.result.excerpt()):
        assert text.startswith("first\n[... ") and text.endswith("\nlast\n")


def test_a_cut_that_was_asked_for_stays_exact():
    with cuprum.start(["seq", 100_000], keep=Keep(3, 3)) as process:
        assert process.wait_sync().stdout == "1\n200\n"
