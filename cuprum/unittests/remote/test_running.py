"""What a remote program gets, and what comes back."""

import os
import pickle
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cuprum.subprocess
from cuprum import (
    PIPE,
    STDOUT,
    ConnectionFailed,
    File,
    Limits,
    ProgramNotAllowed,
    ProgramNotExecutable,
    ProgramNotFound,
    Secret,
    SpawnError,
    Usage,
    Via,
    as_file,
    cmd,
    run_many_sync,
    run_sync,
    scope,
    shell,
    start,
)
from cuprum._remote import protocol
from cuprum.testing import Script, simulate
from cuprum.unittests.remote.sides import need
from cuprum.unittests.support import linux_only, sizes

pytestmark = linux_only

AWKWARD = [
    b"",
    b"a b",
    b"'",
    b'"',
    b"$(exit 3)`x`",
    b"a\nb\n",
    b"\xff\x01\x7f\x81",
    b"\\n%s!",
    b"-x",
]
WORDS = st.binary(max_size=12).filter(lambda word: b"\0" not in word) | st.sampled_from(AWKWARD)


def test_the_program_gets_all_that_it_is_given_and_all_that_it_gives_comes_back(via, tmp_path):
    (folder := tmp_path / "a 'b'\n\udcff").mkdir()
    script = r"""
        printf '%s\0' "$VALUE" "${HOME-unset}" "$PWD" "$@" >&2
        umask; sed -n 's/^SigIgn:.\{10\}//p' /proc/$$/status; ls /proc/$$/fd; cat; exit 255
    """
    value, data = b"".join(AWKWARD), os.urandom(1_000_003)
    command = shell(script, *AWKWARD, cwd=folder.name, env={"VALUE": value}, umask=0o027)
    with scope(via=via, cwd=tmp_path, env={"HOME": None}):
        result = run_sync(command, input=data, check=False)
    assert result.stderr_bytes.split(b"\0")[:-1] == [value, b"unset", os.fsencode(folder), *AWKWARD]
    # It has the umask, no ignored signal, only its three streams, and the whole input. The high
    # signals are left out, since glibc's ``posix_spawn`` may have started us with one ignored.
    assert result.stdout_bytes == b"0027\n0000000\n0\n1\n2\n" + data
    assert (result.returncode, result.truncated, result.search_failed) == (255, False, False)
    assert (result.stages[0].pid, result.usage) == (None, Usage())


@pytest.mark.slow
@settings(max_examples=50, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(words=st.lists(WORDS, max_size=20), value=WORDS)
def test_any_arguments_and_env_arrive_byte_for_byte(via, words, value):
    command = shell(r'printf "%s\0" "$VALUE" "$@"', *words, env={"VALUE": value}, via=via)
    assert run_sync(command).stdout_bytes.split(b"\0")[:-1] == [value, *words]


@pytest.mark.parametrize("login_shell", ["bash", "tcsh"])
def test_neither_a_login_shell_nor_its_banner_changes_anything(sshd, login_shell):
    login = f'printf Hello; printf Hi >&2; exec {need(login_shell)} -c "$SSH_ORIGINAL_COMMAND"'
    result = run_sync(cmd("printf", r"%s\0", *AWKWARD), via=sshd.via(login=login))
    assert (result.stdout_bytes.split(b"\0")[:-1], result.stderr) == (AWKWARD, "")


def test_inherit_env_can_leave_the_remote_environment_out(via):
    listed = run_sync([need("env")], via=via, inherit_env=False, env={"A": "1"}).stdout.split("\n")
    assert "A=1" in listed and not [line for line in listed if line.startswith("PATH=")]


def test_the_remote_script_changes_no_variable_of_the_remote_environment():
    script = Path(protocol.__file__).with_name("remote_side.sh").read_text()
    names = {name.removeprefix("cuprum_") for name in re.findall(r"\$\{?([a-z]\w+)", script)}
    via = Via(["env", *(f"{name}=mine" for name in {*names, "line"})])
    assert run_sync(["printenv", "line", *names], via=via).stdout == "mine\n" * (len(names) + 1)


def test_a_relative_cwd_and_a_script_start_from_the_remote_sides_own_directory(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/script").write_text("#! /bin/sh -e\npwd")
    (tmp_path / "app/script").chmod(0o755)
    with scope(via=Via(["env", "-C", tmp_path]), cwd="app"):
        assert run_sync(["./script"]).stdout == f"{tmp_path}/app\n"


def test_a_value_in_env_is_in_no_process_list(ssh):
    value = os.urandom(8).hex()
    script = shell('echo "$KEY"; read -r _', env={"KEY": Secret(value)}, via=ssh)
    with start(script, stdin=PIPE) as process:
        process.ready_sync(line=value, timeout=30)
        lines = [" ".join(each.cmdline()) for each in psutil.Process().children(recursive=True)]
    assert any("$KEY" in line for line in lines) and not any(value in line for line in lines)


@pytest.mark.slow
def test_large_input_and_output_pass_whole(via):
    data = os.urandom(200_000_003)
    assert run_sync(["cat"], via=via, input=data).stdout_bytes == data


def test_files_and_pipelines_work_across_sides(ssh, prefix, tmp_path):
    (tmp_path / "in").write_text("b\na\n")
    pipeline = cmd("sort", via=ssh) | cmd("tr", "a-z", "A-Z") | cmd("rev", via=None)
    run_sync(
        pipeline, via=prefix, stdin=tmp_path / "in", stdout=File(tmp_path / "out", atomic=True)
    )
    assert (tmp_path / "out").read_text() == "A\nB\n"
    assert run_sync(cmd("cat", as_file(cmd("echo", "remote", via=prefix)))).stdout == "remote\n"


def test_merged_streams_keep_their_order(prefix):
    script = shell("for n in 1 2 3; do echo o$n; echo e$n >&2; done", via=prefix)
    assert run_sync(script, stderr=STDOUT).stdout.split() == ["o1", "e1", "o2", "e2", "o3", "e3"]


@pytest.mark.parametrize("remote_stage", [0, 1])
def test_a_reader_that_has_had_enough_ends_the_writer(via, remote_stage):
    stages = [cmd("yes"), cmd("head", "-1")]
    stages[remote_stage] = stages[remote_stage].replace(via=via)
    assert run_sync(stages[0] | stages[1], timeout=30).stdout == "y\n"


def test_a_reply_that_ends_like_a_report_is_not_held_back(prefix):
    with start(["cat"], via=prefix, stdin=PIPE, timeout=30) as process:
        process.send_sync(b"a\xff")
        assert process.read_sync(2, timeout=30) == b"a\xff"


def test_output_that_looks_like_a_report_is_only_output(prefix):
    # The program cannot know the token. It is in neither its environment nor a process list.
    fake = b"\xff" + b"0" * 24 + b" exited 0\n\xff"
    result = run_sync(
        shell('printf %s "$1"; printf %s "$1" >&2; exit 4', fake), via=prefix, check=False
    )
    assert (result.returncode, result.stdout_bytes, result.stderr_bytes) == (4, fake, fake)


def test_reports_are_found_wherever_the_stream_is_cut():
    data = b"a\xff\xffkey exited 1\n\xffke\xffkey closed\n"
    for cut in range(len(data)):
        splitter = protocol.Splitter("key")
        pieces = [*splitter.split(data[:cut]), *splitter.split(data[cut:])]
        assert b"".join(each for each in pieces if isinstance(each, bytes)) == b"a\xff\xffke"
        assert [each for each in pieces if isinstance(each, list)] == [["exited", "1"], ["closed"]]


def test_a_signal_reaches_the_remote_program(prefix):
    script = shell("trap 'exit 7' USR1; sleep 30 & echo up; wait", via=prefix)
    with start(script, check=False, drain=0) as process:
        process.ready_sync(line="up", timeout=30)
        process.signal(signal.SIGUSR1)
        assert process.wait_sync().returncode == 7


@pytest.mark.parametrize(
    ("program", "cwd", "error", "words"),
    [
        ("cuprum-no-such-program", ".", ProgramNotFound, "was not found in PATH"),
        ("./plain", ".", ProgramNotExecutable, "not an executable"),
        ("./dos", ".", ProgramNotFound, "Windows line endings"),
        ("true", "missing", FileNotFoundError, "cwd"),
    ],
    ids=["missing", "plain", "dos", "cwd"],
)
def test_what_cannot_start_there_is_a_spawn_error(via, tmp_path, program, cwd, error, words):
    (tmp_path / "plain").touch()
    (tmp_path / "dos").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "dos").chmod(0o755)
    with pytest.raises(SpawnError, match=f"via .*{words}") as caught:
        run_sync([program], via=via, cwd=tmp_path / cwd, check=False)
    assert isinstance(caught.value, error)


def test_a_tool_that_the_remote_side_lacks_is_named(tmp_path):
    (tmp_path / "sh").symlink_to("/bin/sh")
    with pytest.raises(ConnectionFailed, match="needs a dd"):
        run_sync(["true"], via=Via(["env", f"PATH={tmp_path}"]))


def test_what_a_login_shell_says_is_quoted_only_if_it_refuses():
    nologin = Via(["sh", "-c", "echo This account is not available.; exit 1"])
    with pytest.raises(ConnectionFailed, match=r"stdout \| This account is not available"):
        run_sync(["true"], via=nologin)
    with_banner = Via(["sh", "-c", 'echo Wel"come"; exec "$@"', "sh"])
    with pytest.raises(ConnectionFailed) as caught:
        run_sync(shell("kill -KILL $PPID"), via=with_banner, timeout=30)
    assert "Welcome" not in str(caught.value)


def test_a_leading_tilde_in_cwd_is_the_remote_home_whatever_is_around_it(tmp_path, capsys):
    (site := tmp_path / "my $site").mkdir()
    via = Via(["env", f"HOME={tmp_path}"])
    with scope(via=via, cwd="/usr"):
        assert run_sync(["pwd"], cwd="~/my $site", trace=True).stdout == f"{site}\n"
        with scope(cwd="~"):
            assert run_sync(cmd("pwd", cwd="my $site")).stdout == f"{site}\n"
    pasted = capsys.readouterr().err.removeprefix("+ ")
    assert subprocess.check_output(["bash", "-c", pasted], text=True) == f"{site}\n"


def test_a_missing_client_is_named():
    with pytest.raises(ProgramNotFound, match=r"its client 'cuprum-no-such-client'.*this machine"):
        run_sync(["true"], via=Via(["cuprum-no-such-client"]))


def test_output_that_cannot_be_stored_fails_the_run(prefix):
    with pytest.raises(OSError, match="No space left"):
        run_sync(["echo", "data"], via=prefix, stdout=Path("/dev/full"), check=False)


@sizes("count", 3, 50)
def test_many_runs_at_once(prefix, count):
    batch = run_many_sync([["echo", n] for n in range(count)], via=prefix, limit=count)
    assert [int(result.stdout) for result in batch.results] == list(range(count))


@pytest.mark.parametrize(
    "options",
    [
        {"limits": Limits(processes=9)},
        {"pty": True},
        {"terminal": True},
        {"pass_fds": [1]},
        {"user": 0},
        {"group": 0},
        {"spare": ["tmux"]},
        {"env": {"a.b": "1"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_works_only_here_is_refused_by_name(prefix, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} cannot be used with via"):
        run_sync(["true"], via=prefix, **options)


def test_so_are_as_file_a_port_and_the_standard_functions(prefix):
    with scope(via=prefix):
        with pytest.raises(ValueError, match="as_file cannot"):
            run_sync(cmd("cat", as_file("text")))
        with start(["sleep", 30]) as process, pytest.raises(ValueError, match="port cannot"):
            process.ready_sync(port=1, timeout=30)
        with pytest.raises(ValueError, match=r"cuprum\.subprocess cannot"):
            cuprum.subprocess.run(["true"])


def test_a_via_is_a_value_that_cannot_smuggle_an_option():
    web = Via.ssh("web", "-p", 2222)
    assert pickle.loads(pickle.dumps(web)) == web == Via.ssh("web", "-p", "2222")
    assert Via.sudo("app").prefix == ("sudo", "-n", "-u", "app", "--")
    assert Via.container("c", "-u0", engine="podman").prefix == ("podman", "exec", "-i", "-u0", "c")
    for make in (Via.ssh, Via.sudo, Via.container):
        with pytest.raises(ValueError, match="begin with '-'"):
            make("-oProxyCommand=x")
    with pytest.raises(ValueError, match=r"use Via\.ssh"):
        Via(["ssh", "web"])
    with pytest.raises(TypeError, match="must be a Via"):
        cmd("true", via="web")


def test_a_trace_can_be_pasted(ssh, tmp_path, capsys):
    run_sync(cmd("touch", "a b", cwd=tmp_path), via=ssh, dry_run=True)
    line = capsys.readouterr().err.removeprefix("+ ")
    assert line.startswith("ssh ") and not (tmp_path / "a b").exists()
    subprocess.run(["bash", "-c", line], check=True, stdin=subprocess.DEVNULL)
    assert (tmp_path / "a b").exists()


def test_allow_and_a_simulation_see_the_remote_command():
    web = Via.ssh("web")
    with simulate() as world, scope(via=web, allow=["uptime"]):
        world.on("uptime", script=Script().out("up"))
        assert run_sync(cmd("uptime", cwd="app") | cmd("uptime", via=None)).stdout == "up"
        with pytest.raises(ProgramNotAllowed):
            run_sync(["reboot"])
    assert [call.via for call in world.calls] == [web, None]
    assert world.calls[0].cwd == "app"
