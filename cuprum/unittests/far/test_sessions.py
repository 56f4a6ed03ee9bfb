"""Shell sessions on a far side."""

import pytest

from cuprum import ConnectionFailed, Secret, TimeoutExpired, Via, scope, shell_session
from cuprum.testing import Script, simulate
from cuprum.unittests.far.sides import own_processes
from cuprum.unittests.support import alive, eventually, linux_only

pytestmark = linux_only

JOB = "sleep 40 >/dev/null 2>&1 & echo $!"


def test_the_state_carries_over_and_the_jobs_end_with_the_block(ssh, tmp_path):
    (folder := tmp_path / "a\nb").mkdir()
    with scope(via=ssh), shell_session(cwd=tmp_path, env={"KEY": Secret("hush")}, drain=5) as sh:
        sh.run_sync('cd "$1"; unset HOME; f() { echo "${HOME-unset} $KEY"; }', folder)
        job = sh.run_sync(f"big=$(seq 9000); {JOB}").stdout
        assert sh.run_sync("f").stdout == "unset hush\n"
        assert sh.run_sync("echo ${#big}").stdout == "43892\n"
        assert sh.cwd == str(folder) and alive(job)
    assert not alive(job)


def test_a_timeout_ends_only_its_own_script(prefix):
    with shell_session(via=prefix) as sh:
        job = sh.run_sync(JOB, drain=0.1).stdout
        with pytest.raises(TimeoutExpired) as caught:
            sh.run_sync("x=kept; sleep 40 & echo $!; wait $!", timeout=2, drain=10)
        assert alive(job) and not alive(caught.value.stdout)
        assert sh.run_sync("echo $x").stdout == "kept\n"


def test_a_relative_cwd_is_the_far_sides_and_a_removed_one_is_not_left(tmp_path):
    (tmp_path / "app/gone").mkdir(parents=True)
    with scope(via=Via(["env", "-C", tmp_path]), cwd="app"), shell_session(check=False) as sh:
        assert sh.run_sync("pwd; cd gone; rmdir ../gone").stdout == f"{tmp_path}/app\n"
        assert sh.run_sync("ls -A; touch file").stdout == ""
    assert not list((tmp_path / "app").iterdir())


def test_no_script_starts_before_the_connection_that_is_to_stop_its_jobs(tmp_path):
    # The session's own client is the first to be started.
    slow_first = 'if mkdir "$0" 2>/dev/null; then sleep 1; fi; exec "$@"'
    with shell_session(via=Via(["sh", "-c", slow_first, tmp_path / "first"])) as sh:
        job = sh.run_sync(JOB).stdout
    assert not alive(job)


def test_losing_the_sessions_connection_stops_its_jobs_and_is_raised(ssh):
    with pytest.raises(ConnectionFailed, match="did not confirm"), shell_session(via=ssh) as sh:
        job = sh.run_sync(JOB).stdout
        (client,) = own_processes("ssh")
        client.kill()
        eventually(lambda: not alive(job))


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
