"""``cuprum.subprocess`` beside the standard module, with the arguments that only Windows has."""

import os
import subprocess as standard
import sys

import pytest

import cuprum
from cuprum import subprocess
from cuprum.testing import Script, simulate
from cuprum.unittests.support import GENEROUS, alive, eventually, in_time, kill_own

PYTHON = [sys.executable, "-S", "-c"]
ECHO = "import sys; print(sys.argv[1:], sys.stdin.buffer.read()); sys.exit(3)"


@pytest.mark.parametrize(
    "options",
    [
        {"args": [*PYTHON, ECHO, 'a "b', ""]},
        {"args": f'"{sys.executable}" -S -c "{ECHO}" a "b c'},
        {"args": ["alias", "-S", "-c", ECHO], "executable": sys.executable},
        {"args": "echo a& echo b>&2", "shell": True},
        {"args": [*PYTHON, ECHO], "creationflags": standard.CREATE_NEW_PROCESS_GROUP},
        {"args": [*PYTHON, ECHO], "startupinfo": standard.STARTUPINFO(), "cwd": "C:\\"},
    ],
)
def test_results_are_the_standard_ones(options):
    options = options | {"input": "a\nb", "text": True, "capture_output": True}
    assert vars(subprocess.run(**options)) == vars(standard.run(**options))


def test_a_missing_program():
    with pytest.raises(FileNotFoundError) as caught:
        subprocess.run(["no-such-program"])
    assert caught.value.winerror == 2


def test_a_timeout_ends_a_job_that_holds_the_pipe():
    job = [*PYTHON, "import time; time.sleep(30)"]
    code = f"import subprocess, sys; print(subprocess.Popen({job}, stdout=sys.stdout).pid)"
    with in_time(), pytest.raises(standard.TimeoutExpired) as caught:
        subprocess.check_output([*PYTHON, code], text=True, timeout=8)
    assert isinstance(caught.value.output, str) and not alive(caught.value.output)


def leaving_a_job(streams):
    job = [*PYTHON, "import time; time.sleep(50)"]
    return [*PYTHON, f"from subprocess import *; print(Popen({job}, {streams}).pid, flush=True)"]


@pytest.mark.parametrize("way", ["kill", "terminate"])
def test_popen_ends_a_job_that_holds_the_pipe(way):
    with subprocess.Popen(leaving_a_job("stdout=1"), stdout=subprocess.PIPE) as process:
        job = process.stdout.readline()
        getattr(process, way)()
        process.communicate(timeout=GENEROUS)
    eventually(lambda: not alive(job))


def test_popen_leaves_a_daemon_after_a_clean_exit():
    argv = leaving_a_job("stdout=DEVNULL, stderr=DEVNULL")
    process = subprocess.Popen(argv, stdout=subprocess.PIPE)
    daemon = process.communicate(timeout=GENEROUS)[0]
    process.kill()
    del process
    assert alive(daemon)
    kill_own(daemon)


def test_under_gevent_too():
    """Its ``Popen`` passes one more argument before ``creationflags``."""
    code = """if 1:
        import sys
        sys.modules["_wmi"] = None  # gevent asks for the system's version, which crashes Wine.
        from gevent import monkey; monkey.patch_all()
        from cuprum import subprocess
        process = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
        print(int(process.stdout.readline()))
        process.kill()
    """
    job = standard.check_output(
        [sys.executable, "-c", code, *leaving_a_job("stdout=1")], timeout=60
    )
    eventually(lambda: not alive(job))


def test_the_child_has_what_putenv_has_set(monkeypatch):
    monkeypatch.setenv("FRUIT", "old")
    os.putenv("FRUIT", "fig=\u00e9")
    argv = [*PYTHON, "import os; print(ascii(os.environ['FRUIT']))"]
    assert subprocess.check_output(argv) == standard.check_output(argv) == b"'fig=\\xe9'\r\n"


def test_a_command_line_is_split_for_the_simulator():
    with simulate(subprocess=True) as world:
        world.on("C:\\my tools\\git", "log", script=Script().exit(5))
        assert standard.call('"C:\\my tools\\git" log "a b') == 5
    assert world.calls[0].argv[1:] == ("log", "a b")


def test_a_user_is_refused():
    with pytest.raises(ValueError, match="user is not available on Windows"):
        cuprum.cmd("whoami", user="me")
