"""What a session does where it cannot be one bash, and where one bash has nothing to compare."""

import gc
import os
import re
import shutil
import subprocess
import time

import psutil
import pytest

import cuprum
from cuprum import shell_session
from cuprum._session import driver, jobs, state
from cuprum.events import Finished
from cuprum.testing import Script, simulate
from cuprum.unittests.session.versions import bash_version, needs_terminals
from cuprum.unittests.support import GENEROUS, alive, eventually, host_argv, linux_only, run_program

QUIET = ">/dev/null 2>&1"
UNTIL_GO = "until [ -e go ]; do sleep .02; done"


@pytest.fixture
def sh(tmp_path):
    with shell_session(cwd=tmp_path, check=False, timeout=GENEROUS, drain=0.1) as session:
        yield session


def test_a_function_that_bash_cannot_read_back_costs_nothing_else(sh):
    sh.run_sync(
        "a() { echo a; }; z() { echo z; }; set -uo pipefail\n"
        "make() {\nmkdir -p d && cat >d/x <<EOF && chmod +x d/x\ntext\nEOF\n}"
    )
    result = sh.run_sync("a; z; [[ -o pipefail && -o nounset ]] && echo on; type -t make")
    assert result.stdout.startswith("a\nz\non\n")
    is_kept = result.stdout.endswith("function\n")  # Only some versions of bash have the fault.
    assert result.stderr == "" if is_kept else "the function make is lost" in result.stderr
    assert sh.run_sync("z").stderr == ""


@pytest.mark.parametrize("options", ["-v", "-xv"])
def test_verbose_prints_only_the_script(sh, options):
    sh.run_sync(f"set {options}")
    lines = sh.run_sync("echo one").stderr.splitlines()
    assert [line.lstrip("+ ") for line in lines] == ["echo one"] * (len(options) - 1)


@pytest.mark.parametrize("ending", ["exit 0", "set -e; false", "f() { exit; }; f", "kill $$"])
def test_an_exit_trap_runs_once_and_the_state_is_kept(sh, tmp_path, ending):
    result = sh.run_sync(f"mkdir sub; trap 'echo bye; late=1' EXIT; cd sub; {ending}")
    assert (result.stdout, sh.cwd) == ("bye\n", str(tmp_path / "sub"))
    assert sh.run_sync("echo $late; exit").stdout == "1\n"


def test_an_exit_trap_that_is_still_set_runs_as_the_block_ends(loop, tmp_path):
    file = tmp_path / "f"

    async def main():
        async with shell_session(cwd=tmp_path) as sh:
            await sh.run("name=f; touch f; trap 'rm $name' EXIT")
            assert (await sh.detach("trap 'echo own' EXIT").wait()).stdout == "own\n"
            await sh.detach("exit").wait()
            assert file.exists()

    loop(main)
    assert not file.exists()


def test_an_exit_trap_cannot_hold_the_block(tmp_path):
    with pytest.raises(cuprum.CuprumError, match="EXIT trap was cut short"):
        with shell_session(cwd=tmp_path, grace=1) as sh:
            sh.run_sync("trap 'echo $$ >pid; sleep 50' EXIT")
            began = time.monotonic()
    assert time.monotonic() - began < 40 and not alive((tmp_path / "pid").read_text())


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        ("cd /; exec true", ("everything",)),
        ("cd /; kill -9 $$", ("everything",)),
        ("cd /; builtin trap : EXIT; exit", ("everything",)),
        ("ulimit -n 100", ("ulimit",)),
        ("times=3; history=long", ()),
        ("cd /; (ulimit -n 100); export LC_ALL=C; exit 3", ()),
    ],
)
def test_the_result_says_what_did_not_carry_over(sh, script, lost):
    assert sh.run_sync(script).not_carried == lost


@pytest.mark.parametrize("start", [":", "set -T"])
def test_a_debug_trap_writes_nothing_into_the_state(sh, start):
    first = sh.run_sync(f"cd /usr; a=1; {start}; trap 'echo step' DEBUG")
    assert (first.not_carried, sh.cwd) == (("DEBUG",), "/usr")
    assert start != ":" or first.stdout == "" or bash_version() < (4, 0)
    assert sh.run_sync("echo $a").stdout == "step\n1\n"


def test_a_state_that_a_script_has_spoilt_is_not_taken(sh, tmp_path):
    result = sh.run_sync('builtin() { [[ $1 == pwd ]] || command "$@"; }; cd /; a=1')
    assert (result.not_carried, sh.cwd) == (("everything",), str(tmp_path))


def test_a_scripts_own_path_leaves_nothing_in_the_hash_table(sh, tmp_path):
    (tmp_path / "ls").symlink_to("/bin/pwd")
    sh.run_sync("ls", env={"PATH": str(tmp_path)})
    assert sh.run_sync("ls").stdout == "ls\n"


@pytest.mark.parametrize(
    ("ending", "code"),
    [(":", 0), ("exit 143", 143), ("set -e; false", 1), ("kill $$", -15), ("kill -9 $$", -9)],
)
def test_a_script_with_a_job_ends_at_once_with_its_own_status(sh, ending, code):
    result = sh.run_sync(f"sleep 30 {QUIET} & echo $!; {ending}")
    assert (result.returncode, result.stderr, result.truncated) == (code, "", False)
    assert alive(result.stdout)


def test_a_status_that_cannot_be_known_is_named(sh):
    sh.run_sync(f"({UNTIL_GO}; exit 3) {QUIET} & pid=$!; kill $$")
    result = sh.run_sync("touch go; wait $pid")
    assert result.returncode == 127 and "its status was lost" in result.stderr


@linux_only
def test_so_is_that_of_a_job_that_nobody_reaps():
    """In many containers and sandboxes, pid 1 leaves orphans as zombies."""
    code = """
        import ctypes; ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
        with shell_session(check=False, timeout=10) as sh:
            sh.run_sync("sleep .2 >/dev/null 2>&1 & pid=$!; kill $$")
            assert sh.run_sync("wait $pid").returncode == 127
    """
    subprocess.run(host_argv(code), check=True, timeout=GENEROUS * 2)


def test_where_the_last_job_cannot_be_filled_in_the_script_is_told(sh):
    pid = sh.run_sync(f"sleep 30 {QUIET} & echo $!").stdout.strip()
    result = sh.run_sync("echo $! '$!' $$!x | cut -d' ' -f1,2; cat <<END\n[$!]\nEND")
    assert result.stdout == f"{pid} $!\n[]\n" and f"Its pid is {pid}" in result.stderr
    assert f"Its pid is {pid}" in sh.run_sync("echo ${!:-none}").stderr


@linux_only
def test_a_job_outlives_its_scripts_terminal(sh):
    assert sh.run_sync(f"({UNTIL_GO}; echo late; exit 3) & pid=$!", pty=True).stdout == ""
    assert sh.run_sync("touch go; wait $pid").returncode == 3


@needs_terminals
@pytest.mark.parametrize("first", [":", "jobs >/dev/null", "kill -0 %1"])
def test_a_job_that_is_redirected_does_not_keep_the_terminal_as_its_stdin(sh, first):
    sh.run_sync(f"sleep 30 {QUIET} &")
    script = f"sleep 30 {QUIET} & {first}; sleep 30 >log 2>&1 &"
    assert not any(sh.run_sync(script, pty=True, drain=1.5).truncated for _ in range(4))


def test_a_bash_that_stays_for_its_jobs_is_idle(sh):
    bash = psutil.Process(int(sh.run_sync(f"sleep 30 {QUIET} & sleep 30 {QUIET} & echo $$").stdout))
    before = sum(bash.cpu_times()[:2])
    time.sleep(0.3)
    assert sum(bash.cpu_times()[:2]) - before < 0.1


def test_the_bash_under_test_is_the_one_that_was_asked_for(sh):
    wanted = os.environ.get("CUPRUM_TEST_BASH") or shutil.which("bash")
    assert os.path.samefile(sh.run_sync('printf %s "$BASH"').stdout, wanted)


@needs_terminals
@pytest.mark.parametrize("start", ["", "eval :;"], ids=["alone", "under a stage"])
def test_a_typed_ctrl_c_ends_a_script_only_if_it_ends_the_command(sh, start):
    sh.run_sync(":")
    for action, rest in (("exit 0", "later"), ("-", "")):
        command = f"sh -c 'trap \"{action}\" INT; echo up; read x'"
        job = sh.detach(f"{start} a={action[0]}; {command}; echo later", pty=True, remember=True)
        job.expect_sync("up", timeout=GENEROUS)
        job.settle_sync(GENEROUS, quiet=0.5)
        job.send_sync("\x03")
        assert job.wait_sync(GENEROUS).stdout.removeprefix("up").strip() == rest
        assert sh.run_sync("echo $? $a").stdout == ("0 e\n" if rest else "130 -\n")


def test_nothing_is_left_of_its_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with shell_session() as sh:
        pids = sh.run_sync(f"sleep 30 {QUIET} & echo $! $$").stdout.split()
        assert all(map(alive, pids)) and len(os.listdir(tmp_path)) == 1
    assert not any(map(alive, pids)) and os.listdir(tmp_path) == []


def test_a_detached_script_is_remembered_unless_another_has_begun(sh, tmp_path):
    assert sh.detach("cd /usr; a=1; exit 4", remember=True).wait_sync().not_carried == ()
    assert (sh.cwd, sh.run_sync("echo $? $a; cd -").stdout) == ("/usr", f"4 1\n{tmp_path}\n")
    slow = sh.detach(f"{UNTIL_GO}; a=slow", remember=True)
    sh.run_sync("a=quick; touch go")
    assert slow.wait_sync().not_carried == ("everything",)
    assert sh.run_sync("echo $a").stdout == "quick\n"


def test_a_later_detach_does_not_hide_the_failure_of_an_earlier_one():
    seen = []
    with pytest.raises(cuprum.CommandFailed), shell_session() as sh:
        with cuprum.scope(observe=seen.append):
            sh.detach("cat; exit 3", input="all of it")
        eventually(lambda: any(isinstance(event, Finished) for event in seen))
        sh.run_sync("true")
        sh.detach("true")


def test_it_is_remembered_though_nobody_waits(sh):
    sh.detach("cd /usr", remember=True)
    eventually(lambda: sh.cwd == "/usr")


def test_it_works_however_many_descriptors_are_open():
    assert run_program("session/many_descriptors") == ["{True}"] * 2


def test_an_open_session_does_not_grow(sh):
    def objects_after(count):
        for _ in range(count):
            sh.run_sync("n=$((${n-100} + 1))")
        gc.collect()
        return len(gc.get_objects()), len(sh._state.program)

    (objects, size), (more_objects, later_size) = objects_after(5), objects_after(20)
    assert more_objects - objects < 20 and later_size == size


def test_newer_syntax_is_only_in_the_string_that_a_newer_bash_evaluates():
    code = (driver.FUNCTIONS + driver.TRAP_FUNCTION + jobs.FUNCTIONS + jobs.STAND_INS).decode()
    newer = r"-[Rv] \$\w+ \]\]|@[aQ]\}|declare -\w*[gAn]|&>>|\|&|;;&|\{\w+\}[<>]|mapfile|\[-1\]"
    guarded = re.search(r"__cuprum_drop_locals='[^']*'", code)[0]
    assert re.search(newer, guarded) and not re.search(newer, code.replace(guarded, ""))


def test_a_newline_survives_a_bash_that_prints_a_backslash_before_it():
    printed = b'declare -- a="1\\\n2" b="\\\\\n"\n'
    assert state._restoring(printed) == b'declare -- a="1\n2" b="\\\\\n"\n'


def test_under_simulation_a_script_is_a_shell_command(tmp_path):
    with simulate() as world, shell_session(cwd=tmp_path, env={"A": "1"}) as sh:
        world.on(cuprum.shell("make test"), script=Script().out("ok\n"))
        assert sh.run_sync("make test").stdout == "ok\n"
        assert sh.detach("make test", remember=True).wait_sync().not_carried == ()
    assert [call.cwd for call in world.calls] == [str(tmp_path)] * 2
