"""Input: the order of what is sent, batches from an iterable, and secrets."""

import os
import signal
import threading
from itertools import count

import anyio
import pytest

import cuprum
from cuprum import PIPE, CommandFailed, Secret, shell, start
from cuprum._engine.streams import Input
from cuprum._host import native
from cuprum._system.posix import pipes
from cuprum.unittests.support import GENEROUS, eventually, in_time, run_program


@pytest.fixture
def before_our_write(monkeypatch):
    """Calls that happen between this thread's decision to write and its system call."""

    def write(end, data, real=native.os.write):
        if calls and threading.get_ident() == threading.main_thread().ident:
            calls.pop()(end)
        return real(end, data)

    calls = []
    monkeypatch.setattr(native.os, "write", write)
    yield calls
    assert not calls


def test_a_number_is_not_given_up_while_a_caller_may_write_to_it(before_our_write, tmp_path):
    def end_the_run_and_reuse_numbers(end):
        cat.stop_sync()
        while not files or files[-1].fileno() < end:
            files.append(open(tmp_path / "file of the host", "ab"))  # noqa: SIM115

    files = []
    with start(["cat"], stdin=PIPE) as cat:
        before_our_write.append(end_the_run_and_reuse_numbers)
        cat.send_sync("for cat")
    for file in files:
        file.close()
    assert (tmp_path / "file of the host").read_bytes() == b""


def test_a_short_piece_never_lands_inside_a_long_one(before_our_write):
    def send_from_another_thread(end):
        other.start()
        eventually(lambda: cat._run.input.unwritten)
        with pytest.raises(TimeoutError):
            cat.read_sync(1, timeout=0.1)

    with start(["cat"], stdin=PIPE) as cat:
        other = threading.Thread(target=cat.send_sync, args=[b"x" * 1_000_000])
        before_our_write.append(send_from_another_thread)
        cat.send_sync("short")
        assert cat.read_sync(1_000_005, timeout=30) == b"short" + b"x" * 1_000_000
        other.join()


def test_nor_does_it_overtake_one_that_is_queued(monkeypatch):
    with start(["cat"], stdin=PIPE) as cat:
        with monkeypatch.context() as patch:
            patch.setattr(Input, "write", lambda self: None)
            for piece in (b"x" * 5000, b"never queued"):
                with pytest.raises(TimeoutError):
                    cat.send_sync(piece, timeout=0.01)
        cat.close_stdin()
        assert cat.wait_sync().stdout == "x" * 5000


def test_a_signal_handler_may_send_in_the_middle_of_a_send(before_our_write):
    with start(["cat"], stdin=PIPE) as cat:
        before_our_write.append(lambda end: cat.send_sync(b"x" * 5000, timeout=GENEROUS))
        cat.send_sync("short")
        assert cat.read_sync(5005, timeout=30) == b"x" * 5000 + b"short"


def test_input_does_not_overtake_a_signal(before_our_write):
    with start(["cat"], stdin=PIPE) as cat:
        cat.signal(signal.SIGCONT)
        before_our_write.append(lambda end: pytest.fail("the caller's thread wrote it"))
        assert cat.request_sync("after", timeout=30) == "after"
        before_our_write.clear()


def test_input_does_not_overtake_a_new_size():
    with start(shell("while read line; do stty size; done"), stdin=PIPE, pty=True) as process:
        for rows in range(10, 40):
            process.resize(rows, 99)
            process.send_sync("\n")
            assert f"{rows} 99" in process.read_until_sync(" 99", timeout=30)


def test_a_loop_of_sends_lets_other_tasks_run(loop):
    async def main():
        async def note():
            noted.append(None)

        async with start(["wc"], stdin=PIPE) as process, anyio.create_task_group() as group:
            group.start_soon(note)
            # Only some sends give up a turn, and trio runs the tasks of one turn in random order.
            for _ in range(40):
                await process.send("x")
            assert noted

    noted = []
    loop(main)


@pytest.mark.parametrize("model", ["here", "macOS"])
def test_a_host_with_the_default_sigpipe_survives(model):
    assert run_program("live/send_to_a_deaf_child", model) == ["refused"]


def test_a_forked_child_cannot_write_to_its_parents_run():
    assert run_program("live/send_from_a_fork") == ["refused"]


def test_lines_that_come_before_a_pause_reach_the_child(run, tmp_path):
    def bursts():
        total = 0
        for size in (1, 2, 255, 256, 257, 1, 20_000, 1):
            yield from ["x\n"] * size
            total += 2 * size
            eventually(lambda total=total: os.path.getsize(path) == total)

    run(["cat"], input=bursts(), stdout=(path := tmp_path / "out"))
    assert path.read_text() == "x\n" * 20_773


def test_many_lines_take_few_writes_and_arrive_in_order(run, monkeypatch):
    def write(end, data, real=pipes._write):
        writes.append(len(data))
        return real(end, data)

    kinds = [str, str.encode, lambda text: bytearray(text.encode()), "é\udc80{}".format]
    lines, writes = [kinds[n % 4](f"{n}\n") for n in range(40_000)], []
    monkeypatch.setattr(pipes, "_write", write)
    assert run(["cat"], input=iter(lines)).stdout == run(["cat"], input=lines).stdout
    assert len(writes) < 2000 and max(writes) < 2 << 20


def test_drawing_stops_when_the_pipe_is_full_or_the_run_is_over(run):
    drawn = count()
    with pytest.raises(cuprum.TimeoutExpired):
        run(["sleep", 30], input=("x" * 100_000 for _ in drawn), timeout=0.2)
    assert next(drawn) < 20
    slow = (threading.Event().wait(0.1) or "x" for _ in count())
    with in_time(), pytest.raises(cuprum.TimeoutExpired):
        run(["sleep", 30], input=slow, timeout=0.3)


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: [s], lambda s: iter(["", "", s])])
def test_a_secret_as_input(run, wrap):
    with pytest.raises(CommandFailed, match=r"stderr \| \*\*\*$") as caught:
        run(shell("cat >&2; exit 1"), input=wrap(Secret("hunter2")))
    assert (caught.value.stderr, caught.value.result.excerpt(stream="stderr")) == ("hunter2", "***")
    assert run(["cat"], input=wrap(Secret(b"\xff\xfekey"))).stdout_bytes == b"\xff\xfekey"
