import json
import signal
import subprocess
import sys

import pytest

from cuprum._cli import _duration
from cuprum.unittests.support import alive, in_time, started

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
        (["--idle-timeout=0.2", "--", "sleep", 30], 124, "idle"),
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


def test_durations():
    assert list(map(_duration, ["30", "1.5s", "2m", "1h", " .5M\r"])) == [30, 1.5, 120, 3600, 30]


def test_the_report(tmp_path):
    path = tmp_path / "a report.json"
    cuprum(
        "--timeout", 0.5, "--grace", 0, "--report", path, "--", "sh", "-c", "trap '' TERM; sleep 30"
    )
    report = json.loads(path.read_text())
    assert report.pop("duration") >= 0.5 and not alive(report.pop("pid"))
    assert report == {
        "argv": ["sh", "-c", "trap '' TERM; sleep 30"], "outcome": "timed_out", "ok": False,
        "returncode": -9, "exit_code": 124, "clock": "timeout", "terminated": True, "killed": True,
        "late": False, "survivors": [],
    }  # fmt: skip


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_tree_gracefully(tmp_path, number):
    script = f"trap 'echo tidied; exit 0' {number:d}; sh -c 'sleep .1; echo $$; exec sleep 30'"
    argv = [*CUPRUM, "--grace", "20", "--report", tmp_path / "r", "--", "sh", "-c", script]
    with in_time(), started(argv, stderr=subprocess.DEVNULL) as process:
        grandchild = process.stdout.readline()
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == ("tidied\n", 128 + number)
    assert not alive(grandchild)
    assert json.loads((tmp_path / "r").read_text())["outcome"] == "cancelled"
