"""Scripts that play the programs which users talk to."""

import signal

import pytest
from hypothesis import Phase, find, settings

import cuprum
from cuprum import PIPE, Secret, cmd, run_sync
from cuprum.testing import Script
from cuprum.testing.strategies import scripts


def test_a_script_waits_for_its_answer(cuprum_world):
    cuprum_world.on("login", script=Script().out("Password: ").expect("hunter2\n").out("$ ").hang())
    with cuprum.start(["login"], stdin=PIPE) as process:
        process.expect_sync("Password: ", timeout=5)
        process.send_sync("hun")
        with pytest.raises(TimeoutError):
            process.expect_sync("$ ", timeout=60)
        process.send_sync(Secret("ter2") + "\n")
        process.expect_sync("$ ", timeout=5)
        assert (cuprum_world.now, cuprum_world.calls[0].stdin) == (60, b"hunter2\n")


@pytest.mark.parametrize("script", [Script(), Script().sleep(1), Script().expect("x")], ids=repr)
def test_a_call_has_all_that_was_sent_whether_or_not_it_was_read(run, cuprum_world, script):
    cuprum_world.on("deaf", script=script)
    run(["deaf"], input=b"x" * 200_000)
    run(Script().out("x piped").command() | cmd("deaf"))
    assert [call.stdin for call in cuprum_world.calls] == [b"x" * 200_000, b"", b"x piped"]


def test_a_function_makes_the_script_from_the_call(cuprum_world, tmp_path):
    asked = []

    def converter(call):
        asked.append(call.stdin)
        return Script().write_file(call.argv[-1], call.stdin.upper())

    cuprum_world.on("convert", script=converter)
    run_sync(["convert", "out é"], input="text", cwd=tmp_path)
    assert (asked, (tmp_path / "out é").read_text()) == ([b"text"], "TEXT")
    cuprum_world.on("convert", script=lambda call: "text")
    with pytest.raises(TypeError, match="must return a Script"):
        run_sync(["convert"])


def test_a_script_dies_of_a_signal_that_it_would_ignore_from_outside(cuprum_world):
    with pytest.raises(cuprum.CommandFailed, match="ended by SIGTERM"):
        run_sync(Script().ignore_stop().die(signal.SIGTERM).command())
    with pytest.raises(ValueError, match="does not end a process"):
        Script().die(signal.SIGCONT)


def test_long_data_reaches_a_real_process_whole(tmp_path):
    data = bytes(range(256)) * 100
    script = Script().expect(data).write_file(tmp_path / "file", data).write_file("/no/such", "")
    assert run_sync(script.command(), input=data, check=False).returncode == 1
    assert (tmp_path / "file").read_bytes() == data and eval(repr(script)) == script


each_step = pytest.mark.parametrize("step", ["expect", "die", "use_memory", "write_file"])


def find_script_with(step, **options):
    seeded = settings(derandomize=True, database=None, **options)
    return repr(
        find(scripts(files=["file"]), lambda each: f".{step}(" in repr(each), settings=seeded)
    )


@each_step
def test_the_strategy_generates_each_step(step):
    assert f".{step}(" in find_script_with(step, phases=[Phase.generate])


@pytest.mark.slow
@each_step
def test_a_script_shrinks_to_the_step_that_matters(step):
    assert find_script_with(step).count(".") == 1
