"""Whatever is still in a stage's session is a background job, whichever group it is in."""

import errno
import fcntl
import shutil

import pytest

import cuprum
from cuprum import cmd
from cuprum.unittests.support import alive, kill_own, linux_only, python

# Other systems cannot tell that a session still has members once its leader's group is empty.
pytestmark = linux_only

JOB_CONTROL = cmd("bash", "-c", "set -m; sleep 30 >/dev/null 2>&1 & echo $!")
JOB_AND_DAEMON = python("""
    from subprocess import DEVNULL, Popen
    for leaving in ({"process_group": 0}, {"start_new_session": True}):
        print(Popen(["sleep", "30"], stdout=DEVNULL, stderr=DEVNULL, **leaving).pid)
""")


def outlived(result):
    """For each pid that the run printed, whether it was still alive. None is afterwards."""
    pids = result.stdout.split()
    found = [alive(pid) for pid in pids]
    for pid in filter(alive, pids):
        kill_own(pid)
    return found


@pytest.mark.skipif(shutil.which("timeout") is None, reason="needs timeout")
def test_a_job_under_timeout_is_stopped_and_named(every_run, tmp_path):
    # The stage waits until the job runs, by when ``timeout`` has moved to its own group.
    script = """
        mkfifo up
        timeout 30 sh -c 'echo $$ >up; exec sleep 30' >/dev/null 2>&1 &
        echo $!; cat up
    """
    result = every_run(cuprum.shell(script), cwd=tmp_path, drain=0.2, leftovers="group")
    assert outlived(result) == [False, False]
    assert result.ok and set(result.leftovers) == set(map(int, result.stdout.split()))


@pytest.mark.parametrize("target", [JOB_CONTROL, JOB_CONTROL | cmd("cat")], ids=["alone", "piped"])
def test_a_job_of_a_shell_with_job_control_is_stopped_and_named(every_run, target):
    result = every_run(target, drain=0.2, leftovers="group")
    assert (outlived(result), result.leftovers) == ([False], (int(result.stdout),))


def test_a_sandbox_that_will_not_say_whether_a_session_has_members_hides_no_job(run, monkeypatch):
    def control(descriptor, command, *arguments, real=fcntl.fcntl):
        if command == fcntl.F_SETOWN:
            raise OSError(errno.EPERM, "refused by the sandbox")
        return real(descriptor, command, *arguments)

    monkeypatch.setattr(fcntl, "fcntl", control)
    result = run(JOB_CONTROL, drain=0.2, leftovers="group")
    assert (outlived(result), result.leftovers) == ([False], (int(result.stdout),))
    with pytest.raises(cuprum.CuprumError, match="left a background job"):
        run(["sh", "-c", "sleep 30 &"], drain=0.2)
    assert run(["echo", "no job"]).stdout == "no job\n"


def test_such_a_job_gets_the_drain(run, tmp_path):
    script = "set -m; (sleep 0.1; touch finished) >/dev/null 2>&1 &"
    assert run(["bash", "-c", script], cwd=tmp_path, drain=20, leftovers="group").leftovers == ()
    assert (tmp_path / "finished").exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_daemon_beside_it_is_spared(run, terminal):
    result = run(
        JOB_AND_DAEMON, terminal=terminal, stdout=cuprum.CAPTURE, drain=0.2, leftovers="group"
    )
    assert (outlived(result), len(result.leftovers)) == ([False, True], 1)


@pytest.mark.parametrize("options", [{}, {"leftovers": "keep"}])
def test_it_can_be_kept(run, options):
    result = run(JOB_CONTROL, **options)
    assert (outlived(result), result.leftovers) == ([True], ())


def test_a_shell_session_keeps_it_until_the_session_ends():
    with cuprum.shell_session(drain=0.2) as session:
        job = session.run_sync("set -m; sleep 30 >/dev/null 2>&1 & echo $!").stdout
        session.run_sync("true")
        assert alive(job)
    assert not alive(job)
