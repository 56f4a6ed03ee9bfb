"""The promises on the remote side: nothing is left, and half an input never ends cleanly."""

import asyncio
import os
import pickle
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

import cuprum
from cuprum import (
    PIPE,
    CommandFailed,
    ConnectionFailed,
    CuprumError,
    File,
    Retry,
    TimeoutExpired,
    Via,
    cmd,
    run_sync,
    shell,
    start,
)
from cuprum.unittests.remote.sides import COUNTER, QUEUED, need, own_processes, with_shell
from cuprum.unittests.support import (
    alive,
    eventually,
    eventually_async,
    in_time,
    kill_own,
    linux_only,
    program,
    sizes,
    started,
    written,
)

pytestmark = linux_only

# A confirmation has to come within ``drain``, which this makes enough on a busy machine.
PATIENT = {"grace": 1, "drain": 10}

# A plain job, one that ignores signals, a daemon, and a job that has no mark and no parent.
TREE = """
sleep 40 & plain=$!
sh -c 'trap "" TERM HUP; : >stubborn; exec sleep 40' & stubborn=$!
daemon=$(setsid sh -c 'echo $$; exec sleep 40 >/dev/null' &)
hidden=$(env -i /bin/sh -c 'echo $$; exec /bin/sleep 40 >/dev/null' &)
until [ -e stubborn ]; do sleep 0.02; done
trap 'echo bye; echo bye >&2; echo once >>cleaned; exit 0' TERM INT
echo $$ $plain $stubborn $daemon $hidden >pids
echo up
wait
"""
COMMIT = 'trap "" TERM; echo $$ >pids; cat >part && mv part final'

# For what turns on grep or dd, more than on the shell. Under bash those are the same as over ssh.
with_each_set_of_tools = pytest.mark.parametrize(
    "via", ["ssh", "busybox", pytest.param("bash", marks=pytest.mark.slow)], indirect=True
)
on_each_route = pytest.mark.parametrize(
    "ssh",
    ["kept", *(pytest.param(r, marks=pytest.mark.slow) for r in ("new", "nested"))],
    indirect=True,
)


def tree_pids(folder):
    return eventually(lambda: written(folder / "pids"))


def wait_for_end_of(pid):
    """Asks less often than ``eventually``, since these waits last for seconds."""
    eventually(lambda: not alive(pid) or time.sleep(0.05))


def assert_stopped_soon(folder):
    for pid in tree_pids(folder):
        wait_for_end_of(pid)
    assert (folder / "cleaned").read_text() == "once\n"


@contextmanager
def frozen(processes):
    try:
        for each in processes:
            each.suspend()
        yield
    finally:
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                each.resume()


@with_each_set_of_tools
def test_a_stop_ends_the_whole_tree_and_keeps_what_it_prints(via, tmp_path):
    with start(shell(TREE), via=via, cwd=tmp_path, **PATIENT) as process:
        process.ready_sync(line="up", timeout=30)
        result = process.stop_sync()
    assert not any(map(alive, tree_pids(tmp_path)))
    assert (result.stdout, result.stderr, result.search_failed) == ("up\nbye\n", "bye\n", False)
    assert (tmp_path / "cleaned").read_text() == "once\n"
    assert not result.stages[0].killed  # Only its job has ignored the signal.


def test_each_process_gets_the_stop_signal_once(via, tmp_path):
    script = shell('"$@" job & setsid "$@" daemon & exec "$@" program', *COUNTER)
    files = [tmp_path / name for name in ("job", "daemon", "program")]
    with start(script, via=via, cwd=tmp_path, stop_signal=QUEUED, grace=20) as process:
        eventually(lambda: all(map(written, files)))
        process.stop_sync()
    assert [written(file) for file in files] == [["up", "signalled", "done"]] * 3


def test_a_program_is_not_blamed_for_a_reader_that_holds_its_output_up(prefix, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    script = shell("head -c 100000 /dev/zero; echo up >&2; exec sleep 40", via=prefix)
    with open(fifo, "r+b", 0), start(script, stdout=fifo, grace=0.3, drain=2) as process:
        process.ready_sync(line="up", timeout=30)
        result = process.stop_sync()
    assert (result.stages[0].killed, result.search_failed, result.truncated) == (False, False, True)


@with_each_set_of_tools
def test_a_timeout_gets_past_input_that_the_program_does_not_read(via, tmp_path):
    script = shell("echo $$ >pids; exec sleep 40", via=via, cwd=tmp_path)
    with in_time(), pytest.raises(TimeoutExpired, match="were stopped with SIGTERM") as caught:
        run_sync(cmd("cat", "/dev/zero") | script, timeout=2, grace=10, drain=10)
    assert not caught.value.result.search_failed and not alive(*tree_pids(tmp_path))


def test_a_cancellation_ends_it(prefix, tmp_path):
    async def main():
        script = shell("setsid sleep 40 & echo $$ $! >pids; wait", via=prefix)
        task = asyncio.create_task(cuprum.run(script, cwd=tmp_path, **PATIENT))
        pids = await eventually_async(lambda: written(tmp_path / "pids"))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and not any(map(alive, pids))

    asyncio.run(main())


def test_the_stop_signal_and_target_apply_there(prefix):
    script = """
        sh -c 'trap "echo worker" USR1; echo up; sleep 40 & wait' &
        trap 'echo master; exit' USR1; wait
    """
    options = {"stop_signal": signal.SIGUSR1, "stop_target": "stages", **PATIENT}
    with start(shell(script), via=prefix, **options) as process:
        process.ready_sync(line="up", timeout=30)
        assert process.stop_sync().stdout == "up\nmaster\n"


@pytest.mark.parametrize(
    ("fail_fast", "between"),
    [(True, []), (False, []), (False, [cmd("cat", "-u")])],
    ids=["by default", "without fail_fast", "nor through another stage"],
)
def test_a_failed_producer_commits_nothing(via, tmp_path, fail_fast, between):
    pipeline = shell("echo half; until [ -s part ]; do sleep 0.05; done; exit 1")
    for stage in [*between, shell(COMMIT, via=via)]:
        pipeline |= stage
    with pytest.raises(CommandFailed, match="stage 1 of") as caught:
        run_sync(pipeline, cwd=tmp_path, fail_fast=fail_fast, grace=0.05, drain=10)
    assert caught.match("ignored SIGTERM and was killed")
    assert not caught.value.result.search_failed and not alive(*tree_pids(tmp_path))
    assert not (tmp_path / "final").exists()


def test_nor_does_a_consumer_that_cannot_be_killed(tmp_path):
    # In this bash, signals to the tree have no effect, as if it belonged to another user.
    (tmp_path / "bin").mkdir()
    no_signals = 'BASH_FUNC_kill%%=() { [ "${2#-}" = "$program" ] || builtin kill "$@"; }'
    via = Via([*with_shell(tmp_path / "bin", "bash").prefix, no_signals])
    producer = shell("echo half; until [ -s part ]; do sleep 0.02; done; exit 1")
    with pytest.raises(CommandFailed, match="did not confirm"):
        run_sync(producer | shell(COMMIT, via=via), cwd=tmp_path, grace=0.1)
    program = psutil.Process(int(*tree_pids(tmp_path)))
    try:
        with pytest.raises(psutil.TimeoutExpired):
            program.wait(4)  # The remote side gives up after trying for about three seconds.
    finally:
        if alive(program.pid):
            os.killpg(program.pid, signal.SIGKILL)
    assert not (tmp_path / "final").exists()


def test_a_failed_remote_producer_is_named_and_commits_nothing_here(ssh, tmp_path):
    producer = shell("echo half; echo why >&2; exit 3", via=ssh)
    with pytest.raises(CommandFailed, match=r"stage 1 via ssh \S+@remote.* code 3.*\n.*why"):
        run_sync(producer | shell(COMMIT), cwd=tmp_path, grace=0.3)
    assert not (tmp_path / "final").exists()


@on_each_route
def test_the_hosts_death_ends_the_tree_and_commits_nothing(ssh, tmp_path, request):
    (other := tmp_path / "other").mkdir()
    pickled = pickle.dumps((ssh, "new" not in request.node.callspec.id, TREE, COMMIT)).hex()
    with started(program("remote/two_runs_and_a_fork", pickled, tmp_path, other)) as host:
        eventually(lambda: written(tmp_path / "pids") and written(other / "part"))
        child = host.stdout.readline()
    try:
        assert_stopped_soon(tmp_path)
        wait_for_end_of(*tree_pids(other))
    finally:
        kill_own(child)
    assert not (other / "final").exists()


@pytest.mark.parametrize("victim", ["ssh", "sshd"])
@on_each_route
def test_a_dropped_connection_is_no_status_and_ends_the_tree(ssh, tmp_path, victim):
    with start(shell(TREE), via=ssh, cwd=tmp_path, check=False, **PATIENT) as process:
        process.ready_sync(line="up", timeout=30)
        for each in own_processes(victim):
            each.kill()
        with pytest.raises(ConnectionFailed, match="did not confirm") as caught:
            process.wait_sync()
    assert caught.value.result.returncode is None and caught.value.result.search_failed
    assert_stopped_soon(tmp_path)


SLOW_TO_CLEAN_UP = """
if [ -e pids ]; then echo second >>order; exit; fi
trap 'echo told >>order; sleep 0.3; echo cleaned >>order; exit 1' TERM
echo $$ >pids; echo up
sleep 40 & wait
"""


@pytest.mark.parametrize("drop", ["killed", "frozen"])
@on_each_route
def test_the_next_attempt_waits_until_the_last_has_gone_there(run, ssh, tmp_path, drop):
    """A frozen sshd never tells the first attempt's script that its client has gone."""

    def drop_the_connection(line):
        if drop == "frozen":
            stack.enter_context(frozen(own_processes("sshd")))
        for each in own_processes("ssh"):
            each.kill()

    options = {"via": ssh, "cwd": tmp_path, "on_line": drop_the_connection, **PATIENT}
    with ExitStack() as stack:
        assert run(shell(SLOW_TO_CLEAN_UP), retry=Retry(2, backoff=0), **options).earlier
    assert written(tmp_path / "order") == ["told", "cleaned", "second"]


@on_each_route
def test_a_dropped_connection_is_no_end_of_input_even_without_fail_fast(ssh, tmp_path):
    pipeline = shell("echo half; sleep 40", via=ssh) | shell(COMMIT)
    with start(pipeline, cwd=tmp_path, fail_fast=False, check=False, grace=0.3) as process:
        eventually(lambda: written(tmp_path / "part"))
        own_processes("ssh")[0].kill()
        with pytest.raises(ConnectionFailed):
            process.wait_sync()
    assert not (tmp_path / "final").exists()


def test_a_client_that_exits_0_with_output_missing_has_failed(tmp_path):
    cutting = Via(["sh", "-c", '"$@" | { dd bs=1 count=500 2>/dev/null; cat >/dev/null; }', "sh"])
    with pytest.raises(ConnectionFailed):
        run_sync(["seq", 1000], via=cutting, stdout=File(tmp_path / "out", atomic=True), timeout=30)
    assert not (tmp_path / "out").exists()


def test_a_killed_remote_side_commits_nothing(prefix, tmp_path):
    with start(shell(COMMIT), via=prefix, cwd=tmp_path, stdin=PIPE) as process:
        process.send_sync("half\n")
        eventually(lambda: written(tmp_path / "part"))
        program = psutil.Process(int(*tree_pids(tmp_path)))
        group = os.getpgid(program.ppid())
        assert psutil.Process(group).ppid() == os.getpid()
        sleeps = own_processes("sleep")
        os.killpg(group, signal.SIGKILL)
        try:
            with pytest.raises(ConnectionFailed, match="did not confirm"):
                process.wait_sync()
            with pytest.raises(psutil.TimeoutExpired):
                program.wait(0.5)
            assert not (tmp_path / "final").exists()
        finally:
            for each in (program, *sleeps):
                each.kill()


@on_each_route
def test_cut_off_by_a_silent_network_it_ends_by_its_own_timeout(ssh, tmp_path):
    with start(shell(TREE), via=ssh, cwd=tmp_path, timeout=4, grace=0.5) as process:
        process.ready_sync(line="up", timeout=30)
        with frozen(own_processes("sshd")):
            with in_time(), pytest.raises(TimeoutExpired, match="did not confirm") as caught:
                process.wait_sync()
            assert caught.value.result.search_failed
            assert_stopped_soon(tmp_path)


def test_a_client_that_never_connects_is_ended_and_left_nothing():
    with in_time(), pytest.raises(TimeoutExpired) as caught:
        run_sync(["true"], via=Via(["sh", "-c", "exec sleep 40"]), timeout=0.2, grace=10)
    assert not caught.value.result.search_failed


def test_a_stop_before_the_remote_side_is_ready_leaves_nothing_there(tmp_path):
    # Its reports never arrive, so it is still waiting for the command.
    mute = Via(["sh", "-c", '"$@" 2>"$0"', tmp_path / "reports"])
    with start(["sleep", 40], via=mute) as process:
        eventually(lambda: (tmp_path / "reports").exists())
        eventually(lambda: b"pid program" in (tmp_path / "reports").read_bytes())
        theirs = own_processes("sh")
        assert not process.stop_sync().search_failed
    eventually(lambda: not any(alive(each.pid) for each in theirs))


@sizes("count", 4, 300)
def test_a_timeout_at_any_moment_of_the_start_commits_nothing(prefix, tmp_path, count):
    consumer = shell("setsid sleep 40 & cat >part && mv part final", via=prefix)
    for number in range(count):
        with pytest.raises(TimeoutExpired) as caught:
            timeout = 0.06 * number / count
            run_sync(cmd("sleep", 40) | consumer, cwd=tmp_path, timeout=timeout, **PATIENT)
        assert not caught.value.result.search_failed and not (tmp_path / "final").exists()


def test_without_proc_it_stops_the_group_and_confirms_nothing():
    hiding = [need("unshare"), "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    if subprocess.run([*hiding, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    assert not run_sync(["true"], via=Via(hiding)).search_failed
    with start(shell("sleep 40 & echo $!; wait"), via=Via(hiding), grace=0.2) as process:
        job = next(iter(process.lines()))
        assert process.stop_sync().search_failed and not alive(job)


def test_a_refused_key_is_quoted_and_tried_again(sshd):
    with pytest.raises(ConnectionFailed, match=r"code 255.*attempt 2.*\n.*Permission denied") as e:
        run_sync(["true"], via=sshd.via(key="stranger"), check=False, retry=Retry(2, backoff=0))
    assert e.value.result.returncode is None and not e.value.result.search_failed


def test_a_shared_master_and_its_proxy_outlive_their_client(sshd, tmp_path_factory):
    socket = tmp_path_factory.mktemp("m") / "s"
    sharing = ["-oControlMaster=auto", "-oControlPersist=40", f"-oControlPath={socket}"]
    via = sshd.via(*sharing)
    control = ["ssh", "-F", os.devnull, "-S", socket, "remote", "-O"]
    try:
        # This client starts the master. It is killed, since the job keeps its output open.
        job = run_sync(shell("sleep 40 & echo $!"), via=via, leftovers="keep", drain=0.1).stdout
        kill_own(job)
        master = subprocess.run([*control, "check"], capture_output=True, check=True).stderr
        with start(shell("echo $$; exec sleep 40"), via=via, **PATIENT) as process:
            pid = next(iter(process.lines()))
            assert not process.stop_sync().search_failed and not alive(pid)
        assert subprocess.run([*control, "check"], capture_output=True).stderr == master
    finally:
        subprocess.run([*control, "exit"], capture_output=True)


def test_a_proxy_that_hangs_goes_with_its_client(tmp_path):
    proxy = f"sh -c 'sleep 40 & echo $$ $! >{tmp_path}/pids; wait'"
    via = Via.ssh("remote", "-F", os.devnull, f"-oProxyCommand={proxy}")
    need("ssh")
    with start(["true"], via=via) as process:
        pids = tree_pids(tmp_path)
        process.stop_sync()
    eventually(lambda: not any(map(alive, pids)))


def test_a_client_that_is_the_master_stays_for_as_long_as_others_use_it(sshd, tmp_path_factory):
    socket = tmp_path_factory.mktemp("m") / "s"
    via = sshd.via("-oControlMaster=auto", f"-oControlPath={socket}")
    # The job keeps the output open, so its client would never exit by itself.
    script = shell("sleep 40 & echo $!; read -r _", via=via)
    with start(script, stdin=PIPE, leftovers="keep", drain=0.1) as first:
        job = next(iter(first.lines()))
        (master,) = own_processes("ssh")
        try:
            with start(shell("echo up; cat"), via=via, stdin=PIPE) as second:
                second.ready_sync(line="up", timeout=30)
                first.send_sync("\n")
                first.wait_sync()
                second.send_sync("still there\n")
                second.close_stdin()
                assert second.wait_sync().stdout == "up\nstill there\n"
            eventually(lambda: not alive(master.pid))
        finally:
            kill_own(job)


JOB_AND_DAEMON = (
    "exec 2>/dev/null; sleep 40 >&2 & echo $!; (setsid sh -c 'echo $$; exec sleep 40 >&2' &) | cat"
)


@pytest.mark.parametrize(
    ("leftovers", "expected"), [("group", [0, 1]), ("all", [0, 0]), ("keep", [1, 1])]
)
def test_leftovers_apply_there(prefix, leftovers, expected):
    result = run_sync(shell(JOB_AND_DAEMON), via=prefix, leftovers=leftovers, drain=0.1)
    left = [pid for pid in result.stdout.split() if alive(pid)]
    for pid in left:
        kill_own(pid)
    assert [pid in left for pid in result.stdout.split()] == expected and not result.search_failed


def test_a_daemon_that_a_later_failure_cannot_reach_is_admitted(prefix, tmp_path):
    pipeline = shell(JOB_AND_DAEMON, via=prefix) | shell("cat >pids; exit 1") | cmd("cat")
    with pytest.raises(CommandFailed, match="did not confirm"):
        run_sync(pipeline, cwd=tmp_path, leftovers="group")
    kill_own(tree_pids(tmp_path)[1])


def test_a_job_that_keeps_the_output_open_is_cut_off_and_commits_nothing(via, tmp_path):
    with in_time(), pytest.raises(CuprumError, match="still held its output") as caught:
        out = File(tmp_path / "out", atomic=True)
        run_sync(shell("echo half; sleep 40 &"), via=via, stdout=out, drain=0.1)
    assert caught.value.result.truncated and not (tmp_path / "out").exists()


def test_the_next_stage_waits_for_such_a_job_as_it_does_here(prefix):
    producer = shell("echo one; { sleep 0.5; echo two; } &", via=prefix)
    assert run_sync(producer | cmd("cat"), drain=0.1).stdout == "one\ntwo\n"


def test_drain_does_not_cut_output_that_a_slow_reader_holds_up(prefix, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with start(shell('exec <"$1"; sleep 1; wc -c', fifo)) as reader:
        result = run_sync(["head", "-c", 150_000, "/dev/zero"], via=prefix, stdout=fifo, drain=0.4)
        assert (int(reader.wait_sync().stdout), result.truncated) == (150_000, False)


def test_output_to_a_file_counts_against_idle_timeout(prefix, tmp_path):
    script = shell("for n in 1 2 3 4 5 6 7 8; do echo $n; sleep 0.3; done; sleep 40", via=prefix)
    with pytest.raises(TimeoutExpired):
        run_sync(script, stdout=tmp_path / "out", idle_timeout=1.5)
    assert len(written(tmp_path / "out")) == 8
