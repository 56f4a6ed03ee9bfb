"""What the processes of a run were doing, and how an error shows that."""

import os
import sys
import threading

import pytest

import cuprum
from cuprum import PIPE, ProcessInfo, Secret, cmd, run_sync, shell
from cuprum._core.usage import Counters, ProcessSample
from cuprum._results.messages import tree_lines
from cuprum._results.result import process_infos
from cuprum._system import processes
from cuprum.unittests.limits.helpers import MB, exceeded, timed_out, with_proc
from cuprum.unittests.support import GENEROUS, SOON, bare_program, eventually

WAITS = {
    "read stdin": "input",
    "select stdin": "input",
    "poll stdin": "input",
    "read a pipe": "pipe",
    "write to a pipe": "pipe",
    "open a FIFO": "pipe",
    "receive": "socket",
    "poll a socket": "socket",
    "accept": "socket",
    "run a child": "child",
    "sleep": "sleep",
    "select nothing": "sleep",
    "lock a file": "lock",
    "acquire a lock": "lock",
    "receive in a thread": "socket",
}


@with_proc
@pytest.mark.parametrize("wait", WAITS)
def test_what_a_process_waits_for(wait, tmp_path):
    with cuprum.start(bare_program("limits/waits", wait), stdin=PIPE, cwd=tmp_path) as process:
        process.ready_sync(line="up", timeout=GENEROUS)
        eventually(lambda: process.tree()[0].waiting_for == WAITS[wait])


@with_proc
@pytest.mark.parametrize(
    "wait", ["spin", "poll a socket and a pipe", "acquire a lock with a timeout", "suspend itself"]
)
def test_what_cannot_be_told_is_not_guessed(wait):
    with cuprum.start(bare_program("limits/waits", wait), timeout=30) as process:
        process.ready_sync(line="up", timeout=GENEROUS)
        assert {process.tree()[0].waiting_for for _ in range(20)} == {None}


@with_proc
def test_a_terminal_is_input_and_another_stages_output_is_not():
    for target, options, waits in (
        (cmd("cat"), {"pty": True}, ["input"]),
        (cmd("cat") | cmd("cat"), {}, ["input", "pipe"]),
    ):
        with cuprum.start(target, stdin=PIPE, **options) as process:
            eventually(lambda waits=waits: [p.waiting_for for p in process.tree()] == waits)


def test_a_live_tree_has_its_daemons_and_hides_secrets():
    script = "(setsid sleep 29 &); sh -c 'sleep 30; true' $1; true"
    with cuprum.start(shell(script, Secret("hunter two"))) as process:
        # Just after its exec, a process has its name and no memory yet.
        eventually(lambda: sum(p.name == "sleep" and p.memory > 0 for p in process.tree()) == 2)
        stage, inner, job, daemon = eventually(lambda: len(tree := process.tree()) == 4 and tree)
    assert (stage.pid, stage.parent) == (process.pid, os.getpid())
    assert (inner.parent, job.parent, daemon.argv) == (stage.pid, inner.pid, ("sleep", "29"))
    assert stage.argv[-1:] + inner.argv[-2:] == ("***",) * 3
    assert 0 < job.memory < 20 * MB and job.cpu_time < 1
    assert process.tree() == process.stop_sync().tree == ()


@pytest.mark.parametrize(
    ("secret", "argv", "shown"),
    [
        ("a horse staple", ["cat", "a", "horse"], ["cat", "a", "horse"]),
        ("a horse staple", ["cat", "--word=staple"], ["cat", "--word=***"]),
        ("abc", ["cat", "xabcx"], ["cat", "x***x"]),
        ("a b c", ["cat", "a b c", "a"], ["cat", "***", "a"]),
        ("a b c", ["cat", "a", "b", "c", "-n"], ["cat", "***", "***", "***", "-n"]),
        (" a\t b\nc\n", ["cat", "--key=a", "b", "c,1"], ["cat", "--key=***", "***", "***,1"]),
        ("abc def\nghi", ["cat", "abc", "def"], ["cat", "***", "***"]),
        ("me pw", ["home", "-u", "me", "-p", "pw"], ["home", "-u", "***", "-p", "***"]),
        ("", ["cat", "", "a"], ["cat", "", "a"]),
    ],
)
def test_a_short_word_of_a_secret_is_masked_only_with_the_others(secret, argv, shown):
    sample = ProcessSample(2, 1, 0, argv[0], 0, True, Counters(0), argv=tuple(argv))
    (process,) = process_infos([sample], [secret])
    assert list(process.argv) == shown


@with_proc
@pytest.mark.parametrize("clock", ["timeout", "idle_timeout"])
def test_a_timeout_names_what_was_stuck_without_its_arguments(run, clock):
    lines = [
        "  running | sh         waiting for a child",
        "          |   sleep    sleeping",
        "          |   cat      waiting for a pipe",
        "  stderr | oh",
    ]

    def is_settled(result):
        return [each.waiting_for for each in result.tree] == ["child", "sleep", "pipe"]

    script = shell("echo oh >&2; sleep 30 | cat -u; true", pipefail=False)
    error = timed_out(run, script, is_settled, clock)
    assert str(error).split("\n")[1:] == lines and error.result.tree[2].argv == ("cat", "-u")


def test_the_tree_is_from_before_the_stop_signal(every_run):
    script = shell("trap 'exec cat' TERM; sleep 30 & wait")
    error = timed_out(every_run, script, lambda result: len(result.tree) == 2)
    assert [each.name for each in error.result.tree] == ["sh", "sleep"]


def test_a_run_that_ends_by_itself_has_no_tree():
    assert run_sync(["false"], timeout=30, check=False).tree == ()


@pytest.fixture
def stuck_proc(monkeypatch):
    """Reading the arguments of any ``sleep`` hangs until the test is over."""
    over, real = threading.Event(), processes.machine.argv

    def argv(pid):
        if real(pid)[:1] == ("sleep",):
            over.wait(2 * GENEROUS)
        return real(pid)

    monkeypatch.setattr(processes.machine, "argv", argv)
    yield
    over.set()


@with_proc
def test_a_stuck_proc_holds_up_no_timeout(stuck_proc):
    with pytest.raises(cuprum.TimeoutExpired) as caught:
        run_sync(shell("sleep 30; true"), timeout=2 * SOON)
    result = caught.value.result
    assert result.duration < GENEROUS and not result.search_failed
    assert [each.name for each in result.tree] in ([], ["sh"])


@with_proc
def test_a_stuck_proc_holds_up_no_limit_and_the_sample_stands_in(stuck_proc):
    result = exceeded(run_sync, cmd("sleep", 30) | cmd("sleep", 30), processes=1).result
    assert result.duration < GENEROUS
    # Not by name, since a sample can come before the kernel has renamed the newest process.
    assert {each.pid: each.argv for each in result.tree} == {s.pid: () for s in result.stages}


@with_proc
def test_a_name_cannot_forge_a_line():
    code = "import time; open('/proc/self/comm', 'w').write('a) S\\n\\x1b[2J'); time.sleep(30)"
    target = cmd(sys.executable, "-Sc", code)
    error = timed_out(run_sync, target, lambda r: r.tree and r.tree[0].name.startswith("a)"))
    assert str(error).split("\n")[1].startswith("  running | a) S\\n\\x1b[2J")


def info(pid, parent, cpu_time=0.0, memory=0):
    given = {"cpu_time": cpu_time, "memory": memory, "waiting_for": None}
    return ProcessInfo(pid=pid, parent=parent, name=f"p{pid}", argv=(), **given)


def test_a_large_tree_shows_those_that_use_the_most_and_counts_the_rest():
    tree = [info(1, 0), *(info(pid, 1) for pid in range(2, 40))]
    tree += [info(40, 39, cpu_time=41.2), info(41, 1, memory=50 * MB)]
    lines = tree_lines(tree).split("\n")[1:]
    assert len(lines) == 11 and lines[0] == "  running | p1"
    assert [line[12:] for line in lines[-3:]] == [
        "  p39",
        "    p40    41s of CPU",
        "... and 31 more",
    ]
    assert "p41    50.0 MB" in tree_lines(tree, "memory") and tree_lines([]) == ""
