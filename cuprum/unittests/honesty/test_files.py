"""Files that we make for a run: fixed data, atomic files, and another user's streams."""

import os
import pwd
import shutil
import stat
from pathlib import Path

import pytest

import cuprum
from cuprum import CAPTURE, CuprumError, File, Outcome, Secret, as_file, cmd, run_sync, shell
from cuprum._run.run import active_runs
from cuprum.unittests.support import eventually, kill_own, linux_only, python

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@linux_only
def test_fixed_data_can_be_opened_again_and_can_seek_and_has_no_name(every_run):
    script = 'cat "$1" "$1"; tail -c 2 "$1"; stat -L -c " %h %a" "$1"'
    result = every_run(shell(script, as_file(Secret("hunter2"))))
    assert result.stdout == "hunter2hunter2r2 0 600\n" and len(result.stages) == 1


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_ssh_keygen_signs_with_a_key_that_is_never_on_disk(run):
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"])
    key = as_file(Secret(Path("key").read_text()))
    signed = run(["ssh-keygen", "-Y", "sign", "-n", "file", "-f", key], input="release")
    assert signed.stdout.startswith("-----BEGIN SSH SIGNATURE-----")


@linux_only
def test_a_path_goes_through_proc_where_there_is_no_dev_fd(run, monkeypatch):
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: "/dev/fd" not in str(path) and access(path, mode)
    )
    result = run(shell('echo "${1%/*}" "${2%/*}"; cat "$@"', as_file("a"), as_file(cmd("echo"))))
    assert result.stdout == "/proc/self/fd /proc/self/fd\na\n"


def test_text_can_be_joined_to_a_file(run):
    argument = "file:" + as_file("a") + "," + as_file(cmd("echo", "b")) + "," + Secret("hunter2")
    code = """
        import sys
        *paths, last = sys.argv[1].removeprefix("file:").split(",")
        print(*[open(path).read().strip() for path in paths], last)
    """
    assert run(python(code, argument)).stdout == "a b hunter2\n"
    assert str(cmd("use", argument)) == "use file:<(data),<(echo b),'***'"
    with pytest.raises(TypeError, match=r"with \+"):
        format(as_file("a"))


def test_the_directory_is_synced_after_the_rename(run, monkeypatch):
    def fsync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), os.path.exists("out")))

    synced = []
    monkeypatch.setattr(os, "fsync", fsync)
    run(["true"], stdout=File("out", atomic=True))
    assert synced == [(False, False), (True, True)]


def test_no_atomic_file_is_replaced_if_one_cannot_be_synced(run, monkeypatch):
    def fsync(descriptor):
        if next(calls):
            raise OSError(28, "No space left on device")

    calls = iter(range(9))
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        run(["true"], stdout=File("out", atomic=True), stderr=File("log", atomic=True))
    assert os.listdir() == []


@pytest.mark.parametrize("umask", [0o077, 0])
def test_the_umask_applies_to_the_files_that_we_create(run, umask):
    Path("old").touch(0o640)
    stdout = [
        File("atomic", atomic=True),
        Path("plain"),
        File("appended", append=True),
        Path("old"),
    ]
    run(["true"], stdout=stdout, umask=umask)
    run(cmd("true") | cmd("true", umask=umask), stdout=Path("own"), umask=0o027)
    modes = {name: stat.S_IMODE(os.stat(name).st_mode) for name in os.listdir()}
    assert modes.pop("old") == 0o640 and set(modes.values()) == {0o666 & ~umask}


@pytest.mark.parametrize(("job", "leftovers"), [("setsid sleep 30", "group"), ("sleep 30", "keep")])
def test_an_atomic_file_that_is_still_being_written_is_not_put_in_place(run, job, leftovers):
    script = f"{job} 2>/dev/null & until [ $(ps -o comm= $!) = sleep ]; do :; done; echo $! >pid"
    with pytest.raises(CuprumError, match="out' was not replaced"):
        run(shell(script), stdout=File("out", atomic=True), leftovers=leftovers)
    kill_own(Path("pid").read_text())
    assert os.listdir() == ["pid"]


@needs_root
def test_another_user_gets_their_own_home_and_name(run):
    show, home = 'echo "$HOME $USER $LOGNAME"', pwd.getpwnam("daemon").pw_dir
    assert run(shell(show), user="daemon", cwd="/").stdout == f"{home} daemon daemon\n"
    assert run(shell(show, user=1), cwd="/", env={"HOME": "/x"}).stdout == "/x daemon daemon\n"
    assert run(shell(show), user=54321, group=54321, cwd="/").stdout == "  \n"
    with cuprum.shell_session(user="daemon", cwd="/") as session:
        assert {session.run_sync(show).stdout for _ in "12"} == {f"{home} daemon daemon\n"}


@needs_root
def test_other_users_can_open_their_own_streams(run):
    copy = "cat /dev/stdin >/dev/stdout; echo $USER >/dev/stderr"
    target = shell(copy, user="daemon") | shell(f'{copy}; cat "$1"', as_file("!"), user="nobody")
    # On Linux, opening a pipe waits for its other end, so the input has to last until then.
    slowly = shell("echo data; sleep 0.5") | target
    result = run(slowly, cwd="/", stderr=[CAPTURE, len], timeout=30)
    assert (result.stdout, result.stderr) == ("data\n!", "daemon\nnobody\n")
    assert run(shell("echo x >/dev/stderr"), user="daemon", cwd="/", pty=True).stdout == "x\r\n"


# Traces and dry runs


def test_a_trace_can_be_pasted_with_its_redirections(run, capsys):
    Path("my input").write_text("b\na\n")
    noisy = shell("sort; echo one >&2", stderr=cuprum.STDOUT) | shell("cat; echo two >&2")
    files = {"stdin": Path("my input"), "stderr": File("log", append=True)}
    run(noisy, stdout=File("out", atomic=True), dry_run=True, **files)
    assert os.listdir() == ["my input"]
    run_sync(["bash", "-c", capsys.readouterr().err.removeprefix("+ ")])
    assert (Path("out").read_text(), Path("log").read_text()) == ("a\nb\none\n", "two\n")


def test_a_trace_names_every_file_and_masks_them(capsys):
    target, here = cmd("dump", Secret("hunter2")), os.getcwd()
    run_sync(target, stdout=[Path("a"), Path("hunter2")], stderr=cuprum.STDOUT, dry_run=True)
    run_sync(target, stdout=cuprum.DEVNULL, dry_run=True)
    assert capsys.readouterr().err.splitlines() == [
        f"+ dump '***' > >(tee {here}/a > '{here}/***') 2>&1",
        "+ dump '***' > /dev/null",
    ]


def test_a_read_only_command_runs_even_in_a_dry_run(run, capsys):
    look, change = cmd("echo", "abc123", read_only=True), cmd("touch", "changed")
    with cuprum.scope(dry_run=True):
        assert run(look | cuprum.transform(iter)).stdout == "abc123\n"
        with cuprum.start(shell("echo live", read_only=True)) as process:
            assert process.wait_sync().stdout == "live\n"
        assert cuprum.run_many_sync([look, change]).results[0].stdout == "abc123\n"
        for skipped in (
            run(look | change),
            run(look(as_file(change))),
            run(look, stdout=Path("f")),
        ):
            assert skipped.outcome is cuprum.Outcome.SKIPPED
    assert os.listdir() == [] and capsys.readouterr().err.startswith("+ echo abc123 |")


def test_a_dry_run_checks_nothing_that_an_earlier_step_could_change(run):
    later = {"user": "not-yet-a-user", "group": "not-yet-a-group", "cwd": "not-yet"}
    with cuprum.scope(dry_run=True), cuprum.shell_session(**later) as session:
        results = [run(cmd("./new", **later), stdin=Path("new")), run(["new"], **later)]
        results += [session.run_sync("new"), *cuprum.run_many_sync([["new"]], **later).results]
    assert {result.outcome for result in results} == {cuprum.Outcome.SKIPPED}


@pytest.mark.parametrize(
    ("call", "outcome", "content"),
    [("fsync", Outcome.CANCELLED, "old"), ("replace", Outcome.SUCCEEDED, "new\n")],
)
def test_an_interrupted_commit_reports_which_file_is_there(monkeypatch, call, outcome, content):
    def then_interrupt(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    real = getattr(os, call)
    Path("f").write_text("old")
    monkeypatch.setattr(os, call, then_interrupt)
    with cuprum.scope(observe=(seen := []).append), pytest.raises(KeyboardInterrupt):
        cuprum.run_sync(["echo", "new"], stdout=File("f", atomic=True))
    assert (seen[-1].result.outcome, Path("f").read_text()) == (outcome, content)


def test_output_that_ctrl_c_kept_from_a_destination_is_no_success():
    def interrupted_once_the_run_is_over(data):
        if not writes:
            writes.append(data)
            eventually(lambda: all(run.is_done for run in active_runs()))
            raise KeyboardInterrupt

    writes, seen = [], []
    with cuprum.scope(observe=seen.append), pytest.raises(KeyboardInterrupt):
        run_sync(["echo", "all"], stdout=interrupted_once_the_run_is_over)
    assert seen[-1].result.outcome is Outcome.CANCELLED
