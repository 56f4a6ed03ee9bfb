"""``simulate(subprocess=True)``, for code that has never heard of cuprum."""

import asyncio
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from subprocess import Popen, call, check_call, check_output, getoutput, getstatusoutput, run
from unittest import mock

import pytest

from cuprum import shell
from cuprum import subprocess as ours
from cuprum.testing import Script, simulate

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
    with pytest.raises(AssertionError, match="no script matches `other`"):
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


def test_any_other_popen_is_refused(cuprum_subprocess, tmp_path):
    class Subclass(Popen):
        pass

    argv = ["touch", str(tmp_path / "started")]
    for start in (
        lambda: Popen(argv),
        lambda: Subclass(args=argv),
        lambda: ours.Popen(argv),
        lambda: os.popen(" ".join(argv)),
        lambda: asyncio.run(asyncio.create_subprocess_exec(*argv)),
    ):
        with pytest.raises(AssertionError, match=r"Popen\(.*touch.* would start a real process"):
            start()
    assert not (tmp_path / "started").exists()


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
