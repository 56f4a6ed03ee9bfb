"""Whatever the caller's own code raises stops the run, and reaches the caller."""

import os
import signal
import sys
import time

import pytest

import cuprum
from cuprum import File, Secret, shell
from cuprum.unittests.live.ways import every_way
from cuprum.unittests.support import GENEROUS, in_time, program, started

TALKER = shell("echo one; echo two; sleep 30")


class Odd(BaseException):
    pass


def raising(error):
    def callback(_):
        raise error

    def pieces():
        yield "half"
        raise error

    return [{"on_line": callback}, {"stdout": callback}, {"input": pieces()}]


@pytest.mark.parametrize("kind", [SystemExit, Odd, StopIteration])
def test_in_a_run(kind):
    for options in raising(error := kind())[: 2 if kind is StopIteration else 3]:
        with in_time(), pytest.raises(kind) as caught:
            cuprum.run_sync(TALKER, retry=None, **options)
        assert caught.value is error


@every_way
async def test_in_a_live_process(start):
    for kind in (SystemExit, Odd, KeyboardInterrupt):
        for options in raising(error := kind()):
            with in_time(), pytest.raises(kind) as caught:
                async with start(TALKER, **options) as process:
                    await process.wait()
            assert caught.value is error


def test_in_a_block_that_never_waits(loop):
    import anyio

    async def main():
        for options in (*raising(SystemExit(3)), {"input": pieces()}):
            with pytest.raises(SystemExit, match="3"):
                async with cuprum.start(TALKER, **options) as process:
                    while process.tree():
                        await anyio.sleep(0.01)

    async def pieces():
        yield "half"
        sys.exit(3)

    with in_time():
        loop(main)


@pytest.mark.parametrize("event", ["Started", "Finished"])
def test_an_observer_that_exits(event):
    def observe(happened):
        if type(happened).__name__ == event:
            sys.exit(3)

    with cuprum.scope(observe=observe), in_time():
        with pytest.raises(SystemExit), cuprum.start(["sleep", 0.1]) as process:
            process.wait_sync()
        with pytest.raises(SystemExit):
            cuprum.run_sync(["sleep", 0.1])


def test_no_wait_for_a_stuck_callback_outlasts_a_second_ctrl_c():
    with in_time(), started(program("honesty/stuck_on_line")) as host:
        assert host.stdout.readline() == "stuck\n"
        for _ in range(2):
            time.sleep(0.3)
            os.kill(host.pid, signal.SIGINT)
        assert (host.stdout.read(), host.wait(GENEROUS)) == ("left\n", 0)


def test_a_run_whose_atomic_file_a_second_ctrl_c_discards_is_cancelled():
    with in_time(), started(program("honesty/stuck_observer")) as host:
        assert host.stdout.readline() == "stuck\n"
        for _ in range(2):
            time.sleep(0.3)
            os.kill(host.pid, signal.SIGINT)
        assert (host.stdout.read(), host.wait(GENEROUS)) == ("CANCELLED []\n", 0)


# What they are shown of a secret

LEAK = shell('echo "token $1."; echo "token $1." >&2', Secret("hunter2"))


@pytest.mark.parametrize(
    ("options", "watched", "stored"),
    [
        ({}, "***", "hunter2"),
        ({"mask_output": False}, "hunter2", "hunter2"),
        ({"mask_output": True}, "***", "***"),
    ],
)
def test_what_is_watched_is_masked_and_data_is_exact(run, capsys, options, watched, stored):
    lines, sink = [], bytearray()
    stdout = [cuprum.CAPTURE, sink.extend, File("out")]
    result = run(LEAK, echo=True, on_line=lines.append, stdout=stdout, **options)
    assert lines == [f"token {watched}."] * 2
    assert tuple(capsys.readouterr()) == (f"token {watched}.\n",) * 2
    with open("out", "rb") as file:
        assert sink == file.read() == f"token {stored}.\n".encode()
    assert result.stdout == "token hunter2.\n"


def test_on_line_masks_a_secret_that_base64_has_wrapped(run):
    lines = []
    run(shell('printf "%050d%s" 0 "$1" | base64', Secret("correct horse")), on_line=lines.append)
    assert "***" in "".join(lines) and "vcnJlY3" not in lines[0] and "JyZWN0" not in lines[0]
    assert len("".join(lines)) < 76


def test_a_secret_that_a_script_was_sent_stays_masked_in_its_session():
    with cuprum.shell_session() as session:
        session.run_sync("read one", input=iter([Secret("hunter1") + "\n"]))
        job = session.detach("cat >two", stdin=cuprum.PIPE)
        job.send_sync(Secret("hunter2"))
        job.close_stdin()
        job.wait_sync()
        assert session.run_sync("echo $one $(cat two)").excerpt() == "*** ***\n"
