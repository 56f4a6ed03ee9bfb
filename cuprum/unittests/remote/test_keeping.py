"""``Via.connect``: which connections are used again, and that nothing passes from run to run."""

import asyncio
import os
import pickle
import signal
import time
from contextlib import suppress

import psutil
import pytest

import cuprum
from cuprum import (
    PIPE,
    ConnectionFailed,
    Retry,
    TimeoutExpired,
    Via,
    cmd,
    run_many_sync,
    run_sync,
    scope,
    shell,
    shell_session,
    start,
)
from cuprum._core import remote
from cuprum._run import connecting
from cuprum.testing import Script, simulate
from cuprum.unittests.remote.sides import own_processes
from cuprum.unittests.remote.test_stopping import PATIENT, frozen
from cuprum.unittests.support import (
    alive,
    eventually,
    host_argv,
    in_time,
    kill_own,
    linux_only,
    started,
    written,
)

pytestmark = linux_only


class Counted:
    """A local client that notes its pid, which is then that of the remote shell."""

    def __init__(self, file):
        self._file = file
        self.via = Via(["sh", "-c", 'echo $$ >>"$0"; exec "$@"', file])

    @property
    def clients(self):
        return written(self._file) or []


@pytest.fixture
def counted(tmp_path):
    return Counted(tmp_path / "clients")


def test_runs_in_turn_share_one_connection_and_nothing_else(via, tmp_path):
    counted = Counted(tmp_path / "clients")
    look = shell(
        'echo "$PWD ${A-unset} $(umask)"; ls /proc/$$/fd; grep SigIgn /proc/$$/status; cat'
    )
    with via.connect() as connected:
        web = connected.then(counted.via)
        before = run_sync(look, via=web, timeout=30).stdout
        changes = cmd("cat", cwd="/usr", env={"A": "1"}, umask=0o077)
        assert run_sync(changes, via=web, input="one", inherit_env=False).stdout == "one"
        assert run_sync(shell("echo two >&2; exit 3"), via=web, check=False).stderr == "two\n"
        after = run_sync(look, via=web)
        assert (after.stdout, after.stderr) == (before, "")
    assert len(counted.clients) == 1 and not alive(*counted.clients)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_works_in_async_code_and_a_cancellation_closes_it(counted, backend):
    import anyio

    async def main():
        with anyio.CancelScope() as cancelling:
            async with counted.via.connect() as web:
                assert (await cuprum.run(["echo", "hi"], via=web)).stdout == "hi\n"
                cancelling.cancel()
                await anyio.sleep(30)
        assert len(counted.clients) == 1 and not alive(*counted.clients)

    anyio.run(main, backend=backend)


def test_runs_at_once_get_a_connection_each(counted, tmp_path):
    meet = shell('touch "at$1"; until [ -e at0 -a -e at1 -a -e at2 ]; do sleep 0.01; done; echo $1')
    with counted.via.connect() as web, scope(via=web, cwd=tmp_path, timeout=30):
        batch = run_many_sync([meet(n) for n in range(9)], limit=3)
    assert [int(each.stdout) for each in batch.results] == list(range(9))
    assert len(counted.clients) == 3 and not any(map(alive, counted.clients))


def test_entering_raises_if_there_is_no_way_in(sshd):
    with pytest.raises(ConnectionFailed, match="Permission denied"):
        sshd.via(key="stranger").connect().__enter__()
    with pytest.raises(ConnectionFailed):
        asyncio.run(Via(["false"]).connect().__aenter__())
    with in_time(), scope(timeout=0.2), pytest.raises(TimeoutExpired):
        Via(["sh", "-c", "exec sleep 40"]).connect().__enter__()
    with pytest.raises(TypeError, match=r"via\.connect\(\)"), Via(["env"]):
        pass


def test_an_interruption_just_as_it_has_connected_leaves_no_client(counted, monkeypatch):
    def interrupted(call, complete=connecting.complete):
        complete(call)
        raise KeyboardInterrupt

    monkeypatch.setattr(connecting, "complete", interrupted)
    with pytest.raises(KeyboardInterrupt), counted.via.connect():
        pass
    assert not alive(*counted.clients)


def test_entering_is_none_of_the_users_runs(counted, capsys):
    events = []
    with scope(allow=["git"], cwd="/not/yet", trace=True, observe=events.append):
        with counted.via.connect():
            assert len(counted.clients) == 1
    with scope(dry_run=True), counted.via.connect():
        pass
    with simulate() as world, counted.via.connect() as web:
        world.on("uptime", script=Script().out("up"))
        world.on(web.write_file("a"), script=Script())
        run_sync(cmd("uptime", via=web.then(Via.sudo())) | web.write_file("a"))
    assert [call.via for call in world.calls] == [counted.via.then(Via.sudo()), counted.via]
    assert (len(counted.clients), events, capsys.readouterr().err) == (1, [], "")


def test_outside_its_block_it_is_a_plain_via(counted):
    with counted.via.connect() as web:
        copy = pickle.loads(pickle.dumps(web))
        run_sync(["true"], via=copy)
        assert copy == web == counted.via and len(counted.clients) == 2
        process = cuprum.detach(["cat"], via=web, stdin=PIPE)
    process.send_sync("late")
    process.close_stdin()
    assert process.wait_sync().stdout == "late"
    run_sync(["true"], via=web)
    assert len(counted.clients) == 3 and not any(map(alive, counted.clients))


def test_a_daemon_that_holds_the_output_does_not_write_into_the_next_run(counted, tmp_path):
    daemon = "(until [ -e go ]; do sleep 0.02; done; trap '' PIPE; echo stale; touch done) &"
    with counted.via.connect() as web, scope(via=web, cwd=tmp_path, timeout=30):
        assert run_sync(shell(daemon), leftovers="keep", drain=0.05, check=False).truncated
        second = run_sync(shell("touch go; until [ -e done ]; do sleep 0.02; done; echo own"))
    assert (second.stdout, second.stderr, len(counted.clients)) == ("own\n", "", 2)


def test_a_daemon_that_holds_nothing_is_not_taken_for_the_next_runs(counted):
    with counted.via.connect() as web, scope(via=web):
        job = run_sync(shell("sleep 40 >/dev/null 2>&1 & echo $!"), leftovers="keep").stdout
        try:
            with start(shell("echo up; exec sleep 40"), **PATIENT) as process:
                process.ready_sync(line="up", timeout=30)
                assert not process.stop_sync().search_failed
            assert alive(job) and len(counted.clients) == 1
        finally:
            kill_own(job)


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_unread_input_reaches_neither_the_next_run_nor_the_remote_shell(prefix, tmp_path, size):
    frames = "start 0 x=$(touch obeyed)\nend\nfinish\n"
    with prefix.connect() as web, scope(via=web, cwd=tmp_path, timeout=30):
        for _ in range(3):
            run_sync(["head", "-c1"], input=frames * (size // len(frames) + 1))
            assert run_sync(["cat"], input="own").stdout == "own"
    assert not os.path.exists("obeyed") and not os.listdir(tmp_path)


def test_output_that_nobody_read_does_not_reach_the_next_run(counted):
    with counted.via.connect() as web:
        assert run_sync(cmd("yes", via=web) | cmd("head", "-1"), timeout=30).stdout == "y\n"
        assert run_sync(["echo", "own"], via=web).stdout == "own\n"
    assert len(counted.clients) == 2


def test_output_that_looks_like_a_report_ends_no_run(counted):
    fake = b"".join(b"\xff%b %b\n" % (b"0" * 24, word) for word in (b"exited 0", b"closed"))
    with counted.via.connect() as web, scope(via=web):
        for data in (fake, b"\xff", fake + b"\xff0"):
            result = run_sync(shell('printf %s "$1"; printf %s "$1" >&2', data))
            assert (result.stdout_bytes, result.stderr_bytes) == (data, data)
    assert len(counted.clients) == 1


def test_the_start_of_a_report_is_not_taken_for_output_however_late_the_rest_comes():
    # This client passes on the first byte of each report on stdout, and then pauses.
    split = r"""import os, time
while data := os.read(0, 99999):
    head, mark, rest = data.partition(b"\xff")
    os.write(1, head + mark), time.sleep(0.1 * len(mark)), os.write(1, rest)"""
    via = Via(["sh", "-c", '"$@" | python3 -Sc "$0"', split])
    with via.connect() as web:
        assert run_sync(["echo", "own"], via=web, timeout=30).stdout_bytes == b"own\n"


def test_an_error_quotes_nothing_of_an_earlier_run(prefix):
    with prefix.connect() as web, pytest.raises(ConnectionFailed) as caught:
        run_sync(shell("echo $((6 * 7))nd >&2"), via=web)
        run_sync(shell("kill -KILL $PPID"), via=web, timeout=30)
    assert "42nd" not in str(caught.value)


def test_a_stop_that_was_not_confirmed_closes_the_connection(ssh):
    with ssh.connect() as web, scope(via=web):
        with start(shell("echo $$; exec sleep 40"), grace=0.1, drain=0.1) as process:
            pid = next(iter(process.lines()))
            (client,) = own_processes("ssh")
            with frozen(own_processes("sshd")):
                assert process.stop_sync().search_failed
        assert run_sync(["echo", "own"]).stdout == "own\n"
        eventually(lambda: not alive(pid) and not alive(client.pid))


def test_the_remote_timer_of_one_run_is_gone_before_the_next(counted):
    with counted.via.connect() as web:
        run_sync(["true"], via=web, timeout=25)
        run_sync(["true"], via=web)
        assert not own_processes("sleep")


@pytest.mark.parametrize("victim", ["ssh", "sshd", "sh", "cat"])
def test_a_connection_that_died_while_idle_is_replaced(ssh, victim):
    with ssh.connect() as web:
        eventually(lambda: len(own_processes("cat")) == 2)
        for each in (victims := own_processes(victim)):
            with suppress(psutil.NoSuchProcess):  # The death of one ends others.
                each.kill()
        eventually(lambda: not any(alive(each.pid) for each in victims))
        time.sleep(0.5)
        assert run_sync(["echo", "own"], via=web, timeout=30).stdout == "own\n"


def test_the_client_that_replaces_it_has_no_signal_blocked(tmp_path):
    client = 'grep SigBlk /proc/self/status >"$0"; echo $$ >"$0.pid"; exec "$@"'
    with Via(["bash", "-c", client, tmp_path / "mask"]).connect() as web:
        kill_own(*(first := written(tmp_path / "mask.pid")))
        eventually(lambda: not alive(*first))
        run_sync(["true"], via=web, timeout=30)
    assert written(tmp_path / "mask.pid") != first and int(written(tmp_path / "mask")[1], 16) == 0


def test_so_is_one_that_went_silent_and_the_command_runs_once(ssh, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "KEPT_ANSWER_TIME", 200_000_000)
    with ssh.connect() as web:
        time.sleep(0.5)  # It is ready by now, so only the ping can show that it has gone silent.
        shells = own_processes("sh")
        with frozen(own_processes("sshd")):
            run_sync(shell("echo ran >>notes"), via=web, cwd=tmp_path, timeout=30)
        eventually(lambda: not any(alive(each.pid) for each in shells))
    assert written(tmp_path / "notes") == ["ran"]


def test_leaving_the_block_does_not_wait_for_a_silent_network(ssh):
    with in_time(), ssh.connect() as web:
        (client,) = own_processes("ssh")
        client.send_signal(signal.SIGSTOP)
    eventually(lambda: not alive(client.pid))
    assert run_sync(["true"], via=web).ok


def test_a_retry_stops_what_the_last_attempt_left_on_a_kept_connection(prefix, tmp_path):
    script = """
        if [ -e pids ]; then ! grep -sv ') Z' /proc/$(cat pids)/stat; exit; fi
        setsid sleep 40 >/dev/null 2>&1 & echo $! >pids; exit 1
    """
    with prefix.connect() as web:
        assert run_sync(shell(script), via=web, cwd=tmp_path, retry=Retry(2, backoff=0)).earlier


def test_the_interpreters_death_closes_idle_connections_and_a_fork_gets_its_own(tmp_path):
    code = """
        import os, time
        with Via(["sh", "-c", 'echo $$ >>"$0"; exec "$@"', sys.argv[1]]).connect() as web:
            if not os.fork():
                os._exit(run_sync(["echo", "child"], via=web, timeout=30).stdout != "child\\n")
            print(os.wait()[1], run_sync(["echo", "parent"], via=web).stdout, end="", flush=True)
            time.sleep(40)
    """
    with started(host_argv(code, tmp_path / "clients")) as host:
        assert host.stdout.readline() == "0 parent\n"
        theirs = psutil.Process(host.pid).children(recursive=True)
    assert len(written(tmp_path / "clients")) == 2
    eventually(lambda: not any(alive(each.pid) for each in theirs))


def test_a_session_keeps_its_connection_unasked(counted):
    with shell_session(via=counted.via) as sh:
        job = sh.run_sync("x=0; sleep 40 >/dev/null 2>&1 & echo $!").stdout
        for _ in range(3):
            sh.run_sync("x=$((x + 1))")
        assert sh.run_sync("echo $x").stdout == "3\n"
    assert len(counted.clients) == 2 and not any(map(alive, [job, *counted.clients]))
