"""No reader takes a cut for the end, and no writer passes one on as the end."""

import gzip
import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

import cuprum
from cuprum import PIPE, CommandFailed, CuprumError, Outcome, shell, start
from cuprum.unittests.live.ways import collect, each_way
from cuprum.unittests.support import eventually, in_time, kill_own, written

READERS = {
    "lines": lambda process: list(process.lines()),
    "chunks": lambda process: list(process.chunks()),
    "reader": lambda process: process.reader().read(),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)
SERVER = shell("echo half; sleep 30")


@each_reader
@pytest.mark.parametrize("check", [True, False])
def test_it_raises_after_a_job_was_cut_off(via, read, check):
    with start(shell("echo half; sleep 30 &"), via=via, drain=0.05, check=check) as process:
        with pytest.raises(CuprumError, match="background job"):
            read(process)


@each_reader
def test_it_raises_after_a_daemons_pipe_was_closed(via, read):
    daemon = shell("mkfifo up; setsid sh -c 'echo $$ >pid; echo >up; exec sleep 30' & cat up")
    with start(daemon, via=via, drain=0.2) as process:
        with pytest.raises(CuprumError, match="still held its output"):
            read(process)
    kill_own(*written(Path("pid")))


def test_leftovers_asks_for_that_cut_but_does_not_make_a_file_whole(via):
    options = {"via": via, "drain": 0.05, "leftovers": "group"}
    with start(shell("echo half; sleep 30 &"), **options) as process:
        assert list(process.lines()) == ["half"]
        with pytest.raises(CuprumError, match="still held its output"):
            process.reader().read()


@each_way
async def test_one_that_is_read_after_its_block_raises(start, via):
    async with start(SERVER, via=via) as process:
        await process.ready(line="half", timeout=30)
        made_inside = process.chunks()
    for late in (made_inside, process.lines()):
        with pytest.raises(CuprumError, match="inside the block"):
            await collect(late)


def test_so_does_one_that_the_block_had_only_begun():
    with start(SERVER) as process:
        chunks = process.chunks()
        assert next(chunks) == b"half\n"
    with pytest.raises(CuprumError, match="inside the block"):
        next(chunks)


def test_and_one_of_a_sessions_detached_script():
    with cuprum.shell_session() as session:
        chunks = session.detach("sleep 30").chunks()
    with pytest.raises(CuprumError, match="inside the block"):
        list(chunks)


def test_after_a_whole_run_or_a_call_of_stop_it_just_ends():
    with start(["echo", "whole"]) as whole, start(SERVER) as stopped:
        whole.wait_sync()
        stopped.ready_sync(line="half", timeout=30)
        stopped.stop_sync()
    assert [*whole.lines(), *stopped.lines()] == ["whole", "half"]


def test_a_thread_that_follows_a_server_just_ends(via):
    lines, has_left = [], threading.Event()

    def follow():
        for line in process.lines():
            lines.append(line)
            has_left.wait(30)

    with ThreadPoolExecutor() as pool:
        with start(SERVER, via=via) as process:
            following = pool.submit(follow)
            eventually(lambda: lines)
        has_left.set()
        following.result()
    assert lines == ["half"]


def test_so_does_a_task(loop):
    async def main():
        async def follow():
            async for line in process.lines():
                lines.append(line)
                has_line.set()

        lines, has_line = [], anyio.Event()
        async with anyio.create_task_group() as tasks, start(SERVER) as process:
            tasks.start_soon(follow)
            await has_line.wait()
        return lines

    assert loop(main) == ["half"]


# A library that stops reading before the end


def unpack(process):
    with tarfile.open(fileobj=process.reader(), mode="r|") as archive:
        return archive.getnames()


@pytest.mark.parametrize("is_async", [False, True])
def test_the_block_judges_the_exit_that_comes_after_the_last_read(via, is_async):
    Path("file").write_text("data")
    late_failure = shell("tar cf - file; sleep 0.2; echo crc error >&2; exit 1")

    async def main():
        async with start(late_failure, via=via, grace=30) as process:
            unpack(process)

    with pytest.raises(CommandFailed, match="crc error"):
        if is_async:
            anyio.run(main)
        with start(late_failure, via=via, grace=30) as process:
            assert unpack(process) == ["file"]


@pytest.mark.parametrize("given", [{}, {"input": ""}])
def test_if_much_more_comes_the_caller_has_had_enough(via, given):
    with in_time(), start(["yes"], via=via, grace=30, **given) as process:
        assert process.reader().read(4) == b"y\ny\n"
    assert process.poll().outcome is Outcome.STOPPED


@pytest.mark.parametrize("options", [{"grace": 0.1}, {"grace": None}, {"grace": 30, "stdin": PIPE}])
def test_a_server_that_is_read_as_a_file_is_stopped_quietly(options):
    with in_time(), start(SERVER, **options) as process:
        assert process.reader().readline() == b"half\n"
    assert process.poll().outcome is Outcome.STOPPED


@pytest.mark.parametrize("take", [io.IOBase.readlines, next, lambda file: file.readline(10**9)])
def test_a_line_of_a_file_is_held_to_max_output(via, take):
    with start(shell("echo 0123456789; cat /dev/zero"), via=via, max_output=10) as process:
        file = process.reader()
        assert (file.readline(), file.readline(3)) == (b"0123456789\n", bytes(3))
        with pytest.raises(cuprum.OutputLimitExceeded, match="max_output=10"):
            take(file)


# Writers

COMMITS = shell("trap '' TERM; cat >part && mv part whole")


class Framed:
    """A wrapper in a format of its own, which writes its trailer however its block ends."""

    def __init__(self, file):
        self.write = file.write

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.write(b"END")


WRAPPERS = {
    "unknown": Framed,
    "gzip": lambda file: gzip.GzipFile(fileobj=file, mode="wb"),
    "zip": lambda file: zipfile.ZipFile(file, "w"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("closed_by", ["close", "close_stdin"])
def test_a_trailer_that_is_written_during_an_exception_abandons_the_input(via, wrapper, closed_by):
    with start(COMMITS, stdin=PIPE, via=via, grace=0.05) as process:
        file = process.writer()
        with suppress(ZeroDivisionError), wrapper(file):
            raise ZeroDivisionError
        with pytest.raises(CuprumError, match=r"did not get all its input.*flush"):
            file.close() if closed_by == "close" else process.close_stdin()
        with pytest.raises(CuprumError, match="did not get all its input"):
            process.wait_sync()
    assert not Path("whole").exists()


def test_flush_waits_after_a_large_send():
    size = 1 << 20
    script = shell(f"head -c {size} >/dev/null; sleep 0.2; touch reading; cat >/dev/null")
    with start(script, stdin=PIPE) as process, process.writer() as file:
        process.send_sync(bytes(size))
        file.write(bytes(size))
        file.flush()
        assert Path("reading").exists()
