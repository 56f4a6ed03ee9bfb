"""Durable runs where nothing goes wrong but the command."""

import enum
import io
import os
import pickle
import shutil
import stat
import sys
import tracemalloc
from pathlib import Path

import anyio
import psutil
import pytest

import cuprum
from cuprum import (
    CAPTURE,
    INHERIT,
    PIPE,
    File,
    Keep,
    Outcome,
    Retry,
    Secret,
    as_file,
    attach,
    cmd,
    shell,
    submit,
)
from cuprum.unittests.conftest import LOOPS
from cuprum.unittests.durable.support import first_line, gated
from cuprum.unittests.support import (
    alive,
    eventually,
    host_argv,
    on_loop,
    python,
    run_host,
)


def test_it_outlives_its_submitter_and_a_run_around_that(place, tmp_path):
    code = """
        with handle_signals(), budget(0):
            submit(sys.argv[2:], sys.argv[1])
        os.kill(os.getpid(), signal.SIGKILL)
    """
    host = host_argv(code, place, *gated(tmp_path / "go").argv)
    around = cuprum.run_sync(host, check=False, leftovers="all", timeout=60)
    assert (around.returncode, around.leftovers, around.truncated) == (-9, (), False)
    run = attach(place)
    pid = first_line(run)
    assert (run.poll(), run.wait_sync(0.05), alive(pid)) == (None, None, True)
    (tmp_path / "go").touch()
    assert run.wait_sync().stdout == f"{pid}\ndone\n" and run.read(len(pid) + 1) == b"done\n"
    assert run.poll().ok and run.stop_sync().ok and run.poll().error is None
    assert stat.S_IMODE(place.stat().st_mode) == 0o700
    assert sorted(os.listdir(place)) == ["result.json", "run.json", "stderr.log", "stdout.log"]


def facts(error):
    result = error.result
    data = result.to_dict()
    return (
        type(error),
        str(error).split("\n  running")[0],
        {name: value for name, value in vars(error).items() if name not in ("result", "used")},
        result.stdout,
        [stage.stderr for stage in result.stages],
        [(each.stdout, each.stderr, each.returncode) for each in result.earlier],
        [data[key] for key in ("argv", "label", "outcome", "returncode", "clock", "limit")],
        [data[key] for key in ("truncated", "dropped", "failed_stage", "terminated", "killed")],
    )


SAME_AS_RUN = {
    "pipeline": (
        shell("cat - $1; echo one >&2", as_file(cmd("echo", "é")))
        | shell("cat; echo two >&2; exit 3"),
        {"input": "in\n", "label": "job", "retry": Retry(2, 0), "encoding": "latin-1"},
    ),
    "timeout": (cmd("sleep", 30), {"timeout": 0.2}),
    "too much": (cmd("printf", "%0500d", 1), {"max_output": 100, "stop_signal": 18}),
    "keep": (
        shell("seq 100000; seq 50000 >&2; exit 1"),
        {"keep": Keep(10, 20_000), "retry": Retry(2, 0)},
    ),
    "pty": (shell("test -t 1 && echo terminal >&2; exit 2"), {"pty": True}),
}


@pytest.mark.parametrize("case", SAME_AS_RUN)
def test_the_result_and_the_error_are_those_of_run(place, case):
    target, options = SAME_AS_RUN[case]
    with pytest.raises(cuprum.CuprumError) as direct:
        cuprum.run_sync(target, **options)
    with pytest.raises(cuprum.CuprumError) as durable:
        submit(target, place, **options).wait_sync()
    if case == "too much":  # Whether it had exited by the time that it was stopped is a race.
        assert (type(durable.value), durable.value.result.dropped) == (type(direct.value), 400)
        assert "max_output=100 bytes" in str(durable.value)
        assert attach(place).read() == durable.value.result.stdout_bytes == b"0" * 100
    else:
        assert facts(durable.value) == facts(direct.value)
    assert pickle.loads(pickle.dumps(durable.value)).result == attach(place).poll()


def test_limits_hold(place):
    run = submit(["sh", "-c", "sleep 30 & sleep 30"], place, limits=cuprum.Limits(processes=1))
    with pytest.raises(cuprum.LimitExceeded) as caught:
        run.wait_sync()
    assert caught.value.limit == "processes" and len(caught.value.result.tree) > 1
    assert not any(alive(each.pid) for each in caught.value.result.tree)


def test_a_spawn_error_is_raised_by_submit_and_stored(place):
    with pytest.raises(cuprum.ProgramNotAllowed), cuprum.scope(allow=["true"]):
        submit(cmd("true") | cmd("cat"), place)
    assert attach(place).poll().outcome is Outcome.SPAWN_FAILED
    with pytest.raises(FileNotFoundError) as caught:
        submit(["true"], place.with_name("other"), cwd="/no/such/place")
    assert isinstance(caught.value, cuprum.SpawnError) and caught.value.errno == 2


def test_the_child_gets_what_it_would_from_the_host(place, tmp_path, monkeypatch, capsys):
    class Name(enum.StrEnum):
        BUILD = "build"

    class Place:
        def __fspath__(self):
            return "a copy"

    class Twice(Retry):
        pass

    monkeypatch.chdir(tmp_path)
    for name in ("LC_ALL", "LC_CTYPE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LANG", "C")
    target = shell('pwd; printf "%s\\n" "$1"; env | grep -v ^CUPRUM_RUNS= | sort', b"caf\xe9")
    with cuprum.scope(env={"A": "b"}, echo=True, trace=True, observe=lambda event: None):
        of_own_classes = {"label": Name.BUILD, "stdout": [CAPTURE, Place()], "retry": Twice(2)}
        run = submit(target, place, spare=iter(["x"]), **of_own_classes)
        result = run.wait_sync()
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.startswith("+ env A=b /bin/sh")
    expected = cuprum.run_sync(target, env={"A": "b"}).stdout_bytes
    assert result.stdout_bytes == Path("a copy").read_bytes() == expected
    assert result.label == "build"


def test_no_secret_is_stored_and_files_stay_exact(place, tmp_path):
    secrets = ["in-an-argument", "in-the-environment", "in-the-input"]
    script = 'read i; echo "$1 $E $i"; printf in-an-; sleep .05; echo argument; echo $E >&2; exit 1'
    options = {"env": {"E": Secret(secrets[1])}, "input": Secret(secrets[2]), "label": secrets[0]}
    with cuprum.scope(mask_output=False):
        target, exact = shell(script, Secret(secrets[0])), tmp_path / "exact"
        run = submit(target, place, stdout=[CAPTURE, exact], check=False, **options)
    result = run.wait_sync()
    assert (result.stdout, result.stderr) == ("*** *** ***\n***\n", "***\n")
    assert isinstance(result.error, cuprum.CommandFailed) and not result.truncated
    assert not any(each in file.read_text() for each in secrets for file in place.iterdir())
    assert exact.read_text().split() == [*secrets, secrets[0]]


def test_stop_keeps_the_last_words_and_discards_an_atomic_file(place, tmp_path):
    script = "trap 'echo bye >&2; exit' TERM; echo half; sh -c 'echo up >&2; exec sleep 30' & wait"
    run = submit(shell(script), place, stdout=File(tmp_path / "out", atomic=True), retry=Retry(9))
    eventually(lambda: run.read(stream="stderr"))
    result = run.stop_sync()
    assert (result.outcome, result.stderr, result.earlier) == (Outcome.STOPPED, "up\nbye\n", ())
    assert run.wait_sync() == result and os.listdir(tmp_path) == ["my jobs"] and run.read() == b""


def test_stop_ends_the_wait_between_attempts(place):
    run = submit(shell("echo $$; exit 1"), place, retry=Retry(2, backoff=40))
    pid = first_line(run)
    eventually(lambda: not psutil.pid_exists(int(pid)))
    assert run.stop_sync().stdout == run.read().decode() == f"{pid}\n"


def test_async_waits_let_other_tasks_run_and_cancelling_one_stops_nothing(place, tmp_path):
    run = submit(gated(tmp_path / "go"), place)

    async def give_up():
        with anyio.move_on_after(0.05) as scope:
            await run.wait()
        return scope.cancelled_caught, await run.wait(0)

    assert {on_loop(name, give_up) for name in LOOPS} == {(True, None)}
    assert on_loop("asyncio", run.stop).outcome is Outcome.STOPPED
    assert on_loop("trio", attach(place).wait).outcome is Outcome.STOPPED


def test_a_follower_under_keep_is_told_what_it_has_missed(place):
    data = "".join(f"{n}\n" for n in range(1, 300_001)).encode()
    run = submit(["seq", 300_000], place, keep=Keep(100, 1000))
    assert run.wait_sync().stdout_bytes == data[:100] + data[-1000:]
    assert sum(log.stat().st_size for log in place.glob("*.log")) <= 2100
    assert (run.read(), run.read(5, size=3), run.read(-7)) == (data[:100], data[5:8], data[-7:])
    with pytest.raises(cuprum.OutputLimitExceeded, match="were not kept") as caught:
        run.read(100)
    assert run.read(caught.value.offset) == data[caught.value.offset :] == run.read(-(10**9))
    assert run.read(len(data)) == run.read(10**30) == b""
    for arguments in [("0",), (0, "both"), (None,)]:
        with pytest.raises((TypeError, ValueError), match=r"offset|stream"):
            run.read(*arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_monitor_does_not_hold_the_output(place):
    script = "head -c 100000000 /dev/zero; grep VmHWM /proc/$PPID/status >&2"
    peak_kilobytes = submit(shell(script), place).wait_sync().stderr.split()[1]
    assert int(peak_kilobytes) < 70_000 and (place / "stdout.log").stat().st_size == 10**8
    (place / "stdout.log").unlink()


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("on_line", ["true"], {"on_line": print}),
        ("echo", ["true"], {"echo": True}),
        ("terminal", ["true"], {"terminal": True}),
        ("pass_fds", ["true"], {"pass_fds": [2]}),
        ("pass_fds", cmd("cat", as_file(cmd("true", pass_fds=[2]))), {}),
        ("retry with when", ["true"], {"retry": Retry(2, when=bool)}),
        ("input", ["true"], {"input": iter(["a"])}),
        ("stdin=PIPE", ["true"], {"stdin": PIPE}),
        ("stdin", ["true"], {"stdin": INHERIT}),
        ("stdin", ["true"], {"stdin": Path("/dev/stdin")}),
        ("stdout", ["true"], {"stdout": io.BytesIO()}),
        ("stdout", ["true"], {"stdout": [CAPTURE, INHERIT]}),
        ("stdout", ["true"], {"stdout": 1}),
        ("stderr", cmd("true", stderr=len), {}),
        ("transform", cmd("true") | cuprum.transform(iter), {}),
        ("mask_output", ["true"], {"mask_output": False}),
        ("dry_run", ["true"], {"dry_run": True}),
    ],
)
def test_what_needs_the_host_is_refused_by_name(place, name, target, options):
    with pytest.raises(ValueError, match=f"^{name}"):
        submit(target, place, **options)
    assert not place.parent.exists()


def test_it_is_refused_under_simulate(place, cuprum_world):
    with pytest.raises(ValueError, match="submit does not work under simulate"):
        submit(["true"], place)
    with pytest.raises(ValueError, match="attach does not work under simulate"):
        attach(place)


def test_it_is_refused_on_windows(place):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="on Windows"):
        patch.setattr(sys, "platform", "win32")
        submit(["true"], place)


def test_it_is_refused_without_a_python(place, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(cuprum.CuprumError, match="submit needs a Python"):
        submit(["true"], place)


def test_a_monitor_that_cannot_start_is_quoted(place, tmp_path, monkeypatch):
    (fake := tmp_path / "python").write_text("#!/bin/sh\necho 'no encodings' >&2; exit 1")
    fake.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(fake))
    with pytest.raises(cuprum.CuprumError, match="before it had answered: no encodings"):
        submit(["cat"], place, input=bytes(1 << 20))


def test_an_odd_host_gets_the_true_exit_code(place):
    code = """
        from gevent import monkey; monkey.patch_all()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.close(0)
        print(submit(shell("exit 7"), sys.argv[1], check=False).wait_sync().returncode)
    """
    assert run_host(code, place) == ["7"]


def test_an_empty_path_is_not_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="directory is empty"):
        submit(["true"], "")


def test_a_directory_with_other_files_is_left_alone(place):
    place.mkdir(parents=True)
    (place / "result.json").write_text("mine")
    with pytest.raises(OSError, match="needs a directory of its own"):
        submit(["true"], place)
    assert os.listdir(place) == ["result.json"]
    (place / "result.json").unlink()
    assert submit(python("print(1)"), place).wait_sync().stdout == "1\n"


def test_a_long_log_is_read_only_when_it_is_asked_for(place):
    script = shell(
        "head -c 20000000 /dev/zero; head -c 3000000 /dev/zero >&2; echo end >&2; exit 1"
    )
    submit(script, place, check=False).wait_sync()
    tracemalloc.start()
    try:
        result = attach(place).poll()
        assert "FAILED" in repr(result) and "end" in str(result.error) and result.to_dict()
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    stage = pickle.loads(pickle.dumps(attach(place).poll().stages[0]))
    copy = pickle.loads(pickle.dumps(attach(place).poll()))
    shutil.rmtree(place)
    assert result.stdout_bytes == bytes(20_000_000) and result == copy
    assert result.stderr_bytes == stage.stderr_bytes == bytes(3_000_000) + b"end\n"
