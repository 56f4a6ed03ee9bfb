"""Composition together with limits, batches, scopes and masking."""

import asyncio
import io
import os
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuprum
from cuprum import Secret, as_file, cmd, run_many_sync, run_sync, scope, shell, transform
from cuprum._core.usage import Counters, Ledger, ProcessSample, Rusage
from cuprum.unittests.support import program

SECRET = Secret("hunter2hunter2")


def test_a_stage_that_was_sampled_before_it_was_recorded_counts_once():
    ledger = Ledger()
    ledger = ledger.with_sample([ProcessSample(7, 1, 0, "a", None, False, Counters(cpu=10))], 1)
    ledger = ledger.with_sample([ProcessSample(7, 1, 0, "a", 1, True, Counters(cpu=300))], 1)
    ledger = ledger.with_exit(1, Rusage(310, 0))
    assert ledger.use().cpu_time == 310


def test_a_callback_that_raises_again_does_not_hide_what_ended_the_batch():
    seen = []

    def must_pass(index, result):
        seen.append(index)
        raise RuntimeError(result.outcome.name)

    targets = [["sleep", 30], ["sleep", 30], ["false"]]
    with pytest.raises(RuntimeError, match="FAILED"):
        run_many_sync(targets, limit=3, on_result=must_pass)
    assert seen == [2, 0, 1]


def test_a_later_attempt_waits_for_descriptors_too(tmp_path):
    assert run_sync(program("compose/many_later_attempts"), cwd=tmp_path, timeout=50).ok


def test_a_scope_masks_what_the_standard_functions_pass_on(capfd, tmp_path):
    from cuprum import subprocess

    with scope(mask_output=True, env={"T": SECRET}), open(tmp_path / "log", "w") as log:
        subprocess.run("echo $T; echo $T >&2", shell=True, stderr=log)
    assert (capfd.readouterr().out, (tmp_path / "log").read_text()) == ("***\n", "***\n")


def test_a_line_that_was_cut_inside_a_secret_is_masked():
    lines = []
    command = shell("printf 'token hunter2hunte'; sleep 30", env={"T": SECRET})
    with cuprum.start(command, mask_output=True, on_line=lines.append) as process:
        process.expect_sync("hunte", timeout=30)
    assert lines == ["token ***"]


@pytest.mark.parametrize("errors", ["replace", "ignore", "strict"])
def test_a_binary_secret_reaches_its_file_exactly(errors):
    key = b"\xff\xfekey"
    assert run_sync(cmd("cat", as_file(Secret(key))), errors=errors).stdout_bytes == key


def test_what_a_transform_writes_is_progress(tmp_path):
    def slowly(_):
        for _ in range(30):
            time.sleep(0.05)
            yield "x"

    run_sync(transform(slowly), stdout=tmp_path / "out", idle_timeout=1)
    assert (tmp_path / "out").read_text() == "x" * 30


def test_a_substituted_command_has_its_environment_in_every_script_of_a_session(monkeypatch):
    monkeypatch.setenv("INHERITED", "a")
    source = as_file(shell('echo "$INHERITED$SESSION$OWN"'))
    with cuprum.shell_session(env={"SESSION": "b"}, timeout=30) as session:
        answers = [session.run_sync('cat "$1"', source, env={"OWN": n}).stdout for n in "12"]
    assert answers == ["ab1\n", "ab2\n"]


@pytest.mark.parametrize("buffering", [-1, 0], ids=["buffered", "raw"])
def test_labelled_lines_are_written_in_pieces_that_a_shared_pipe_keeps_whole(
    buffering, monkeypatch
):
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # It keeps each write apart.
    with ours, theirs, open(theirs.fileno(), "wb", buffering, closefd=False) as file:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(file, "utf-8"))
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(list, iter(lambda: ours.recv(1 << 20), b"end"))
            run_sync(["seq", 30_000], label="a", echo=True)
            theirs.send(b"end")
    writes = reading.result()
    assert all(len(each) <= select.PIPE_BUF and each.endswith(b"\n") for each in writes)
    assert b"".join(writes) == b"".join(b"[a] %d\n" % n for n in range(1, 30_001))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_first_transform_leaves_later_input_to_its_owner(blocking):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, blocking)
    finished = threading.Event()

    def copy(lines):
        try:
            yield from lines
        finally:
            finished.set()

    with open(theirs, "rb", buffering=0) as source, open(ours, "wb", buffering=0) as keyboard:
        with pytest.raises(cuprum.TimeoutExpired):
            run_sync(transform(copy) | cmd("cat"), stdin=source, timeout=0.3)
        keyboard.write(b"later\n")
        keyboard.close()
        assert finished.wait(30)
        assert source.read() == b"later\n"


def test_a_full_fifo_among_several_destinations_leaves_the_event_loop_free(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    closer = threading.Timer(30, os.close, [reader])
    closer.start()
    try:
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(cuprum.run(["yes"], stdout=[fifo, len]), 0.5))
        assert not closer.finished.is_set()
    finally:
        closer.cancel()
        closer.join()
    os.close(reader)


def test_the_environment_of_a_job_is_laid_over_that_of_its_batch():
    job = cuprum.Job(shell('echo "$A$B${C-gone}"'), env={"B": "job", "C": None})
    batch = run_many_sync([job], env={"A": "batch", "B": "batch", "C": "batch"})
    assert batch.results[0].stdout == "batchjobgone\n"


def test_a_job_refuses_check():
    with pytest.raises(ValueError, match="check is for the whole batch"):
        cuprum.Job(["false"], check=False)


def test_a_run_without_a_process_says_that_it_has_no_pid():
    with cuprum.start(transform(list)) as process, pytest.raises(ValueError, match="no pid"):
        assert process.pid
