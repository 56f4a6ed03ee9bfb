"""What only Windows has. ``tox -e wine`` runs this beside the conformance suite."""

import signal
import subprocess
import sys

import pytest

import cuprum
from cuprum import cmd, run_sync, shell
from cuprum.unittests.support import WINE, host_argv, python


@pytest.fixture
def tool(tmp_path):
    (directory := tmp_path / "my tools").mkdir()
    (directory / "tool.cmd").write_text("@echo [%1] [%2]\n")
    return cmd("tool", env={"Path": f'C:\\none;"{directory}"'})


def test_programs_are_found_by_the_childs_path_and_pathext(tool, tmp_path, monkeypatch):
    assert run_sync(tool("a", 1)).stdout == "[a] [1]\r\n"
    with pytest.raises(cuprum.ProgramNotFound):
        run_sync(tool, env={"pathext": ".EXE"})
    monkeypatch.chdir(tmp_path / "my tools")
    with pytest.raises(cuprum.ProgramNotFound):
        run_sync(["tool"])
    assert run_sync([".\\tool"]).ok
    monkeypatch.chdir("C:\\")
    assert run_sync([".\\tool"], cwd=tmp_path / "my tools").ok


def test_a_script_does_not_hide_a_later_program(tool, tmp_path):
    (tmp_path / "tool.js").write_text("WScript.Echo('wrong')")
    env = {"PATH": f"{tmp_path};{tmp_path / 'my tools'}", "PATHEXT": ".JS;.CMD"}
    assert run_sync(["tool", "a"], env=env).stdout == "[a] []\r\n"


def test_an_argument_to_a_batch_file_stays_text(tool):
    assert run_sync(tool("a & echo b", "")).stdout == '["a & echo b"] [""]\r\n'


@pytest.mark.parametrize("word", ['" & echo b', "%PATH%", "!x!", "a\nb", "a b\\"])
def test_or_is_refused(tool, word):
    with pytest.raises(cuprum.SpawnError, match="argument 2 cannot be quoted safely"):
        run_sync(tool("fine", word))


def test_environment_names_have_no_case(monkeypatch):
    monkeypatch.setenv("GONE", "x")
    show = python("import os; print(os.environ['NAME'], 'GONE' in os.environ)", env={"name": "own"})
    assert run_sync(show, env={"Name": "run", "gone": None}).stdout.split() == ["own", "False"]


def test_the_shell_is_cmd():
    assert run_sync(shell('echo "a b"& exit 3'), check=False).stdout == '"a b"\r\n'
    with pytest.raises(ValueError, match="env"):
        shell("echo", "a")


@pytest.mark.parametrize("options", [{"pty": True}, {"stop_signal": signal.SIGABRT}])
def test_an_option_with_no_meaning_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run_sync([sys.executable], **options)


@pytest.mark.skipif(WINE, reason="Wine cannot send a console break")
def test_a_console_break_stops_a_child_gracefully(tmp_path):
    child = """if 1:
        import signal, sys, time
        signal.signal(signal.SIGBREAK, lambda *_: sys.exit(print("tidied")))
        print("up", flush=True)
        for _ in range(600): time.sleep(0.05)
    """
    code = """
        with start([sys.executable, "-c", sys.argv[1]], grace=20) as process:
            process.ready_sync(line="up", timeout=30)
        open(sys.argv[2], "w").write(process.stop_sync().stdout)
    """
    argv = host_argv(code, child, tmp_path / "out")
    subprocess.run(argv, creationflags=subprocess.CREATE_NO_WINDOW, timeout=60, check=True)
    assert (tmp_path / "out").read_text().split() == ["up", "tidied"]


def test_the_command_line():
    argv = [sys.executable, "-m", "cuprum", "--timeout", "2", "--", sys.executable, "-c"]
    assert subprocess.run([*argv, "import time; time.sleep(30)"]).returncode == 124
