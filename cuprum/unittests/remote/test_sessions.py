"""Shell sessions on a remote side."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cuprum import ConnectionFailed, Secret, TimeoutExpired, Via, scope, shell_session
from cuprum.testing import Script, simulate
from cuprum.unittests.remote.sides import COUNTER, QUEUED, notes_of_counter, own_processes
from cuprum.unittests.support import (
    alive,
    eventually,
    host_argv,
    kill_own,
    linux_only,
    started,
    written,
)

pytestmark = linux_only

JOB = "sleep 40 >/dev/null 2>&1 & echo $!"
ONCE = ["up", "signalled", "done"]
COUNTING_JOB = '"$@" job >/dev/null 2>&1 &'
COUNTING_SCRIPT = 'exec "$@" script'


def test_the_state_carries_over_and_the_jobs_end_with_the_block(ssh, tmp_path):
    (folder := tmp_path / "a\nb").mkdir()
    with scope(via=ssh), shell_session(cwd=tmp_path, env={"KEY": Secret("hush")}, drain=5) as sh:
        changes = 'cd "$1"; unset HOME; f() { echo "${HOME-unset} $KEY"; }; big=$(seq 9000)'
        job = sh.run_sync(f"{changes}; {JOB}", folder).stdout
        assert sh.run_sync("f; echo ${#big}").stdout == "unset hush\n43892\n"
        assert sh.cwd == str(folder) and alive(job)
    assert not alive(job)


def test_a_relative_cwd_is_the_remote_sides_and_a_removed_one_is_not_left(tmp_path):
    (tmp_path / "app/gone").mkdir(parents=True)
    with scope(via=Via(["env", "-C", tmp_path]), cwd="app"), shell_session(check=False) as sh:
        assert sh.run_sync("pwd; cd gone; rmdir ../gone").stdout == f"{tmp_path}/app\n"
        assert sh.run_sync("ls -A; touch file").stdout == ""
    assert not list((tmp_path / "app").iterdir())


def test_a_timeout_ends_only_its_own_script(prefix):
    with shell_session(via=prefix) as sh:
        job = sh.run_sync(JOB, drain=0.1).stdout
        with pytest.raises(TimeoutExpired) as caught:
            sh.run_sync("x=kept; sleep 40 & echo $!; wait $!", timeout=2, drain=10)
        assert alive(job) and not alive(caught.value.stdout)
        assert sh.run_sync("echo $x").stdout == "kept\n"


def test_no_script_starts_before_the_connection_that_is_to_stop_its_jobs(tmp_path):
    # The session's own client is the first to be started.
    slow_first = 'if mkdir "$0" 2>/dev/null; then sleep 0.5; fi; exec "$@"'
    with shell_session(via=Via(["sh", "-c", slow_first, tmp_path / "first"])) as sh:
        job = sh.run_sync(JOB).stdout
    assert not alive(job)


def test_losing_the_sessions_connection_stops_its_jobs_and_is_raised(ssh):
    with pytest.raises(ConnectionFailed, match="did not confirm"), shell_session(via=ssh) as sh:
        job = sh.run_sync(JOB).stdout
        client = min(own_processes("ssh"), key=lambda each: (each.create_time(), each.pid))
        client.kill()
        eventually(lambda: not alive(job))


def test_the_hosts_death_signals_a_script_and_an_earlier_job_once_each(tmp_path):
    code = f"""
        with shell_session(via=Via(["env"]), cwd=sys.argv[1], stop_signal={QUEUED}, grace=20) as sh:
            sh.run_sync({COUNTING_JOB!r}, *{COUNTER!r})
            sh.run_sync({COUNTING_SCRIPT!r}, *{COUNTER!r})
    """
    files = [tmp_path / "job", tmp_path / "script"]
    with started(host_argv(code, tmp_path)):
        eventually(lambda: all(map(written, files)))
    assert [notes_of_counter(file) for file in files] == [ONCE, ONCE]


def test_so_does_leaving_the_block_while_another_thread_runs_a_script(prefix, tmp_path):
    files = [tmp_path / "job", tmp_path / "script"]
    options = {"cwd": tmp_path, "stop_signal": QUEUED, "grace": 20}
    with ThreadPoolExecutor() as pool, shell_session(via=prefix, **options) as sh:
        sh.run_sync(COUNTING_JOB, *COUNTER)
        pool.submit(sh.run_sync, COUNTING_SCRIPT, *COUNTER)
        eventually(lambda: all(map(written, files)))
    assert [written(file) for file in files] == [ONCE, ONCE]


def test_so_does_losing_only_the_sessions_connection(tmp_path):
    # Each client notes its pid, and is a ``cat`` that passes the frames on.
    client = 'echo $$ >>"$0"; exec 3>&1; exec cat > >(exec "$@" >&3 3>&-) 3>&-'
    via = Via(["bash", "-c", client, tmp_path / "clients"])
    options = {"cwd": tmp_path, "stop_signal": QUEUED, "grace": 20}
    with pytest.raises(ConnectionFailed), shell_session(via=via, **options) as sh:
        sh.run_sync("true")
        clients = filter(alive, written(tmp_path / "clients"))
        own_client = min(
            clients, key=lambda pid: (psutil.Process(int(pid)).create_time(), int(pid))
        )
        script = sh.detach(COUNTING_SCRIPT, *COUNTER)
        eventually(lambda: written(tmp_path / "script"))
        kill_own(own_client)
        script.wait_sync()
    assert notes_of_counter(tmp_path / "script") == ONCE


def test_a_script_cannot_be_moved_elsewhere(prefix):
    with shell_session() as sh:
        with pytest.raises(ValueError, match="via is for shell_session"):
            sh.run_sync("true", via=prefix)
        with scope(via=prefix), pytest.raises(ValueError, match="via is for shell_session"):
            sh.run_sync("true")


def test_a_simulation_tells_where_a_script_ran():
    with simulate() as world, shell_session(via=Via.ssh("web")) as sh:
        world.on(script=Script())
        sh.run_sync("uptime")
    assert [call.via for call in world.calls] == [Via.ssh("web")]
