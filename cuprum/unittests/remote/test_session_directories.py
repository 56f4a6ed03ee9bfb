"""A session stays in its directory as one bash does, on this machine and on a remote one."""

import shutil
import subprocess

import pytest

from cuprum import Via, shell_session
from cuprum.unittests.support import GENEROUS, alive, linux_only

pytestmark = linux_only

SWITCH = 'ln -sfn releases/new "$ROOT/current"'


@pytest.fixture(params=["here", "prefix", "ssh"])
def via(request):
    return None if request.param == "here" else request.getfixturevalue(request.param)


def lay_out(root):
    for release in ("old", "new"):
        (root / "releases" / release / "sub").mkdir(parents=True)
        (root / "releases" / release / f"{release}.txt").touch()
    (root / "current").symlink_to("releases/old")
    return root


def switch(root):
    (root / "current").unlink()
    (root / "current").symlink_to("releases/new")


def test_a_link_that_is_switched_does_not_move_the_session(via, tmp_path):
    root = lay_out(tmp_path / "it's a\nroot")
    with shell_session(via=via, cwd=root) as sh:
        sh.run_sync("cd current")
        switch(root)
        assert sh.run_sync("echo *.txt", cwd=".").stdout == "old.txt\n"
        for _ in range(2):
            assert sh.run_sync('rm -f ./*.txt; echo "$PWD"').stdout == f"{root}/current\n"
            assert sh.cwd == str(root / "current")
    assert [file.name for file in root.glob("releases/*/*.txt")] == ["new.txt"]


def test_nor_does_it_when_the_old_target_is_removed(via, loop, tmp_path):
    async def main():
        async with shell_session(via=via, cwd=lay_out(tmp_path)) as sh:
            await sh.run("cd current")
            switch(tmp_path)
            shutil.rmtree(tmp_path / "releases/old")
            for _ in range(2):
                assert (await sh.run('echo * "$PWD"')).stdout == f"* {tmp_path}/current\n"

    loop(main)


@pytest.mark.parametrize("via", [None, Via(["env"])], ids=["here", "prefix"])
@pytest.mark.parametrize(
    "steps",
    [
        [SWITCH, "pwd", "cd ..", "cd -"],
        [SWITCH, "cd -", "cd current"],
        [SWITCH, "cd missing", 'cd "$PWD"'],
        [SWITCH, "set -eu; (cd ..; pwd); pushd .. >/dev/null", "popd >/dev/null"],
        [SWITCH, "cd ../releases/old", "declare -F cd pushd pwd"],
        ['cd() { echo mine; builtin cd "$@"; }', SWITCH, "cd /", "cd /usr"],
        [f'{SWITCH}; rm -r "$ROOT/releases/old"', "true", "cd .."],
        ['mv "$ROOT"/releases/{old,aside}; mv "$ROOT"/releases/{new,old}', "true"],
    ],
)
def test_it_goes_on_from_there_as_one_bash_does(via, tmp_path, steps):
    scripts = [f"ROOT=$PWD; cd current; {steps[0]}", *steps[1:]]
    scripts = [f'{each}; echo "$? $PWD $OLDPWD" *' for each in scripts]
    root = lay_out(tmp_path / "root")
    one_bash = subprocess.run(
        ["bash", "-c", "\n".join(scripts)], cwd=root, capture_output=True, text=True, check=True
    )
    shutil.rmtree(root)
    with shell_session(via=via, cwd=lay_out(root), timeout=GENEROUS) as sh:
        assert "".join(sh.run_sync(each).stdout for each in scripts) == one_bash.stdout


def test_a_first_script_with_its_own_cwd_leaves_the_session_where_it_began(tmp_path):
    with shell_session(via=Via(["env", "-C", tmp_path])) as sh:
        sh.run_sync("true", cwd="/usr")
        assert sh.run_sync("pwd").stdout == f"{tmp_path}\n"


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exit_trap_runs_and_the_jobs_end_with_no_limit_on_grace(via, loop, is_async, tmp_path):
    script = "trap 'touch trapped' EXIT; sleep 40 >/dev/null 2>&1 & echo $!"
    session = shell_session(via=via, cwd=tmp_path, grace=None)

    async def main():
        async with session:
            return (await session.run(script)).stdout

    if is_async:
        job = loop(main)
    else:
        with session:
            job = session.run_sync(script).stdout
    assert (tmp_path / "trapped").exists() and not alive(job)
