"""What a child is given beside its arguments: descriptors, a user, groups, a umask and PWD."""

import errno
import grp
import os
import pwd
import subprocess
import sys

import pytest

from cuprum import ProgramNotExecutable, TimeoutExpired, cmd, run_sync, scope, shell, start
from cuprum._system.posix.spawn import Spawn
from cuprum.testing import Script, simulate
from cuprum.unittests.support import SOON, alive, in_time, run_program

pytestmark = pytest.mark.permissions

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
NOBODY = pwd.getpwnam("nobody")
IDS = "echo $(id -u) $(id -g) / $(id -G)"


@pytest.fixture
def holding():
    """Makes a descriptor from which some text can be read."""
    opened = []

    def make(text):
        read_end, write_end = os.pipe()
        os.write(write_end, text.encode())
        os.close(write_end)
        opened.append(read_end)
        return read_end

    yield make
    for descriptor in opened:
        os.close(descriptor)


def test_a_passed_descriptor_keeps_its_number_and_stays_ours(every_run, holding):
    number = holding("passphrase")
    assert every_run(["cat", f"/dev/fd/{number}"], pass_fds=[1, number]).stdout == "passphrase"
    assert not os.get_inheritable(number)


def test_a_commands_own_descriptors_replace_the_runs(holding):
    own, shared = holding(""), holding("")
    script = f"cat; for n in {own} {shared}; do test -e /dev/fd/$n && printf $n; done; echo ."
    stages = shell(script, pass_fds=[own]) | shell(script) | shell(script, pass_fds=())
    assert run_sync(stages, pass_fds=[shared]).stdout.split() == [f"{own}.", f"{shared}.", "."]


def test_a_closed_descriptor_is_refused_before_any_stage_starts(run, seen):
    os.close(number := os.dup2(2, 200))
    with pytest.raises(ValueError, match="pass_fds holds 200, which is not an open descriptor"):
        run(cmd("true") | cmd("true", pass_fds=[number]))
    assert seen == []


def test_a_simulated_stage_takes_descriptors(holding):
    with simulate() as world:
        world.on("gpg", script=Script().out("done"))
        assert run_sync(["gpg"], pass_fds=[holding("")]).stdout == "done"


def identity(output):
    ids, groups = output.split("/")
    return *map(int, ids.split()), set(map(int, groups.split()))


@pytest.fixture
def in_group_4242():
    before = os.getgroups()
    os.setgroups([4242])
    yield
    os.setgroups(before)


@as_root
@pytest.mark.parametrize("user", ["nobody", NOBODY.pw_uid])
def test_a_user_gets_its_own_groups_and_none_of_ours(run, user, in_group_4242):
    own = set(os.getgrouplist("nobody", NOBODY.pw_gid))
    assert identity(run(shell(IDS), user=user).stdout) == (NOBODY.pw_uid, NOBODY.pw_gid, own)


@as_root
def test_groups_that_are_named_win_over_the_users_own(in_group_4242):
    def ids(**options):
        return identity(run_sync(shell(IDS, **options)).stdout)

    zero = grp.getgrgid(0).gr_name
    assert ids(user="nobody", group=77, extra_groups=[zero, 78]) == (NOBODY.pw_uid, 77, {0, 77, 78})
    assert ids(user=1_234_567, group=77) == (1_234_567, 77, {77})
    assert ids(group=77) == (0, 77, {77, 4242})
    assert ids(extra_groups=[]) == (0, os.getgid(), {os.getgid()})


@as_root
def test_a_commands_own_user_wins_even_if_it_is_id_0():
    stages = shell("id -u", user=0) | shell("cat; id -u")
    assert run_sync(stages, user="nobody").stdout.split() == ["0", str(NOBODY.pw_uid)]


@as_root
def test_a_timeout_ends_a_tree_that_runs_as_another_user(every_run):
    script = "trap '' TERM; echo $$; sleep 30 & echo $!; setsid sleep 30 & echo $!; wait"
    with in_time(), pytest.raises(TimeoutExpired) as caught:
        every_run(shell(script, user="nobody"), timeout=SOON, grace=0.05, drain=10)
    pids = caught.value.stdout.split()
    assert len(pids) == 3 and not any(map(alive, pids)) and not caught.value.result.survivors


@as_root
def test_a_live_process_on_a_pty_takes_a_user():
    with start(["id", "-u"], user="nobody", pty=True) as process:
        assert list(process.lines()) == [str(NOBODY.pw_uid)]


def test_an_ordinary_user_may_name_itself_and_is_told_why_not_another():
    assert run_program("command/ordinary_user") == ["True", "True"]


@pytest.mark.parametrize("option", [{"user": "nob0dy"}, {"group": "nob0dy"}])
def test_an_unknown_name_in_a_later_stage_starts_nothing(run, option, seen):
    with pytest.raises(ValueError, match=r"there is no \w+ named 'nob0dy'"):
        run(cmd("true") | cmd("true", **option))
    assert seen == []


def test_a_commands_own_umask_wins_even_if_it_is_0(run):
    stages = shell("umask", umask=0) | shell("cat; umask") | shell("cat; umask", umask=-1)
    assert [int(mask, 8) for mask in run(stages, umask=0o27).stdout.split()] == [0, 0o27, 0o27]


def test_a_pasted_command_keeps_its_user_and_its_umask():
    assert str(cmd("id", user="a b", group=5)) == "sudo -u 'a b' -g '#5' -- id"
    assert str(cmd("id", user="a", cwd="/")) == "sudo -u a -- sh -c '(cd -- / && id)'"
    assert int(subprocess.getoutput(str(shell("umask", umask=0o27))), 8) == 0o27


@pytest.mark.parametrize(
    "option", [{"user": 0}, {"group": 0}, {"extra_groups": []}, {"umask": 0}, {"pass_fds": [1]}]
)
def test_windows_refuses_each_by_name(option, monkeypatch):
    for entry in (lambda: cmd("true", **option), lambda: run_sync(["true"], **option)):
        with pytest.raises(ValueError, match=f"^{next(iter(option))} is not available on Windows"):
            with monkeypatch.context() as patch:
                patch.setattr(sys, "platform", "win32")
                entry()


@pytest.mark.parametrize(
    ("cwd", "named"), [("a b", "a b"), ("./a b/", "a b"), ("link", "link"), ("link/..", "a b")]
)
def test_pwd_names_the_working_directory(run, cwd, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a b/inner")
    assert run(["printenv", "PWD"], cwd=cwd).stdout == f"{tmp_path / named}\n"


def test_pwd_is_left_to_a_caller_who_sets_it_or_asks_for_an_empty_environment(monkeypatch):
    monkeypatch.setenv("PWD", "/ours")
    show = cmd("printenv", "PWD", ok_codes=(0, 1))
    assert run_sync(show).stdout == "/ours\n"
    with scope(cwd="/"):
        assert run_sync(show).stdout == "/\n"
        assert run_sync(show, env={"PWD": "/said"}).stdout == "/said\n"
        assert run_sync(show, inherit_env=False).stdout == ""


@pytest.mark.parametrize(("name", "code"), [("EBADEXEC", 85), ("EBADARCH", 86), ("EBADMACHO", 88)])
def test_what_macos_says_of_a_foreign_binary_means_not_executable(name, code, monkeypatch):
    def refuse(*_):
        raise OSError(code, "Bad CPU type in executable")

    monkeypatch.setitem(errno.errorcode, code, name)
    monkeypatch.setattr(Spawn, "start", refuse)
    with pytest.raises(ProgramNotExecutable, match="cannot be executed: Bad CPU type"):
        run_sync(["true"])
