"""``as_file``, and a stage's own stderr."""

import os
import pickle
import subprocess

import pytest

import cuprum
from cuprum import STDOUT, CommandFailed, Secret, as_file, cmd, run_sync, shell
from cuprum.testing import Script, simulate
from cuprum.unittests.support import alive, in_time, python


def test_two_commands_are_compared(every_run):
    left, right = cmd("printf", r"b\na\n") | cmd("sort"), shell("echo a; echo c; echo note >&2")
    result = every_run(
        cmd("diff", as_file(left), as_file(right), ok_codes=(0, 1)) | cmd("tail", -3)
    )
    assert (result.stdout, result.returncode, result.truncated) == ("< b\n---\n> c\n", 0, False)
    names = [stage.argv[0] for stage in result.stages]
    assert names == ["diff", "tail", "printf", "sort", "/bin/sh"]
    assert result.stages[4].stderr == "note\n" and pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("data", ["", "é\r\n", b"\xff\0", "x" * 3_000_000], ids=len)
def test_data_arrives_whole_and_is_no_stage(run, data):
    result = run(cmd("cat", as_file(data), as_file(cmd("cat", as_file(data)))))
    assert result.stdout_bytes == (data if isinstance(data, bytes) else data.encode()) * 2
    assert len(result.stages) == 2


def test_a_secret_is_in_no_argument_and_no_message():
    script = shell('cat "$1" >&2; ps -ww -o args= -p $$; exit 1', as_file(Secret("hunter2")))
    with pytest.raises(CommandFailed) as caught:
        run_sync(script)
    assert caught.value.stderr == "hunter2" and "hunter2" not in caught.value.stdout
    assert "hunter2" not in f"{caught.value} {script} {script!r}" and "<(data)" in str(script)


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize("then", [None, cmd("cat")])
def test_a_failing_producer_is_blamed_and_its_reader_sees_no_end(run, tmp_path, fail_fast, then):
    producer = shell("echo half; echo broke >&2; exit 3")
    reader = shell('cat "$1" && touch done', as_file(producer | then if then else producer))
    with pytest.raises(CommandFailed, match=r"(?s)stage 2 of .* code 3.*broke") as caught:
        run(reader, cwd=tmp_path, fail_fast=fail_fast)
    result = caught.value.result
    assert (result.failed_stage, result.returncode, os.listdir(tmp_path)) == (1, 3, [])


UNREAD = {
    "flood": cmd("yes"),
    "fails on a broken pipe": python("while True: print('y')"),
    "silent": shell("sleep 30; :"),
    "deaf": shell("trap '' TERM PIPE; sleep 30"),
    "pipeline": cmd("yes") | cmd("cat"),
    "data": "y\n" * 2_000_000,
}


@pytest.mark.parametrize("producer", UNREAD.values(), ids=UNREAD)
@pytest.mark.parametrize("leftovers", ["group", "all"])
def test_a_producer_whose_reader_never_opens_it_has_not_failed(producer, leftovers):
    with in_time():
        result = run_sync(cmd("true", as_file(producer)), drain=0.2, grace=0.1, leftovers=leftovers)
    assert result.ok and not any(alive(stage.pid) for stage in result.stages)


@pytest.mark.parametrize("name", ["flood", "fails on a broken pipe", "data"])
def test_nor_has_one_whose_reader_leaves_early(name):
    reader = cmd("head", -1, as_file(UNREAD[name])) | shell("cat; sleep .2")
    result = run_sync(reader, drain=20)
    assert (result.stdout, result.truncated) == ("y\n", False)


def test_a_timeout_stops_every_stage_once(run):
    with pytest.raises(cuprum.TimeoutExpired, match=r"^`cat <\(sleep 30\)` timed out") as caught:
        run(cmd("cat", as_file(cmd("sleep", 30))), timeout=0.4)
    assert [stage.returncode for stage in caught.value.result.stages] == [-15, -15]


def test_a_missing_producer_starts_nothing():
    with pytest.raises(cuprum.ProgramNotFound, match="stage 2 of 2") as caught:
        run_sync(cmd("cat", as_file(cmd("no-such-program"))))
    assert [stage.pid for stage in caught.value.result.stages] == [None, None]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_user_can_open_it():
    assert run_sync(cmd("cat", as_file("theirs"), user="nobody", cwd="/")).stdout == "theirs"


def test_it_pastes_into_bash():
    command = cmd("cat", as_file(cmd("echo", "a b'c") | cmd("rev")))
    pasted = subprocess.run(["bash", "-c", str(command)], capture_output=True, text=True)
    assert pasted.stdout == run_sync(command).stdout == "c'b a\n"


def test_a_live_process_is_named_by_its_main_pipeline():
    with cuprum.start(cmd("cat", as_file(cmd("sleep", 30)), as_file("data"))) as process:
        assert len(process.pids) == 2 and process.pid == process.pids[0]


def test_it_is_simulated():
    with simulate() as world, pytest.raises(CommandFailed) as caught:
        world.on("reader", script=Script().hang())
        run_sync(cmd("reader", as_file("text"), as_file(Script().sleep(5).exit(2).command())))
    assert (caught.value.result.failed_stage, world.now) == (1, 5)
    assert world.calls[0].argv[1].startswith("/dev/fd/")


def test_only_data_and_commands_are_taken(tmp_path):
    with pytest.raises(TypeError, match="not PosixPath"):
        as_file(tmp_path)


def test_a_stages_own_stderr_wins_over_the_runs(run, tmp_path):
    def stage(word, **options):
        return shell("cat; echo $1 >&2", word, **options)

    got = []
    pipeline = stage("piped", stderr=STDOUT) | stage("filed", stderr=tmp_path / "log")
    pipeline |= stage("both", stderr=[cuprum.CAPTURE, got.append]) | stage("lost")
    result = run(pipeline, stderr=cuprum.DEVNULL)
    assert (result.stdout, result.stderr, got) == ("piped\n", "both\n", [b"both\n"])
    assert (tmp_path / "log").read_text() == "filed\n"


def test_a_stages_own_stderr_is_enough_for_the_options_that_need_output(run, capsys):
    noisy, lines = shell("echo 12345 >&2", stderr=cuprum.CAPTURE), []
    nowhere = {"stdout": cuprum.DEVNULL, "stderr": cuprum.DEVNULL}
    run(cmd("cat", as_file(noisy)), on_line=lines.append, **nowhere)
    assert lines == ["12345"]
    assert run(noisy, keep=cuprum.Keep(tail=3), **nowhere).stderr.endswith("45\n")
    cuprum.run_many_sync([noisy], echo=True, **nowhere)
    assert capsys.readouterr().err == "12345\n"


@pytest.mark.parametrize("option", [{"on_line": print}, {"echo": True}])
def test_a_batch_starts_nothing_if_a_command_has_no_output_for_an_option(option, tmp_path):
    first = cmd("touch", tmp_path / "ran", stderr=cuprum.CAPTURE)
    nowhere = {"stdout": cuprum.DEVNULL, "stderr": cuprum.DEVNULL}
    with pytest.raises(ValueError, match="neither stream is captured"):
        cuprum.run_many_sync([first, cmd("true")], limit=1, **option, **nowhere)
    assert not (tmp_path / "ran").exists()
