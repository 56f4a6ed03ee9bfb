import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from cuprum._cli.flags import duration, size
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import (
    TIME_FOR_A_TREE,
    alive,
    eventually,
    in_time,
    is_suspended,
    program,
    run_program,
    sizes,
    started,
)
from cuprum.unittests.terminals import in_a_shell

CUPRUM = [sys.executable, "-m", "cuprum"]


def cuprum(*args, **options):
    return subprocess.run([*CUPRUM, *map(str, args)], capture_output=True, timeout=60, **options)


def test_streams_and_arguments_pass_through():
    done = cuprum(
        "--", "sh", "-c", 'cat; echo "$@" >&2', "sh", "--timeout", "--", input=b"\xff\r\n"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"\xff\r\n", b"--timeout --\n")


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["sh", "-c", "exit 3"], 3, None),
        (["--", "sh", "-c", "kill -USR1 $$"], 128 + signal.SIGUSR1, None),
        (["--timeout", "0.1s", "--", "sleep", 30], 124, "timed out after 0.1s"),
        (
            ["--timeout=1", "sh", "-c", "sleep 30; :"],
            124,
            "; running: sh, waiting for a child; sleep",
        ),
        (["--idle-timeout=0.2", "--", "sleep", 30], 124, "idle"),
        (["--timeout=.2", "--preserve-status", "--", "sleep", 30], 143, "SIGTERM"),
        (["--timeout=.2", "--preserve-status", "-s", "hup", "--", "sleep", 30], 129, "SIGHUP"),
        (["--timeout=0", "--preserve-status", "--", "true"], 124, "nothing was started"),
        (["--timeout=.2", "--signal=SIGUSR1", "--", "sleep", 30], 124, "SIGUSR1"),
        (["--timeout=.2", "--signal=9", "--", "sleep", 30], 137, "SIGKILL"),
        (["--signal", "LOUDER", "--", "true"], 125, "'LOUDER' is not a signal"),
        (["--signal", "0", "--", "true"], 125, "'0' is not a signal"),
        (["--report", "/", "--", "echo", "ran"], 125, "cannot write the report"),
        (["--memory", "lots", "--", "true"], 125, "'lots' is not a size"),
        (["--processes", "0", "--", "true"], 125, "processes"),
        (["--cpu-time", ".1", "--", "sh", "-c", "while :; do :; done"], 124, "of CPU"),
        (["--processes", 2, "--", "sh", "-c", "sleep 30 | sleep 30"], 124, "3 processes"),
        (["--", "/"], 126, "not a file"),
        (["--", "no\nsuch"], 127, "not found"),
        ([], 125, "no program"),
        (["--", ""], 125, "empty"),
        (["--timeout", "soon", "--", "true"], 125, "'soon' is not a duration"),
        (["--timeout", "1,5", "--", "true"], 125, "'1,5' is not a duration"),
        (["--grace=-1", "--", "true"], 125, "--grace"),
        (["--time", "1", "--", "true"], 125, "unrecognized"),
        (["--report", "/no/such/file", "--", "echo", "ran"], 125, "cannot write the report"),
    ],
)
def test_exit_codes_and_one_clear_line(args, code, words):
    done = cuprum(*args, text=True)
    assert (done.returncode, done.stdout) == (code, "")
    assert done.stderr == "" if words is None else words in done.stderr
    assert done.stderr.count("\n") == (words is not None)


STUBBORN = "sh -c \"trap '' TERM; echo up; sleep 1.5; echo done\""
AS_FOR_TIMEOUT = [
    "10s echo a b",
    "10 sh -c 'cat; echo err >&2; exit 3'",
    "1m echo -k 5 --help --",
    "-- 1h echo a",
    ".5 sh -c 'echo up; sleep 30'",
    "0 sh -c 'sleep .3; echo done'",
    "0.0m echo a",
    "inf echo a",
    "1e2 echo a",
    "9999999999d echo a",
    "-v .2 sleep 30",
    "--verbose 10 true",
    "-s KILL .2 sleep 30",
    "-sHUP .2 sleep 30",
    "--signal=9 .2 sleep 30",
    "--preserve-status .2 sleep 30",
    "--preserve-status -s INT .2 sleep 30",
    "--preserve-status .5 sh -c 'trap \"exit 7\" TERM; sleep 30 & wait'",
    "--foreground .2 sleep 30",
    "-k 5 .2 sleep 30",
    f"-k .1 .5 {STUBBORN}",
    f"--kill-after=.1s .5 {STUBBORN}",
    f"-k0 .5 {STUBBORN}",
    "-k 1 0 sh -c 'exit 4'",
    "10 sh -c 'kill -KILL $$'",
    "10 ./plain 'a b' c",
    "10 plain a",
    ".5 ./plain sleep",
    "10 ./unmarked",
    "10 no-such-program",
    "10 /",
    "10 -k 5 true",
    "10",
    "",
    "10x true",
    "1,5 true",
    "-1 true",
    "-k soon 10 true",
    "-s LOUDER 10 true",
    "--no-such-option 10 true",
]


@sizes("step", 3, 1)
def test_the_arguments_of_timeout_work_as_they_do_there(tmp_path, step):
    if not shutil.which("timeout") or b"GNU" not in subprocess.check_output(
        ["timeout", "--version"]
    ):
        pytest.skip("needs the timeout of GNU coreutils")
    for name, mode in (("plain", 0o755), ("unmarked", 0o644)):
        (tmp_path / name).write_text('echo "$# $1"; [ "$1" != sleep ] || sleep 30; exit 5\n')
        (tmp_path / name).chmod(mode)
    env = os.environ | {"PATH": f"{os.environ['PATH']}:{tmp_path}"}

    def outcome(argv):
        """The code as a shell reports it, stdout, and stderr but for a wrapper's own words."""
        options = {"cwd": tmp_path, "env": env, "input": "in\n", "text": True, "timeout": 60}
        done = subprocess.run(argv, capture_output=True, start_new_session=True, **options)
        has_complaint = done.stderr.startswith(("timeout: ", "Try 'timeout", "cuprum: "))
        code = done.returncode if done.returncode >= 0 else 128 - done.returncode
        return code, done.stdout, has_complaint or done.stderr

    with ThreadPoolExecutor(2) as pool:
        for line in AS_FOR_TIMEOUT[::step]:
            theirs, ours = pool.map(
                outcome, [[*c, *shlex.split(line)] for c in (["timeout"], CUPRUM)]
            )
            assert ours == theirs, line


def test_a_program_may_start_like_a_number(tmp_path):
    (tmp_path / "7z").write_text("#!/bin/sh\necho packed")
    (tmp_path / "7z").chmod(0o755)
    env = os.environ | {"PATH": f"{os.environ['PATH']}:{tmp_path}"}
    assert cuprum("7z", env=env).stdout == cuprum("5", "--", "7z", env=env).stdout == b"packed\n"


def test_the_version():
    assert cuprum("--version", text=True).stdout == f"cuprum {version('cuprum')}\n"


def test_durations():
    assert list(map(duration, ["30", "1.5s", "2m", "1h", " .5M\r"])) == [30, 1.5, 120, 3600, 30]
    assert list(map(duration, ["2d", "1e2", "5E-1m", "1.e+1s"])) == [172_800, 100, 30, 10]


def test_sizes():
    given = ["512M", "2g", "1.5GiB", "1 kB", "100", "7b", "1e3Ki", "1T\r"]
    assert list(map(size, given)) == [512 << 20, 2 << 30, 3 << 29, 1000, 100, 7, 1_024_000, 1 << 40]


def test_a_passed_limit_is_in_the_report(tmp_path):
    grow = "import time; data = b'x' * 300_000_000; time.sleep(30)"
    done = cuprum("--memory=100M", "--report", tmp_path / "r", "--", sys.executable, "-c", grow)
    report = json.loads((tmp_path / "r").read_text())
    assert (done.returncode, report["outcome"], report["limit"]) == (
        124,
        "resource_limit",
        "memory",
    )
    assert report["usage"]["peak_memory"] > 100 << 20 and report["tree"][0]["pid"] == report["pid"]


def test_the_report(tmp_path):
    path = tmp_path / "a report.json"
    options = "--timeout", TIME_FOR_A_TREE, "--grace", 0, "--report", path
    cuprum(*options, "--", "sh", "-c", "trap '' TERM; sleep 30")
    report = json.loads(path.read_text())
    assert report.pop("duration") >= TIME_FOR_A_TREE and not alive(report.pop("pid"))
    assert report.pop("usage").keys() == {"cpu_time", "peak_memory"} and report.pop("limit") is None
    assert "sleep" in [process["name"] for process in report.pop("tree")]
    assert report.pop("error")["type"] == "TimeoutExpired" and report.pop("start_time")
    assert [stage["killed"] for stage in report.pop("stages")] == [True]
    assert report == {
        "via": None,
        "label": None, "earlier": [], "failed_stage": None, "dropped": 0, "search_failed": False,
        "argv": ["sh", "-c", "trap '' TERM; sleep 30"], "outcome": "timed_out", "ok": False,
        "returncode": -9, "exit_code": 124, "clock": "timeout", "terminated": True, "killed": True,
        "late": False, "survivors": [], "leftovers": [], "truncated": False,
    }  # fmt: skip


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_stops_the_tree_gracefully(tmp_path, number):
    script = f"trap 'echo tidied; exit 0' {number:d}; sh -c 'sleep .1; echo $$; exec sleep 30'"
    argv = [*CUPRUM, "--grace=20", "--signal=USR2", "--report", tmp_path / "r", "sh", "-c", script]
    with in_time(), started(argv, stderr=subprocess.DEVNULL, cwd=tmp_path) as process:
        grandchild = process.stdout.readline()
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == ("tidied\n", -number)
    assert not alive(grandchild)
    report = json.loads((tmp_path / "r").read_text())
    assert (report["outcome"], report["exit_code"]) == ("cancelled", 128 + number)
    assert os.listdir(tmp_path) == ["r"]


def test_ctrl_c_ends_the_script_around_us():
    step = shlex.join([*CUPRUM, "sh", "-c", "echo up; exec sleep 30"])
    script = f"for i in 1 2; do {step}; break; done; echo DEPLOYED"
    with started(["bash", "-c", script], start_new_session=True) as bash:
        assert bash.stdout.readline() == "up\n"
        os.killpg(bash.pid, signal.SIGINT)
        assert (bash.stdout.read(), bash.wait()) == ("", -signal.SIGINT)


@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_the_program_gets_the_callers_environment(locale):
    env = {"PATH": os.environ["PATH"], **locale}
    seen = dict(
        line.split("=", 1) for line in cuprum("env", env=env, text=True).stdout.splitlines()
    )
    assert seen.pop("CUPRUM_RUNS") and seen == env


@pytest.mark.parametrize("options", [[], ["--timeout=1h"]])
def test_sigalrm_acts_as_the_timeout(tmp_path, options):
    script = "trap 'echo tidied; exit' HUP; sleep 30 & echo up; wait"
    argv = [*CUPRUM, *options, "-s", "HUP", "--report", tmp_path / "r", "sh", "-c", script]
    with in_time(), started(argv, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGALRM)
        assert (process.stdout.read(), process.wait()) == ("tidied\n", 124)
        assert "timed out" in process.stderr.read()
    report = json.loads((tmp_path / "r").read_text())
    assert (report["outcome"], report["clock"]) == ("timed_out", "timeout")


def test_the_helper_closes_only_the_descriptors_that_are_open():
    """Without ``close_range``, Python closes a range one number at a time."""
    assert run_program("slow_closerange") == ["b''", "True"]


def test_descriptors_are_passed_on_where_dev_fd_lists_only_three():
    """As on FreeBSD without fdescfs."""
    code = """
        from cuprum._cli.wrapper import main
        os.listdir = lambda path, real=os.listdir: list("012") if path == "/dev/fd" else real(path)
        os.dup2(1, 7)
        main(["sh", "-c", "echo passed >&7"])
    """
    assert in_host(code) == ["passed"]


def test_the_report_is_whole_or_untouched(tmp_path):
    path = tmp_path / "report"
    path.write_text("old")
    argv = [*CUPRUM, "--report", path, "sh", "-c", "echo $$; exec sleep 30"]
    with started(argv) as process:
        program = process.stdout.readline()
        process.kill()
    eventually(lambda: not alive(program))
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["report"])


def test_the_report_can_follow_the_output_in_the_same_file(tmp_path):
    with open(tmp_path / "log", "w") as log:
        subprocess.run(
            [*CUPRUM, "--report", "/dev/stdout", "echo", "first"], stdout=log, timeout=60
        )
    first, rest = (tmp_path / "log").read_text().split("\n", 1)
    assert (first, json.loads(rest)["ok"]) == ("first", True)


def test_inherited_descriptors_reach_the_program():
    script = '"$@" --report >(grep outcome) -- diff <(echo a) <(echo a); echo $?'
    done = subprocess.run(["bash", "-c", script, "-", *CUPRUM], capture_output=True, timeout=60)
    assert (sorted(done.stdout.split()), done.stderr) == (
        [b'"outcome":', b'"succeeded",', b"0"],
        b"",
    )


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_user_signal_reaches_the_program_alone_and_ends_nothing(number):
    job = "sh -c 'echo up; exec cat' <&3 &"
    script = f"exec 3<&0; trap 'echo got it' {number:d}; {job} wait; wait $!; echo cat $?"
    with started([*CUPRUM, "sh", "-c", script], stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(number)
        assert process.stdout.readline() == "got it\n"
        process.stdin.close()
        assert (process.stdout.read().split()[-1:], process.wait()) == (["0"], 0)


def test_a_user_signal_that_comes_before_the_spawn_returns_is_passed_on(tmp_path):
    assert run_program("signal_during_spawn", tmp_path) == ["7"]


def test_at_a_terminal_the_program_can_ask_and_be_suspended():
    ask = "stty -echo </dev/tty; echo pid=$$.; read word </dev/tty; echo got=$word."
    with in_a_shell(shlex.join([*CUPRUM, "sh", "-c", ask])) as terminal:
        program = terminal.value_of("pid")
        assert not terminal.echoes()
        terminal.type("\x1a")
        terminal.expect("Stopped")
        eventually(lambda: is_suspended(program))
        terminal.type("fg\n")
        eventually(lambda: not is_suspended(program))
        terminal.type("sesame\n")
        assert terminal.value_of("got") == "sesame"


@pytest.mark.parametrize("typed", [True, False])
def test_at_a_terminal_an_interrupt_reaches_the_program_once(typed):
    argv = [*CUPRUM, "--grace=20", *program("count_interrupts")]
    with in_a_shell(shlex.join(argv)) as terminal:
        wrapper = int(terminal.value_of("wrapper"))
        terminal.type("\x03") if typed else os.kill(wrapper, signal.SIGINT)
        assert terminal.value_of("count") == "1"
        eventually(lambda: not alive(wrapper))


def test_in_the_background_the_timeout_holds_for_a_program_that_reads_the_terminal():
    line = f"{shlex.join([*CUPRUM, '--timeout=.3', 'cat'])} & wait $!; echo code=$?."
    with in_a_shell(line) as terminal:
        assert terminal.value_of("code") == "124"
