"""A process as a file: real libraries on both ends, and no half that passes for the whole."""

import array
import bz2
import csv
import gc
import gzip
import hashlib
import io
import lzma
import os
import random
import shutil
import signal
import sys
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from cuprum import (
    EOF,
    PIPE,
    CommandFailed,
    CuprumError,
    File,
    Outcome,
    OutputLimitExceeded,
    TimeoutExpired,
    cmd,
    shell,
    start,
)
from cuprum._engine.shared import Buffer
from cuprum.testing import Script
from cuprum.unittests.live.ways import each_way
from cuprum.unittests.support import eventually, in_time

MIB = 1 << 20
DATA = random.Random(0).randbytes(3 * MIB)
ROWS = [["plain", "é"], ["two\r\nlines", "a\rb"], ["", 'say "hi"\n']]
# It ignores the stop signal, so only the missing end of input can keep it from committing.
COMMITS = shell("trap '' TERM; touch ready; cat >tmp && mv tmp final")


class BoomError(Exception):
    pass


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data é").write_bytes(DATA)


def flood(size):
    """It leaves a file once the last byte is in the pipe."""
    return shell(f"head -c {size} /dev/zero; touch finished")


def test_a_tar_goes_through_gzip_and_back():
    with start(["gzip", "-1"], stdin=PIPE, stdout=File("a.tgz", atomic=True), grace=30) as process:
        with process.writer() as file, tarfile.open(fileobj=file, mode="w|") as archive:
            archive.add("data é")
    with start(["gzip", "-dc", "a.tgz"]) as process:
        with tarfile.open(fileobj=process.reader(), mode="r|") as archive:
            assert [(m.name, archive.extractfile(m).read()) for m in archive] == [("data é", DATA)]


def test_gzip_and_copyfileobj_on_both_ends_at_once():
    def write(file):
        with file, gzip.GzipFile(mode="wb", fileobj=file, compresslevel=1) as packed:
            shutil.copyfileobj(io.BytesIO(DATA * 3), packed)

    with start(["cat"], stdin=PIPE) as cat, ThreadPoolExecutor() as pool:
        written = pool.submit(write, cat.writer())
        assert gzip.GzipFile(fileobj=cat.reader()).read() == DATA * 3
        written.result()


@pytest.mark.parametrize("cr", [False, True, None])
def test_csv_is_exact(cr):
    with start(["cat"], stdin=PIPE) as cat:
        with io.TextIOWrapper(cat.writer(), "utf-8", newline="") as text:
            csv.writer(text).writerows(ROWS)
        if cr is None:
            lines = io.TextIOWrapper(cat.reader(), "utf-8", newline="")
        else:
            lines = cat.lines(keepends=True, cr=cr)
        assert list(csv.reader(lines)) == ROWS


def test_a_file_shares_the_position_with_the_other_reads():
    with start(["printf", "one\\ntwo\\nthree\\nfour"]) as process:
        assert next(process.lines()) == "one"
        with process.reader() as file:
            assert (file.read(0), file.readline(), file.read(2)) == (b"", b"two\n", b"th")
            assert process.read_until_sync("\n", timeout=30) == "ree\n"
            assert file.readinto(into := bytearray(2)) == 2 and into == b"fo"
        assert list(process.lines()) == ["ur"]


READS = {
    "all": lambda file: file.read(),
    "one part": lambda file: file.read(8 * MIB),
    "lines": list,
    "text": lambda file: io.TextIOWrapper(file, "utf-8").read(),
    "copy": lambda file: shutil.copyfileobj(file, io.BytesIO()),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    ("target", "options", "error"),
    [
        (shell("echo half; exec >&-; sleep 0.05; exit 3"), {}, CommandFailed),
        (shell("echo half; exit 3") | cmd("cat"), {}, CommandFailed),
        (shell("echo half; sleep 30"), {"timeout": 0.1, "check": False}, TimeoutExpired),
        (shell("(echo half; sleep 30) &"), {"drain": 0.05}, CuprumError),
    ],
)
def test_a_run_that_does_not_end_well_gives_no_end_of_file(read, target, options, error):
    with start(target, **options) as process, pytest.raises(error):
        READS[read](process.reader())


def test_nor_does_one_that_is_stopped():
    with ThreadPoolExecutor() as pool, start(shell("echo half; sleep 30"), grace=0.2) as process:
        reading = pool.submit(process.reader().read)
    with pytest.raises(CuprumError, match="still running when its block ended") as caught:
        reading.result()
    assert not isinstance(caught.value, EOFError)


def test_without_check_it_just_ends():
    with start(shell("echo half; exit 3"), check=False) as process:
        assert process.reader().read() == b"half\n"


def test_output_that_is_dropped_as_a_read_begins_is_not_taken_for_the_end(monkeypatch):
    def drop_first(buffer, start, end, between=Buffer.between):
        buffer.drop_before(buffer.end)
        return between(buffer, start, end)

    with start(flood(MIB // 2)) as process, process.reader() as file:
        process.wait_sync()
        monkeypatch.setattr(Buffer, "between", drop_first)
        with pytest.raises(OutputLimitExceeded, match="dropped"):
            file.read(10)


def test_reading_all_at_once_is_limited_but_reading_in_parts_is_not():
    with start(["cat", "data é"], max_output=MIB) as process, process.reader() as file:
        with pytest.raises(OutputLimitExceeded, match="max_output"):
            file.read()
        assert file.read(len(DATA) + 1) == DATA


SLOW_READS = {
    "file": lambda process: (file := process.reader()).read(1) and file,
    "read": lambda process: process.read_sync(1, timeout=30),
    "read_until": lambda process: process.read_until_sync("\0", timeout=30),
}


@pytest.mark.parametrize("read", SLOW_READS)
def test_the_child_waits_for_a_slow_caller_but_not_for_one_that_waits_for_it(read):
    with start(flood(8 * MIB)) as process:
        still_open = SLOW_READS[read](process)
        time.sleep(0.4)
        assert still_open and not os.path.exists("finished")
        assert process.wait_sync(30).ok


def test_a_slow_loop_of_reads_loses_no_frame(cuprum_world):
    frames = [bytes([n]) * 2 * MIB for n in range(12)]
    cuprum_world.on("video", script=Script().out(b"".join(frames)))
    with start(["video"], max_output=4 * MIB) as video, start(Script().hang().command()) as other:
        for frame in frames:
            assert video.read_sync(len(frame), timeout=1) == frame
            other.wait_sync(5)


def test_after_expect_the_child_runs_on():
    with start(flood(8 * MIB)) as process:
        process.read_sync(1, timeout=30)
        process.expect_sync("\0", timeout=30)
        eventually(lambda: os.path.exists("finished"))


@pytest.mark.parametrize(
    "then",
    [
        lambda cat: cat.send_sync(DATA, timeout=30),
        lambda cat: cat.writer().__enter__().writelines([DATA, DATA]),
        lambda cat: cat.send_sync(DATA, timeout=30) or cat.close_stdin() or [*cat.lines("stderr")],
    ],
)
def test_an_earlier_read_does_not_deadlock_a_write(then):
    with start(["cat"], stdin=PIPE) as cat, in_time():
        cat.send_sync("x")
        cat.read_sync(1, timeout=30)
        then(cat)
        assert len(cat.stop_sync().stdout_bytes) > 2 * MIB


@pytest.mark.parametrize("last", ["wait", "stderr"])
def test_nor_does_it_deadlock_a_wait(last):
    with start(flood(8 * MIB), timeout=30) as process:
        if last == "wait":
            with ThreadPoolExecutor() as pool:
                pool.submit(process.read_sync, 1, timeout=30).result()
            assert process.wait_sync().ok
        else:
            process.read_sync(1, timeout=30)
            assert list(process.lines("stderr")) == []


def test_a_reader_that_begins_during_a_wait_is_waited_for():
    with start(shell("read go; head -c 8000000 /dev/zero; touch finished"), stdin=PIPE) as process:
        file, waiter = process.reader(), threading.Thread(target=process.wait_sync)
        waiter.start()
        time.sleep(0.2)
        assert file.read(0) == b""
        process.send_sync("\n")
        time.sleep(0.4)
        assert not os.path.exists("finished") and len(file.read()) == 8_000_000
        waiter.join()


def raising_in(wrap, data):
    def write(process):
        with pytest.raises(BoomError), wrap(process.writer()) as file:
            file.write(data)
            file.flush()
            raise BoomError

    return write


def caught_inside(wrap, write=lambda wrapper: wrapper.write(b"half")):
    """These wrappers write a trailer on their way out, and leave the file open."""

    def abandon(process):
        with process.writer() as file, pytest.raises(BoomError), wrap(file) as wrapper:
            write(wrapper)
            raise BoomError

    return abandon


def raising_again(process):
    with pytest.raises(BoomError):
        try:
            raise BoomError
        except BoomError:
            with process.writer() as file:
                file.write(b"half")
                raise


ABANDONED = {
    "an earlier exception raised again": raising_again,
    "gzip caught": caught_inside(lambda file: gzip.GzipFile(mode="wb", fileobj=file)),
    "bzip2 caught": caught_inside(lambda file: bz2.BZ2File(file, "wb")),
    "xz caught": caught_inside(lambda file: lzma.LZMAFile(file, "wb")),  # noqa: SIM115
    "zip caught": caught_inside(lambda f: zipfile.ZipFile(f, "w"), lambda z: z.writestr("a", "b")),
    "tar caught": caught_inside(
        lambda file: tarfile.open(fileobj=file, mode="w|"),  # noqa: SIM115
        lambda archive: archive.add("ready"),
    ),
    "its own block": raising_in(lambda file: file, b"half"),
    "text": raising_in(lambda file: io.TextIOWrapper(file, "utf-8"), "half"),
    "gzip": raising_in(lambda file: gzip.GzipFile(mode="wb", fileobj=file), b"half"),
    "dropped": lambda process: process.writer().write(b"half"),
    "text dropped": lambda process: io.TextIOWrapper(process.writer(), "utf-8").write("half"),
    "buffer dropped": lambda process: io.BufferedWriter(process.writer()).write(b"half"),
}


@pytest.mark.parametrize("how", ABANDONED)
def test_half_an_input_gets_no_end(how):
    with pytest.raises(CuprumError, match="did not get all its input") as caught:
        with start(COMMITS, stdin=PIPE, grace=0.2) as process:
            eventually(lambda: os.path.exists("ready"))
            ABANDONED[how](process)
            gc.collect()
            process.close_stdin()
    assert caught.value.result.outcome is Outcome.STOPPED and not os.path.exists("final")


def test_an_interrupted_write_reaches_the_caller_through_a_wrapper():
    def interrupt(*_):
        raise BoomError

    previous = signal.signal(signal.SIGUSR1, interrupt)
    script = shell(f"head -c 1 >/dev/null; sleep 0.2; kill -USR1 {os.getpid()}; sleep 30")
    try:
        with start(script, stdin=PIPE) as process, in_time():
            with pytest.raises(BoomError), process.writer() as file:
                with gzip.GzipFile(mode="wb", fileobj=file, compresslevel=0) as packed:
                    packed.writelines([DATA] * 9)
            with pytest.raises(CuprumError, match="did not get all its input"):
                process.wait_sync()
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("how", ["through gzip", "flushed"])
def test_what_an_except_clause_writes_is_whole_once_more_has_followed(how):
    data = gzip.compress(DATA) if how == "flushed" else DATA
    with start(COMMITS, stdin=PIPE, grace=30) as process, process.writer() as file:
        with gzip.open(file, "wb", 0) if how == "through gzip" else nullcontext(file) as target:
            try:
                raise BoomError
            except BoomError:
                target.write(data)
        if how == "flushed":
            file.flush()
    assert gzip.decompress(Path("final").read_bytes()) == DATA


def test_a_writer_that_is_used_to_report_an_earlier_exception_works():
    try:
        raise BoomError
    except BoomError:
        with start(COMMITS, stdin=PIPE, grace=30) as process, process.writer() as file:
            file.write(b"whole")
    assert Path("final").read_bytes() == b"whole"


@pytest.mark.parametrize(("code", "error"), [(3, CommandFailed), (0, BrokenPipeError)])
def test_a_write_to_a_child_that_has_left_raises(code, error):
    with start(shell(f"head -c 1; exit {code}"), stdin=PIPE) as process, in_time():
        with pytest.raises(error), process.writer() as file:
            file.write(DATA)


def test_a_write_waits_while_the_child_is_behind():
    def write():
        with pytest.raises(BrokenPipeError), process.writer() as file:
            for _ in range(1000):
                written.append(file.write(DATA[: 64 << 10]))

    with start(["sleep", 30], stdin=PIPE) as process, ThreadPoolExecutor() as pool:
        written, writing = [], pool.submit(lambda: time.sleep(0.01) or write())
        eventually(lambda: sum(written) >= MIB)
        time.sleep(0.2)
        process.stop_sync()
        writing.result()
    assert sum(written) < 2 * MIB


def test_any_buffer_can_be_written_or_sent_and_then_changed():
    numbers, digest = array.array("i", range(600_000)), hashlib.md5()
    code = "import sys, hashlib; print(hashlib.md5(sys.stdin.buffer.read()).hexdigest())"
    with start([sys.executable, "-c", code], stdin=PIPE) as process:
        with process.writer() as file:
            for call in (file.write, process.send_sync):
                for data in (numbers, memoryview(numbers)[::3], b"", bytearray()):
                    call(data)
                    digest.update(bytes(data))
                    numbers[0] += 1
        assert process.wait_sync().stdout == digest.hexdigest() + "\n"


def test_bad_use():
    with start(["cat"], stdin=PIPE) as cat:
        with cat.reader() as file, cat.reader("stderr"):
            for second in (cat.reader, cat.lines, cat.chunks):
                with pytest.raises(RuntimeError, match="already has a reader"):
                    second()
            with pytest.raises(io.UnsupportedOperation):
                file.fileno()
        with pytest.raises(ValueError, match="closed file"):
            file.read(1)
        with cat.writer() as file:
            with pytest.raises(ValueError, match="already given a writer"):
                cat.writer()
            with pytest.raises(TypeError, match="bytes-like"):
                file.write("text")
        with pytest.raises(ValueError, match="closed file"):
            file.write(b"x")
        assert cat.wait_sync().ok
    with start(["true"]) as process, pytest.raises(ValueError, match="stdin=PIPE"):
        process.writer()


@each_way
async def test_eof_matches_only_a_clean_end(start, cuprum_world):
    talk = Script().out("one> ").sleep(5).out("rest é")
    async with start(talk.command()) as process:
        assert (await process.expect(EOF, "> ", timeout=1)).index == 1
        with pytest.raises(TimeoutError, match="EOF"):
            await process.expect(EOF, timeout=1)
        found = await process.expect("> ", EOF, timeout=9)
        assert (found.index, found.before, found.match[0]) == (1, "rest é", "")
        assert (await process.expect(EOF, timeout=0)).before == ""
    async with start(talk.exit(3).command()) as process:
        with pytest.raises(CommandFailed):
            await process.expect(EOF, timeout=9)
