"""Runs that write to one place keep their lines whole, and a stalled reader holds up only them."""

import asyncio
import gzip
import io
import json
import os
import random
import socket
import sys
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

import cuprum
from cuprum import STDOUT, File, Job, run_many_sync, shell
from cuprum.unittests.support import GENEROUS, python, run_program

# It writes in blocks that end in the middle of a line, and lets the other job in between.
WRITER = """
    import json, os, sys, time
    data = "".join(json.dumps([sys.argv[1], n, "x" * 90]) + "\\n" for n in range(400)).encode()
    for start in range(0, len(data), 4096):
        os.write(1, data[start : start + 4096])
        time.sleep(0.01)
"""
WRITERS = [python(WRITER, name) for name in "ab"]


def assert_whole(text):
    rows = [json.loads(line)[:2] for line in text.splitlines()]
    assert sorted(rows) == [[name, n] for name in "ab" for n in range(400)]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("place", ["File", "File of each job", "open file", "sink"])
def test_the_lines_of_a_batch_are_not_mixed(place, is_async):
    with open("log", "ab") as file:
        sinks = {"open file": file, "sink": lambda data: os.write(file.fileno(), data)}
        options = {"stdout": sinks.get(place, File("log", append=True))}
        targets = WRITERS
        if place == "File of each job":
            targets, options = [Job(each, **options) for each in WRITERS], {}
        if is_async:
            asyncio.run(cuprum.run_many(targets, limit=2, **options))
        else:
            run_many_sync(targets, limit=2, **options)
    assert_whole(Path("log").read_text())


@pytest.mark.parametrize("is_async", [False, True])
def test_data_that_jobs_share_comes_one_whole_run_at_a_time(via, is_async):
    parts = [random.Random(n).randbytes(3 << 20) for n in range(4)]
    jobs = [cuprum.Job(["gzip", "-1"], input=part) for part in parts]
    options = {"limit": 4, "stdout": File("all.gz", append=True), "via": via}
    asyncio.run(cuprum.run_many(jobs, **options)) if is_async else run_many_sync(jobs, **options)
    data = gzip.decompress(Path("all.gz").read_bytes())
    assert {data[n : n + (3 << 20)] for n in range(0, len(data), 3 << 20)} == set(parts)


@pytest.mark.parametrize("options", [{"stdout": cuprum.INHERIT}, {"echo": True}])
def test_our_own_streams_get_whole_lines(capfd, options):
    first = shell("printf 'one '; touch began; until [ -e done ]; do sleep 0.01; done; echo line")
    second = shell("until [ -e began ]; do sleep 0.01; done; sleep 0.1; echo another")
    run_many_sync(
        [first, second], limit=2, timeout=30, on_result=lambda *_: Path("done").touch(), **options
    )
    assert capfd.readouterr().out == "another\none line\n"


def test_a_last_line_of_a_log_gets_an_ending_only_if_another_job_follows():
    for name, count, limit in [("two", 2, 2), ("one", 1, 2), ("in turn", 2, 1)]:
        log = File(name, append=True)
        run_many_sync([["printf", "half"]] * count, limit=limit, stdout=log, stderr=STDOUT)
    texts = [Path(name).read_text() for name in ("two", "one", "in turn")]
    assert texts == ["half\nhalf", "half", "halfhalf"]


def test_a_job_that_is_kept_goes_on_writing_to_the_log():
    job, log = shell("(sleep 0.1; echo later) &"), File("log", append=True)
    run_many_sync([job], limit=2, stdout=log, stderr=log, leftovers="keep", drain=0)
    cuprum.run_sync(shell("until [ -s log ]; do sleep 0.02; done"), timeout=GENEROUS)
    assert Path("log").read_text() == "later\n"


def terminal():
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    return ours, theirs


KINDS = {
    "pipe": os.pipe,
    "socket": lambda: [each.detach() for each in socket.socketpair()],
    "terminal": terminal,
}


@contextmanager
def stalled(name, kind="pipe"):
    """Puts it in place of the host's stream, and yields a call that reads so many bytes of it."""
    ours, theirs = KINDS[kind]()
    with open(ours, "rb") as reader, open(theirs, "w") as writer, ThreadPoolExecutor() as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, name, writer)
            yield lambda size: pool.submit(reader.read, size)


@pytest.mark.parametrize("kind", KINDS)
def test_an_echo_to_a_stalled_reader_holds_up_that_run_alone(loop, kind):
    async def echo():
        assert (await cuprum.run(["head", "-c", size, "/dev/zero"], echo=True)).ok

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(echo)
            for _ in range(3):
                assert (await cuprum.run(["sleep", 0.03])).ok
            reading = read(size)
        return reading.result()

    size = 1_000_000
    with stalled("stdout", kind) as read:
        assert loop(main) == bytes(size)


def test_a_stalled_run_can_be_cancelled_and_so_can_a_stalled_trace(loop):
    async def main():
        for options in ({"echo": True}, {"trace": True}, {"dry_run": True}):
            with anyio.move_on_after(0.15) as scope:
                await cuprum.run(shell("seq 100000 >&2", "x" * 100_000), **options)
            assert scope.cancelled_caught

    with stalled("stderr"):
        loop(main)


def test_long_labelled_lines_stay_whole_through_a_full_pipe():
    jobs = [Job(python(f"print('{name}' * 200_000)"), label=name) for name in "ab"]
    with stalled("stdout") as read, ThreadPoolExecutor() as pool:
        batch = pool.submit(run_many_sync, jobs, limit=2, echo=True)
        cuprum.run_sync(["sleep", 0.3])
        lines = io.BytesIO(read(2 * 200_005).result()).readlines()
        assert batch.result().ok
    assert sorted(lines) == [b"[%c] %b\n" % (name, bytes([name]) * 200_000) for name in b"ab"]


def test_so_does_an_inherited_stream_with_a_pty():
    assert run_program("honesty/stalled_inherited_stream") == ["False", "True"]
