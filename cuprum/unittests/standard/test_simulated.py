"""``simulate(subprocess=True)``, for code that has never heard of cuprum."""

import asyncio
import shlex
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE, Popen, call, check_call, check_output, getoutput, getstatusoutput, run
from unittest import mock

import pytest

from cuprum import shell
from cuprum import subprocess as ours
from cuprum.testing import Script, _standard, simulate
from cuprum.unittests.support import run_program

SIX = [run, call, check_call, check_output, getoutput, getstatusoutput]


def standard_module():
    insides = [(each.__code__, each.__kwdefaults__) for each in SIX]
    return insides, dict(vars(subprocess)), dict(vars(Popen))


def test_the_six_are_served_however_they_were_imported(cuprum_subprocess):
    world = cuprum_subprocess
    world.on("git", script=Script().out("main\r\n").sleep(3600))
    world.on(shell("git status"), script=Script().err("dirty\n").exit(2))
    quiet = {"stdout": subprocess.DEVNULL}
    assert subprocess.run(["git"], capture_output=True, text=True).stdout == "main\n"
    assert run(["git", "log"], stdout=subprocess.PIPE, cwd="/repo").stdout == b"main\r\n"
    assert call(["git"], **quiet) == check_call(args=["git"], **quiet) == 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check_output, ["git"]).result() == b"main\r\n"
    assert (getstatusoutput("git status"), getoutput("git status")) == ((2, "dirty"), "dirty")
    assert world.now == 5 * 3600 and len(world.calls) == 7
    assert (world.calls[1].argv, world.calls[1].cwd) == (("git", "log"), "/repo")


def test_errors_are_the_standard_ones(cuprum_subprocess):
    world = cuprum_subprocess
    world.on("slow", script=Script().out("half").sleep(3600))
    world.on("bad", script=Script().exit(4))
    world.missing("gone")
    with pytest.raises(subprocess.TimeoutExpired) as timeout:
        check_output(["slow"], timeout=60)
    assert (timeout.value.output, world.calls[0].signals) == (b"half", [signal.SIGTERM])
    with pytest.raises(subprocess.CalledProcessError, match="exit status 4"):
        check_call(["bad"])
    with pytest.raises(FileNotFoundError, match="No such file or directory: 'gone'"):
        run(["gone"])
    with pytest.raises(AssertionError, match="no script matches `other`"), simulate():
        run(["other"])


def test_a_pipe_holder_is_waited_for_and_an_unkillable_child_is_not(cuprum_world):
    cuprum_world.on("job", script=Script().hold_pipes(100))
    cuprum_world.on("stuck", script=Script().unkillable().sleep(3600))
    assert ours.check_output(["job"]) == b"" and cuprum_world.now == 100
    with pytest.raises(subprocess.TimeoutExpired):
        ours.check_output(["job"], timeout=10)
    assert cuprum_world.now == pytest.approx(110, abs=0.1)
    with pytest.raises(subprocess.TimeoutExpired) as caught:
        ours.check_output(["stuck"], timeout=10)
    assert cuprum_world.now == pytest.approx(122.5, abs=0.2)
    assert "could not be confirmed dead" in caught.value.__notes__[0]


class Subclass(Popen):
    pass


async def through_asyncio(argv):
    process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE)
    return (await process.communicate())[0]


EACH_POPEN = [
    lambda argv: Popen(argv, stdout=PIPE).communicate()[0],
    lambda argv: Subclass(args=argv, stdout=PIPE, cwd="/no/such").communicate()[0],
    lambda argv: ours.Popen(argv, stdout=PIPE).communicate()[0],
    lambda argv: Popen(shlex.join(argv), shell=True, stdout=PIPE).communicate()[0],
    lambda argv: asyncio.run(through_asyncio(argv)),
]


@pytest.mark.parametrize("start", EACH_POPEN)
def test_a_popen_acts_its_script_out_and_never_starts_the_program(start, tmp_path):
    argv = ["touch", str(tmp_path / "started")]
    with pytest.raises(AssertionError, match=r"no script matches.*touch"):
        with simulate(subprocess=True), suppress(Exception):
            start(argv)
    with simulate(subprocess=True) as world:
        world.on("touch", script=Script().out("acted").exit(3))
        world.on(shell(shlex.join(argv)), script=Script().out("acted").exit(3))
        assert start(argv) == b"acted"
    (record,) = world.calls
    assert record.returncode == 3 and "touch" in " ".join(record.argv)
    assert not (tmp_path / "started").exists()


def test_a_popen_can_be_talked_to_and_does_not_outlive_the_world():
    with simulate(subprocess=True) as world:
        world.on("login", script=Script().expect("me\n").out("hello\n").hang())
        world.missing("gone")
        with pytest.raises(FileNotFoundError, match="No such file or directory: 'gone'"):
            Popen(["gone"])
        process = Popen(["login", "-f"], stdin=PIPE, stdout=PIPE, bufsize=0, env={"A": "b"})
        process.stdin.write(b"me\n")
        assert process.stdout.readline() == b"hello\n" and process.args == ["login", "-f"]
        assert (world.calls[0].pid, world.calls[0].env) == (process.pid, {"A": "b"})
    with process:
        assert process.returncode == -signal.SIGKILL


def test_a_popen_can_pass_through(cuprum_subprocess):
    cuprum_subprocess.pass_through("echo")
    assert EACH_POPEN[0](["echo", "real"]) == check_output(["echo", "real"]) == b"real\n"
    assert [each.argv for each in cuprum_subprocess.calls] == [("echo", "real")] * 2


def test_gevents_versions_are_served_too():
    assert run_program("standard/simulate_under_gevent") == ["acted", "acted", "real", "20.0"]


def test_a_thread_does_not_get_in_while_another_is_still_patching(monkeypatch, tmp_path):
    is_patching, has_run, redirect = threading.Event(), threading.Event(), _standard._redirect

    def slow_redirect(*args):
        is_patching.set()
        has_run.wait(0.2)
        redirect(*args)

    def first():
        with simulate(subprocess=True) as world:
            world.on("touch", script=Script())
            has_run.wait(30)

    monkeypatch.setattr(_standard, "_redirect", slow_redirect)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first)
        is_patching.wait(30)
        with simulate(subprocess=True) as world:
            world.on("touch", script=Script())
            run(["touch", tmp_path / "started"])
            has_run.set()
    assert len(world.calls) == 1 and not (tmp_path / "started").exists()


def test_everything_is_restored_after_an_error():
    before = standard_module()
    with pytest.raises(KeyError), simulate(subprocess=True):
        assert standard_module() != before
        raise KeyError
    assert standard_module() == before and getoutput("echo real") == "real"


def test_blocks_may_overlap_and_mocks_are_left_alone():
    before, first, second = standard_module(), simulate(subprocess=True), simulate(subprocess=True)
    with mock.patch("subprocess.getoutput", return_value="mocked"):
        first.__enter__()
        with second as world:
            first.__exit__(None, None, None)
            world.on(script=Script().out("simulated"))
            assert (getoutput("true"), subprocess.getoutput("true")) == ("simulated", "mocked")
    assert standard_module() == before


def test_without_the_option_the_standard_module_is_real(cuprum_world):
    assert getoutput("echo real") == "real" and cuprum_world.calls == []
    with pytest.raises(TypeError, match="subprocess must be True or False"), simulate(subprocess=1):
        pass
