"""A child inherits what its caller has at the moment of the call, and nothing else."""

import asyncio
import errno
import os
import subprocess

import pytest

import cuprum
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import GENEROUS, in_time, linux_only

SAME_AS_SUBPROCESS = """
    def compare():
        for argv in (["nice"], ["grep", "SigBlk", "/proc/self/status"]):
            ours, theirs = call(argv).stdout, subprocess.check_output(argv, text=True)
            print("same" if ours == theirs else f"{ours} is not {theirs}")
"""


@linux_only
def test_each_child_has_the_mask_and_priority_of_its_own_thread(host_call):
    code = """
        def in_the_background():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.nice(2)
            compare()

        thread = threading.Thread(target=in_the_background)
        thread.start()
        thread.join()
        compare()
    """
    assert in_host(host_call, SAME_AS_SUBPROCESS, code) == ["same"] * 4


@linux_only
def test_a_change_of_mask_and_priority_between_runs_reaches_the_next_child(host_call):
    code = """
        compare()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.nice(5)
        compare()
    """
    assert in_host(host_call, SAME_AS_SUBPROCESS, code) == ["same"] * 4


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "async"])
def test_each_target_of_a_batch_runs_where_it_was_yielded(blocking, tmp_path, monkeypatch):
    folders = [tmp_path.resolve() / str(n) for n in range(20)]

    def targets():
        for folder in folders:
            folder.mkdir()
            monkeypatch.chdir(folder)
            yield ["pwd", "-P"]

    if blocking:
        batch = cuprum.run_many_sync(targets(), limit=8)
    else:
        batch = asyncio.run(cuprum.run_many(targets(), limit=8))
    assert [result.stdout for result in batch.results] == [f"{folder}\n" for folder in folders]


def test_no_child_writes_into_a_file_that_the_host_opens_after_a_timeout(host_call, tmp_path):
    code = """
        import contextlib, functools, operator
        target = functools.reduce(operator.or_, [cmd("echo", "stray")] * 12)
        paths = [os.path.join(sys.argv[1], str(n)) for n in range(64)]

        def dawdle(frame, event, _):
            # As on a busy machine, a thread loses the processor just as it is about to spawn.
            if event == "call" and frame.f_code.co_name in ("spawn", "_execute_child"):
                time.sleep(0.002)

        threading.setprofile(dawdle)
        sys.setprofile(dawdle)
        span = min(call(target, check=False).duration for _ in range(2))
        for n in range(40):  # The deadline falls at each point of the launch in turn.
            with contextlib.suppress(TimeoutExpired):
                call(target, timeout=0.002 + span * n / 40, grace=0, drain=0, check=False)
            # They get the numbers of the descriptors that the run has just closed.
            files = [os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for path in paths]
            run_sync(["true"])  # A spawn that is still under way gets its chance.
            for file in files:
                os.close(file)
    """
    in_host(host_call, code, args=[tmp_path])
    assert {path.read_text() for path in tmp_path.iterdir()} == {""}


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "script"
    path.write_text("#!/bin/sh\necho ran\n")
    path.chmod(0o755)
    with path.open("a"):
        try:
            subprocess.run([path], stdout=subprocess.DEVNULL, timeout=GENEROUS)
        except OSError as error:
            assert error.errno == errno.ETXTBSY
            return path
    pytest.skip("this system runs a script that is open for writing")


def test_a_script_whose_writer_is_about_to_close_it_is_tried_again(host_call, script):
    code = """
        writer, attempts = open(sys.argv[1], "a"), []

        def close_after_the_first_attempt(event, details):
            if event == "subprocess.Popen":
                if attempts:
                    writer.close()
                attempts.append(details)

        sys.addaudithook(close_after_the_first_attempt)
        print(call([sys.argv[1]], timeout=GENEROUS).stdout)
    """
    assert in_host(host_call, code, args=[script]) == ["ran"]


def test_a_script_whose_writer_never_closes_it_is_given_up(run, script):
    with script.open("a"), in_time(), pytest.raises(cuprum.SpawnError) as caught:
        run([os.fspath(script)], timeout=30)
    assert caught.value.errno == errno.ETXTBSY
