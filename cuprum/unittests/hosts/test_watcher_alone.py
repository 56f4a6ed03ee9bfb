"""The host dies after a deploy has taken its files away, or by turning itself into a daemon."""

import os
import shutil
from pathlib import Path

import pytest

import cuprum
from cuprum.unittests.hosts.dying_host import all_die, hosting, kill_and_await_the_clean_up
from cuprum.unittests.hosts.second_interpreter import in_host, own_pid_namespace
from cuprum.unittests.support import alive, kill_own, linux_only, written

# The host's Python is a link in the test's folder, which it removes once its watcher has started.
LOSES_PYTHON = """
    os.symlink(sys.executable, "python")
    sys.executable = os.path.abspath("python")
    idle = detach(["sleep", "30"])
    os.unlink("python")
"""
# It takes a moment over each signal and carries on. One job has a group of its own, and the other
# has no mark.
STUBBORN = """
trap '' TERM HUP; env -i sleep 30 & plain=$!; timeout -s KILL 30 env --ignore-signal sleep 30 &
trap 'sleep .1; echo TERM >>signals' TERM; trap 'sleep .1; echo bye; echo HUP >>signals' HUP
echo $$ $plain $! >pids; for n in $(seq 300); do sleep .1; done
"""


@linux_only
@pytest.mark.parametrize(
    ("options", "signals"),
    [("stdout=File('out', atomic=True)", ["TERM"]), ("stop_signal=signal.SIGHUP", ["HUP"])],
)
def test_without_python_the_groups_get_their_signal_grace_and_kill(tmp_path, options, signals):
    code = f"run_sync(shell(sys.argv[1]), grace=1.2, {options})"
    with hosting(tmp_path, LOSES_PYTHON, code, script=STUBBORN) as (host, pids):
        kill_and_await_the_clean_up(host)
        all_die(pids)
    assert written(tmp_path / "signals") == signals
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


@linux_only
def test_without_the_package_a_job_that_outlives_its_stage_is_killed(tmp_path):
    tests = shutil.ignore_patterns("unittests")
    shutil.copytree(Path(cuprum.__file__).parent, tmp_path / "cuprum", ignore=tests)
    code = """
        assert sys.modules["cuprum"].__file__.startswith(os.getcwd())
        sys.path[:] = [each for each in sys.path if not os.path.isdir(each + "/cuprum")]
        run_sync(shell(sys.argv[1]), grace=0.3)
    """
    script = "sleep .1; (trap '' TERM; echo $$ $(env -i sleep 30 >&2 & echo $!) >pids); sleep 30"
    with hosting(tmp_path, code, script=script) as (host, pids):
        shutil.rmtree(tmp_path / "cuprum")
        kill_and_await_the_clean_up(host)
        all_die(pids)


@linux_only
def test_without_python_no_input_ends_and_what_was_kept_stays(tmp_path):
    code = """
        kept = run_sync(shell("sleep 30 >/dev/null 2>&1 & echo $!"), leftovers="keep").stdout
        job = detach(shell(sys.argv[1], kept), stdin=PIPE, grace=0.2)
        job.send_sync("by now the watcher knows of it\\n")
        time.sleep(30)
    """
    script = "trap '' TERM; read -r line; echo $$ $1 >pids; read -r line; touch committed"
    with hosting(tmp_path, LOSES_PYTHON, code, script=script) as (host, (stage, kept)):
        kill_and_await_the_clean_up(host)
        all_die([stage])
    assert alive(kept)
    kill_own(kept)
    assert os.listdir(tmp_path) == ["pids"]


@linux_only
@pytest.mark.permissions
def test_without_python_a_group_that_has_passed_to_a_stranger_is_left_alone(tmp_path):
    code = f"""
        os.chdir(sys.argv[1])
        if not (host := os.fork()):
            exec(textwrap.dedent({LOSES_PYTHON!r}))
            job = detach(["sleep", "30"], grace=0.9)
            with open("stage", "w") as file:  # By now the watcher knows of it.
                file.write(str(job.pid))
            time.sleep(30)
        stage = int(eventually(lambda: os.path.exists("stage") and open("stage").read()))
        (watcher,) = (each for each in psutil.Process(host).children() if each.name() == "sh")
        os.kill(host, signal.SIGKILL)
        os.waitpid(host, 0)
        assert os.waitpid(stage, 0)[1] == signal.SIGTERM
        time.sleep(0.05)
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(stage - 1))
        stranger = subprocess.Popen(["sleep", "30"], start_new_session=True)
        os.waitpid(watcher.pid, 0)
        print(stranger.pid == stage, stranger.poll())
    """
    words = in_host("import psutil, textwrap", code, args=[tmp_path], under=own_pid_namespace())
    assert words == ["True", "None"]


def test_a_host_that_forks_and_exits_at_once_has_its_runs_stopped():
    # The hook has the child wait for its parent's exit, which is the usual order on a busy machine.
    early = """
        def wait_for_the_parents_exit(parent=os.getpid()):
            while os.getppid() == parent:
                time.sleep(0.005)
        os.register_at_fork(after_in_child=wait_for_the_parents_exit)
    """
    code = """
        job = detach(["sleep", "30"])
        stage = job.pid
        if os.fork():
            os._exit(0)
        try:
            print(eventually(lambda: not alive(stage)), flush=True)
        finally:
            os._exit(0)  # An ordinary exit would wait for the parent's watchdog thread.
    """
    assert in_host(code, before_import=early) == ["True"]
