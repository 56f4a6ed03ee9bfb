"""What ``cuprum.subprocess`` adds to the standard module, and what it must not change."""

import fcntl
import inspect
import os
import signal
import subprocess as standard
import sys
import textwrap
from pathlib import Path

import pytest

import cuprum
from cuprum import events, subprocess
from cuprum.subprocess._running import PopenArguments
from cuprum.unittests.support import (
    SOON,
    alive,
    bare_program,
    eventually,
    host_argv,
    in_time,
    kill_own,
    linux_only,
    program,
    run_host,
    run_program,
    tuned_only,
    written,
)
from cuprum.unittests.system.test_terminal import on_a_terminal

SIX = {"run", "call", "check_call", "check_output", "getoutput", "getstatusoutput"}
GROUPINGS = [{}, {"start_new_session": True}, {"process_group": 0}, {"preexec_fn": os.setsid}]
each_grouping = pytest.mark.parametrize("grouping", GROUPINGS, ids=lambda each: "".join(each))
IMPORT = "from cuprum import subprocess\n"


def test_every_other_name_is_the_standard_one():
    assert subprocess.__all__ == standard.__all__ and set(dir(standard)) <= set(dir(subprocess))
    names = [*standard.__all__, "list2cmdline"]
    assert {n for n in names if getattr(subprocess, n) is not getattr(standard, n)} == {
        *SIX,
        "Popen",
    }


def test_the_arguments_are_popens_in_its_order():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(PopenArguments) == parameters(standard.Popen)


@each_grouping
def test_a_timeout_ends_the_whole_tree_gracefully(grouping):
    script = """
        trap 'echo trapped; exit' TERM
        sleep 30 & echo $!; (setsid sleep 30 & echo $!); wait
    """
    with in_time(), pytest.raises(standard.TimeoutExpired) as caught:
        subprocess.run(script, shell=True, capture_output=True, text=True, timeout=SOON, **grouping)
    error = caught.value
    *pids, last = error.stdout.split()
    assert (len(pids), last) == (2, b"trapped") and not any(map(alive, pids))
    assert type(error) is standard.TimeoutExpired and not hasattr(error, "__notes__")
    assert (error.cmd, error.timeout, error.stderr) == (script, SOON, None)


def test_a_child_in_our_group_is_never_signalled_by_group(monkeypatch):
    groups = []
    monkeypatch.setattr(os, "killpg", lambda group, number: groups.append(group))
    with in_time(), pytest.raises(standard.TimeoutExpired):
        subprocess.call("sleep 30 & wait", shell=True, timeout=SOON)
    assert groups == []


def test_the_child_shares_our_group_and_session():
    code = "import os; print(os.getpgrp(), os.getsid(0))"
    seen = subprocess.check_output([sys.executable, "-S", "-c", code], text=True)
    assert seen == f"{os.getpgrp()} {os.getsid(0)}\n"


def test_a_job_that_holds_the_pipe_is_waited_for():
    # Longer than the drain, after which `run_sync` would close the pipe.
    assert subprocess.getstatusoutput("(sleep 0.7; echo late) & exit 3") == (3, "late")


def test_a_job_that_reads_the_input_gets_all_of_it(tmp_path):
    script = "exec 3<&0; (sleep 0.1; wc -c <&3 >count) & exit 0"
    subprocess.run(script, shell=True, input=bytes(3_000_000), cwd=tmp_path)
    assert eventually(lambda: written(tmp_path / "count")) == ["3000000"]


@each_grouping
@pytest.mark.parametrize("code", [0, 1])
def test_a_job_that_holds_the_pipe_too_long_is_a_timeout(grouping, code, seen):
    script = f"sleep 30 & echo $!; exit {code}"
    with in_time(), pytest.raises(standard.TimeoutExpired) as caught:
        subprocess.check_output(script, shell=True, timeout=SOON, **grouping)
    job = int(caught.value.stdout)
    signals = [e.signal for e in seen if isinstance(e, events.Signalled) and e.pid == job]
    assert not alive(job) and signals == [signal.SIGTERM]


@each_grouping
def test_a_daemon_is_left_after_a_clean_exit(grouping):
    script = "sleep 30 >/dev/null 2>&1 & echo $!"
    with in_time():
        job = subprocess.check_output(script, shell=True, timeout=60, **grouping)
    assert alive(job)
    kill_own(job)


def test_output_has_no_limit_of_ours(monkeypatch):
    monkeypatch.setattr("cuprum._options.settings.Settings.max_output", 10)
    assert subprocess.check_output(["head", "-c", "1000", "/dev/zero"]) == bytes(1000)


def test_call_neither_hangs_on_a_pipe_nor_waits_for_its_holder(tmp_path):
    script = "cat; head -c 999999 /dev/zero; sleep 30 & echo $! >job"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with in_time():
        assert subprocess.call(script, shell=True, cwd=tmp_path, **pipes) == 0
    kill_own(*written(tmp_path / "job"))


@linux_only
@tuned_only
def test_pipesize():
    code = f"import fcntl; print(*(fcntl.fcntl(n, {fcntl.F_GETPIPE_SZ}) for n in range(3)))"
    size, argv = 2 * os.sysconf("SC_PAGE_SIZE"), [sys.executable, "-S", "-c", code]
    done = subprocess.run(argv, input="x", text=True, capture_output=True, pipesize=size)
    assert done.stdout.split() == [str(size)] * 3


def test_close_fds_false_passes_the_hosts_descriptors_and_none_of_ours():
    with open(os.dup2(0, 222), "rb"):
        listings = [
            module.check_output(["ls", "/dev/fd"], close_fds=False).split()
            for module in (standard, subprocess)
        ]
    assert b"222" in listings[1] and len(listings[0]) == len(listings[1])


def test_a_budget_applies_and_the_error_says_so():
    with cuprum.budget(SOON), in_time(), pytest.raises(standard.TimeoutExpired) as caught:
        subprocess.getoutput("sleep 30")
    assert caught.value.timeout == SOON and "budget" in caught.value.__notes__[0]


def test_scopes_and_observers_apply(tmp_path, seen, monkeypatch):
    monkeypatch.setenv("PWD", "/ours")
    with cuprum.scope(cwd=tmp_path, env={"A": "scope"}):
        assert subprocess.getoutput("echo $A; pwd -P") == f"scope\n{tmp_path}"
        assert subprocess.check_output(["printenv", "PWD"], cwd="/") == b"/ours\n"
    assert [type(each) for each in seen] == [events.Started, events.Exited, events.Finished] * 2
    assert seen[3].argv == ("printenv", "PWD")


def test_allow_judges_the_program_that_would_really_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    for tool in (Path("tool"), Path("sub/tool")):
        tool.write_text("#!/bin/sh\n")
        tool.chmod(0o755)
    with cuprum.scope(allow=["./tool", "true"]):
        assert subprocess.call(["./tool"]) == subprocess.call(["false"], executable="true") == 0
        for options in (
            {"args": ["./tool"], "cwd": "sub"},
            {"args": ["tool"], "cwd": "sub", "env": {"PATH": "."}},
            {"args": ["true"], "executable": "false"},
            {"args": "true", "shell": True},
        ):
            with pytest.raises(cuprum.ProgramNotAllowed):
                subprocess.call(**options)
        with pytest.raises(FileNotFoundError, match="No such file or directory: 'missing'"):
            subprocess.call(["missing"])


def test_an_unknown_status_is_not_a_success():
    code = "signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(subprocess.call(['false']))"
    assert run_host(IMPORT + code) == ["255"]


def test_an_encoding_warning_names_the_callers_line():
    code = IMPORT + "subprocess.getoutput('true')\nsubprocess.run('true', text=True)"
    argv = [sys.executable, "-X", "warn_default_encoding", "-c", code]
    lines = standard.run(argv, capture_output=True, text=True).stderr.splitlines()
    places = [line.partition(" ")[0] for line in lines if "EncodingWarning" in line]
    assert places == ["<string>:2:", "<string>:3:"]


@pytest.mark.parametrize("grouping", ["none", "group", "session"])
def test_a_typed_ctrl_c_reaches_the_child_once(grouping):
    child = bare_program("standard/await_interrupt").argv
    with on_a_terminal(program("standard/interrupted_run", grouping, *child)) as terminal:
        terminal.expect("waiting")
        terminal.type("\x03")
        terminal.expect("interrupted")
        assert "got 1" in terminal.screen


def test_the_child_has_the_terminal_and_its_changes_last():
    code = """
        subprocess.check_call("stty -echo </dev/tty", shell=True)
        print("changed")
    """
    with on_a_terminal(host_argv(IMPORT + textwrap.dedent(code))) as terminal:
        terminal.expect("changed")
        assert not terminal.echoes()


def test_a_call_from_a_finalizer_at_shutdown_is_refused_and_does_not_hang():
    assert run_program("standard/call_at_shutdown") == ["refused"]


def through_popen(argv, **options):
    return subprocess.Popen(argv, stdout=subprocess.PIPE, **options).communicate()[0]


@pytest.mark.parametrize("output_of", [subprocess.check_output, through_popen])
def test_the_child_has_the_c_librarys_environment(output_of, monkeypatch):
    for name in ("CHANGED", "REMOVED", "PATH"):
        monkeypatch.setenv(name, os.environ.get(name, "old"))  # Undoing this undoes the rest.
    os.putenv("CHANGED", b"a=\xff")
    os.unsetenv("REMOVED")
    os.putenv("PATH", "/nowhere")  # The program is still found by that of ``os.environ``.
    seen, expected = (
        {each for each in output(["env", "-0"]).split(b"\0") if b"CUPRUM_RUNS" not in each}
        for output in (output_of, standard.check_output)
    )
    assert seen == expected and b"CHANGED=a=\xff" in seen and b"REMOVED=old" not in seen


@pytest.mark.parametrize("output_of", [subprocess.check_output, through_popen])
def test_a_preexec_fn_can_set_a_variable(output_of):
    argv = ["sh", "-c", "echo $FRUIT ${CUPRUM_RUNS:+marked}"]
    assert output_of(argv, preexec_fn=lambda: os.putenv("FRUIT", "fig")) == b"fig marked\n"


def test_a_scopes_path_finds_the_program(tmp_path):
    (tmp_path / "tool").symlink_to("/bin/sh")
    with cuprum.scope(env={"PATH": str(tmp_path)}):
        assert subprocess.call(["tool", "-c", "exit 5"]) == 5


@pytest.mark.parametrize(
    ("set_up", "logs"), [("nothing", False), ("level", True), ("handler", True)]
)
def test_it_logs_only_if_our_own_logger_is_set_up(set_up, logs):
    assert bool(run_program("standard/logs", set_up)) == logs
