"""A shell that remembers, and that no script can break."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

import cuprum
from cuprum import Secret, TimeoutExpired, shell_session
from cuprum.testing import simulate
from cuprum.unittests import portable
from cuprum.unittests.session.versions import bash_version
from cuprum.unittests.support import (
    GENEROUS,
    alive,
    eventually,
    host_argv,
    in_time,
    linux_only,
    program,
    started,
    written,
)


@pytest.fixture
def sh(tmp_path):
    with shell_session(cwd=tmp_path, check=False, timeout=GENEROUS, drain=0.1) as session:
        yield session


def test_state_carries_over_on_every_event_loop(loop, tmp_path):
    (tmp_path / "a b").mkdir()

    async def main():
        async with shell_session(cwd=tmp_path, env={"GONE": "1"}) as sh:
            await sh.run("""
                cd 'a b'; unset GONE; export SEEN=$'x\\ny'; list=(1 '2 3'); declare -A map
                shopt -s extglob
                greet() { case $1 in +(a)) echo "hi $1";; esac; }; export -f greet
                alias hello='greet aa'; set -o pipefail; umask 077; shopt -u extglob
            """)
            result = await sh.run("""
                map[key]=value; echo "${GONE-unset} ${list[1]} ${!map[@]} $1"; printenv SEEN
                shopt -s extglob; hello; bash -O extglob -c 'greet a'; umask; pwd
                false | true || echo failed >&2
            """, "$(arg)")  # fmt: skip
            return result, sh.cwd

    result, cwd = loop(main)
    key = "key" if bash_version() >= (4, 0) else "0"  # Before that, all arrays had numbers as keys.
    assert result.stdout == f"unset 2 3 {key} $(arg)\nx\ny\nhi aa\nhi a\n0077\n{cwd}\n"
    assert (result.stderr, cwd) == ("failed\n", str(tmp_path / "a b"))


def test_a_virtual_environment_stays_active(sh):
    sh.run_sync('"$1" -m venv --without-pip env && . env/bin/activate', sys.executable, check=True)
    inside = sh.run_sync("command -v python; deactivate").stdout
    assert inside == f"{sh.cwd}/env/bin/python\n" != sh.run_sync("command -v python").stdout


HOSTILE = {
    "if then": 2,
    "echo 'open": 2,
    "cat <<END\nnever ends": 0,
    "echo \\": 0,
    "exit 7": 7,
    "exec sh -c 'exit 5'": 5,
    "set -e; false; echo later": 1,
    "set -u; echo $missing": 127,
    "set -n": 0,
    "cat; read line": 1,
    "exec >file 2>&1 <&-; echo hidden": 0,
    'for n in {3..254}; do eval "exec $n>&-"; done': 0,
    "trap 'echo bye' EXIT; exit 3": 3,
    "kill -9 $$": -9,
    "kill 0": -15,
    "return 4": 2,
    "unset PATH; IFS=x": 0,
    "set -a; shopt -s nullglob": 0,
    "declare() { :; }; set() { :; }; alias shopt=exit builtin=exit": 0,
    "readonly fixed=1; ulimit -f 0": 0,
    "mkdir -p gone/too; cd gone/too; rm -r ../../gone": 0,
}


@pytest.mark.parametrize(("script", "code"), HOSTILE.items(), ids=HOSTILE)
def test_no_script_breaks_it_or_leaks_into_the_next(sh, script, code):
    sh.run_sync("kept=yes")
    # Before bash 5, `eval` gave 1 for a syntax error, and so did a misplaced `return`.
    assert sh.run_sync(script).returncode == (1 if code == 2 and bash_version() < (5, 0) else code)
    for _ in range(2):
        after = sh.run_sync('echo "$kept"; echo err >&2')
        assert (after.stdout, after.stderr, after.returncode) == ("yes\n", "err\n", 0)


@pytest.mark.parametrize("ending", ["exit 1", "set -e; false", "trap 'echo bye' EXIT", "("])
def test_what_a_script_did_before_it_ended_is_kept(sh, ending):
    sh.run_sync(f"cd /; kept=yes\n{ending}")
    assert (sh.run_sync("echo $kept").stdout, sh.cwd) == ("yes\n", "/")


def test_a_script_never_lands_in_the_parent_of_a_removed_directory(sh, tmp_path):
    sh.run_sync("touch precious; mkdir gone; cd gone; rmdir ../gone")
    assert sh.run_sync("echo *").stdout == "*\n"
    assert (sh.run_sync("cd ..; echo *").stdout, sh.cwd) == ("precious\n", str(tmp_path))


def test_tracing_shows_only_the_scripts_own_commands(sh):
    assert sh.run_sync("set -ex").stderr == ""
    result = sh.run_sync("echo $LINENO >/dev/null; false; echo later")
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["echo", "false"]


@pytest.mark.parametrize(
    "stuck", ["sleep 30 & echo $! >job; wait", "echo $$ >job; while :; do read -t 9 <>fifo; done"]
)
def test_a_timeout_ends_that_script_and_no_earlier_job(sh, tmp_path, stuck):
    earlier = sh.run_sync("mkfifo fifo; sleep 30 & echo $!").stdout
    with in_time(), pytest.raises(TimeoutExpired, match=r"^`bash -c 'echo so far; ") as caught:
        sh.run_sync(f"echo so far; {stuck}; echo later", timeout=0.6)
    assert caught.value.stdout == "so far\n" and not alive(*written(tmp_path / "job"))
    assert alive(earlier) and sh.run_sync("echo on").stdout == "on\n"


def test_a_job_goes_on_writing_unheard(sh, tmp_path):
    sh.run_sync("(until [ -e go ]; do sleep .02; done; seq 200000 && echo $? >done) &")
    result = sh.run_sync("touch go; until [ -s done ]; do sleep .02; done; echo mine")
    assert (result.stdout, written(tmp_path / "done")) == ("mine\n", ["0"])


JOBS = """
    sleep 30 & echo $!; env -i sleep 30 & echo $!
    (setsid sh -c 'echo $$; exec sleep 30 >/dev/null' &) | head -1
"""


@pytest.mark.parametrize("features", ["all", "portable"])
def test_leaving_stops_every_job_and_daemon(monkeypatch, features):
    if features == "portable":
        portable.switch_off(monkeypatch)
    with shell_session(drain=0.1, timeout=0.001) as sh:
        pids = sh.run_sync(f"word=up; {JOBS}", timeout=GENEROUS).stdout.split()
        server = sh.detach("word=changed$word; echo $word; sleep 30")
        assert next(server.lines()) == "changedup" and len(pids) == 3 and all(map(alive, pids))
        assert sh.run_sync("echo $word", timeout=GENEROUS).stdout == "up\n"
    assert not any(map(alive, [*pids, server.pid]))
    assert server.wait_sync().outcome is cuprum.Outcome.STOPPED
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        sh.run_sync(":")


def test_a_cancellation_ends_the_script_and_the_jobs(loop):
    pids = []

    async def main():
        with anyio.CancelScope() as scope:
            async with shell_session(drain=0.1) as sh:
                pids.extend((await sh.run(JOBS)).stdout.split())
                await sh.run("echo up; sleep 30", on_line=lambda _: scope.cancel())

    with in_time():
        loop(main)
    assert len(pids) == 3 and not any(map(alive, pids))


def test_the_jobs_die_with_the_interpreter():
    code = """
        with shell_session(drain=0.1) as sh:
            print(*sh.run_sync("env -i sleep 30 & echo $!").stdout.split(), flush=True)
            time.sleep(30)
    """
    with started(host_argv(code)) as host:
        job = host.stdout.readline()
        assert alive(job)
    eventually(lambda: not alive(job))


def test_it_goes_on_if_its_cleanup_run_is_killed(sh):
    sh.run_sync(":")
    cleanup_run = sh._cleanup_run.runs[0]
    os.kill(cleanup_run.state.stages[0].pid, 9)
    eventually(lambda: cleanup_run.is_done)
    job = sh.run_sync("sleep 30 & echo $!").stdout
    sh.__exit__(None, None, None)
    assert not alive(job)


@linux_only
def test_the_state_is_in_no_file_and_no_argument_and_secrets_stay_masked(sh, tmp_path):
    sh.run_sync("token=$1", Secret("hunter2"))
    live = sh.detach("echo up; sleep 30")
    assert next(live.lines()) == "up"
    bash = psutil.Process(live.pid)
    assert "hunter2" not in f"{bash.cmdline()} {bash.environ()}"
    assert all(
        os.stat(f"/proc/{bash.pid}/fd/{each.fd}").st_nlink == 0 for each in bash.open_files()
    )
    with pytest.raises(cuprum.CommandFailed, match=r"stderr \| \*\*\*$"):
        sh.run_sync("echo $token >&2; false", check=True)


def test_a_script_may_be_of_any_length_and_hold_any_bytes(sh):
    text = "é\udcff" * 50_000  # That is more than one argument may hold.
    assert sh.run_sync(f"big='{text}'").ok
    assert sh.run_sync('printf %s "$big"').stdout_bytes == os.fsencode(text)


def test_a_scripts_own_cwd_and_env_are_its_own(sh, tmp_path):
    for _ in range(2):
        result = sh.run_sync(
            "new=1; echo $PWD $A$B${HOME-}", cwd="/", env={"A": "'a", "HOME": None}
        )
        assert result.stdout == "/ 'a\n"
    result = sh.run_sync("echo $PWD ${A-unset} $new; printenv HOME")
    assert result.stdout == f"{tmp_path} unset 1\n{os.environ['HOME']}\n"


def test_odd_names_in_the_environment_and_a_logical_directory_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("host.name", "2")
    (tmp_path / "link").symlink_to("/usr")
    with shell_session(cwd=tmp_path, env={"odd.name": "1"}) as sh:
        sh.run_sync("cd link")
        assert sh.run_sync("printenv host.name").stdout == "2\n"
        assert sh.run_sync('printenv host.name "$1"', "odd.name").stdout == "2\n1\n"
        assert sh.run_sync("printenv odd.name; cd ..; pwd").stdout == f"1\n{tmp_path}\n"


def test_scripts_take_turns(sh):
    script = "seen=$count; sleep .01; count=$((seen + 1))"

    async def tasks():
        await asyncio.gather(*(sh.run(script) for _ in range(5)))

    with ThreadPoolExecutor(5) as pool:
        threads = [pool.submit(sh.run_sync, script) for _ in range(5)]
        asyncio.run(tasks())
    assert all(each.result().ok for each in threads) and sh.run_sync("echo $count").stdout == "10\n"
    with pytest.raises(RuntimeError, match="already in a script"):
        sh.run_sync("echo", on_line=lambda _: sh.run_sync(":"))


def test_what_it_cannot_do_is_refused_by_name(sh, monkeypatch):
    for options in ({"retry": cuprum.Retry(2)}, {"user": "nobody"}, {"env": {"a;b": "1"}}):
        with pytest.raises(ValueError, match=next(iter(options))):
            sh.run_sync(":", **options)
    with simulate(), pytest.raises(ValueError, match="shell_session"):
        sh.run_sync(":")
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(cuprum.ProgramNotFound, match="needs bash"):
        shell_session()


def test_a_dry_run_starts_nothing(tmp_path, capsys):
    with shell_session(cwd=tmp_path, dry_run=True) as sh:
        assert sh.run_sync("touch file").outcome is cuprum.Outcome.SKIPPED
        assert not sh._cleanup_run.runs and os.listdir(tmp_path) == []
    assert capsys.readouterr().err == "+ bash -c 'touch file'\n"


CARRIED = [
    ("v=global; f() { local v=1 PATH=/nowhere; exit 1; }; f", "echo $v; dirname /x", "global\n/\n"),
    ("f() { exit 1; }; TOKEN=temporary f", "echo ${TOKEN-unset}", "unset\n"),
    ("a=(1 2); f() { local a=3; g; }; g() { local a=4; exit; }; f", "echo ${a[@]}", "1 2\n"),
    ("mkdir a; cd a; touch f; mv ../a ../b", "ls", "f\n"),
    ("my-f() { :; }; z() { echo z; }; set -o posix", "z; [[ -o posix ]] && echo on", "z\non\n"),
    ("unset PATH", "echo ${PATH-unset}", "unset\n"),
    (":", "trap 'echo once' ERR; false", "once\n"),
]


@pytest.mark.parametrize(("first", "second", "output"), CARRIED)
def test_the_next_script_sees_what_one_bash_would_show(sh, first, second, output):
    sh.run_sync(first)
    assert sh.run_sync(second).stdout == output


def test_lines_are_numbered_as_in_one_bash(sh):
    script = "echo $LINENO\necho $LINENO"
    sh.run_sync(":")
    assert sh.run_sync(script).stdout == cuprum.run_sync(["bash", "-c", script]).stdout


@linux_only
@pytest.mark.parametrize(
    ("args", "options"),
    [((), {"timeout": "soon"}), ((), {"env": {"a;b": "1"}}), ((None,), {}), ((), {"stdout": 1.5})],
)
def test_a_script_that_is_refused_holds_no_descriptor_while_its_error_is_kept(sh, args, options):
    for call in (sh.run_sync, sh.detach):
        with pytest.raises((TypeError, ValueError)) as caught:
            call(":", *args, **options)
        links = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
        assert not [link for link in links if "cuprum-script" in link], caught.value


def test_no_later_line_runs_after_sigquit(sh):
    with pytest.raises(TimeoutExpired) as caught:
        sh.run_sync("ulimit -c 0; sleep 30; echo later", timeout=0.6, stop_signal=3)
    assert caught.value.stdout == ""


def test_a_job_without_the_mark_is_stopped_however_it_was_started():
    with shell_session(drain=0.05) as sh:
        detached = sh.detach("env -i sleep 30 & echo $!").wait_sync().stdout
        in_its_own_group = sh.run_sync("set -m; env -i sleep 30 & echo $!").stdout
    assert not alive(detached) and not alive(in_its_own_group)


@pytest.mark.parametrize(
    ("death", "spawn"),
    [(signal.SIGTERM, "prompt"), (signal.SIGKILL, "prompt"), (signal.SIGKILL, "stalled")],
)
def test_a_live_script_gets_one_signal_and_its_own_grace_when_the_host_is_stopped(
    tmp_path, death, spawn
):
    script = "trap 'echo TERM >>log; n=40' TERM; echo $$; n=0; while [ $((n += 1)) -lt 50 ]"
    script += "; do sleep .1; done; echo tidied >>log"
    with started(program("session/live_script", script, spawn), cwd=tmp_path) as host:
        job = host.stdout.readline()
        host.send_signal(death)
        eventually(lambda: not alive(job))
    assert written(tmp_path / "log") == ["TERM", "tidied"]


def test_leaving_stops_a_script_that_another_thread_is_running():
    began = threading.Event()
    with ThreadPoolExecutor() as pool, in_time():
        with shell_session() as sh:
            job = pool.submit(sh.run_sync, "echo; sleep 30", on_line=lambda _: began.set())
            assert began.wait(GENEROUS)
        assert job.result().outcome is cuprum.Outcome.STOPPED


@pytest.mark.permissions
@pytest.mark.parametrize("spoil", ["rmdir ../d; touch ../d", "chmod 644 ."])
def test_a_directory_that_cannot_be_entered_breaks_nothing(sh, tmp_path, spoil):
    sh.run_sync(f"touch precious; mkdir d; cd d; {spoil}")
    assert [sh.run_sync("echo *").stdout for _ in range(2)] == ["*\n"] * 2
    assert sh.cwd == str(tmp_path / "d") and sh.run_sync("cd /").ok and sh.cwd == "/"


def test_a_scope_around_it_is_its_start_and_one_inside_is_for_those_scripts():
    with cuprum.scope(env={"A": "outer", "B": "outer"}), shell_session() as sh:
        with cuprum.scope(env={"B": "inner", "C": "inner"}):
            assert sh.run_sync("echo $A $B $C; unset A").stdout == "outer inner inner\n"
        assert sh.run_sync("echo ${A-unset} $B ${C-unset}").stdout == "unset outer unset\n"


def test_a_timeout_while_the_state_is_being_loaded_loses_none_of_it():
    with shell_session(timeout=GENEROUS) as sh:
        sh.run_sync("a=({1..30000}); z=kept")  # The array is slow to load, and comes first.
        for limit in (0.01, 0.02, 0.04):
            with pytest.raises(TimeoutExpired):
                sh.run_sync("sleep 30", timeout=limit)
        assert sh.run_sync("echo $z").stdout == "kept\n"
