"""The interpreter dies, with no warning and no set-up."""

import os
import signal

import psutil
import pytest

from cuprum.unittests.hosts.dying_host import HOSTS, all_die, hosting, watcher_of
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import alive, eventually, kill_own, written


@pytest.mark.parametrize(
    ("kind", "death"), [("usual", signal.SIGTERM), *((kind, signal.SIGKILL) for kind in HOSTS)]
)
def test_the_tree_gets_its_signal_once_then_its_grace_and_leaves_no_file(tmp_path, kind, death):
    code = "run_sync(shell(sys.argv[1]), grace=1, stdout=File('out', atomic=True), stderr=DEVNULL)"
    with hosting(tmp_path, HOSTS[kind], code) as (host, pids):
        assert all(map(alive, pids)) and len(os.listdir(tmp_path)) == 2
        host.send_signal(death)
        all_die(pids)
    assert written(tmp_path / "signals") == ["TERM"]
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


def test_a_run_in_a_daemon_thread_ends_with_the_interpreter(tmp_path, host_call):
    code = """
        import threading
        options = dict(grace=1, stop_signal=signal.SIGHUP, stdout=File("out", atomic=True))
        work = lambda: call(shell(sys.argv[1]), stderr=DEVNULL, **options)
        threading.Thread(target=work, daemon=True).start()
        sys.stdin.read()
    """
    with hosting(tmp_path, host_call, code) as (host, pids):
        host.stdin.close()
        assert host.wait() == 0
        all_die(pids)
    assert written(tmp_path / "signals") == ["HUP"]
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


def test_a_tree_that_was_already_stopping_gets_no_second_signal(tmp_path):
    code = """
        job = detach(shell(sys.argv[1]), grace=2, stderr=DEVNULL)
        sys.stdin.read()
        job.stop_sync()
    """
    with hosting(tmp_path, code) as (host, pids):
        host.stdin.close()
        eventually(lambda: written(tmp_path / "signals"))
        host.kill()
        all_die(pids)
    assert written(tmp_path / "signals") == ["TERM"]


def test_it_holds_none_of_the_hosts_streams_and_ends_by_itself(tmp_path):
    code = "os.dup2(1, 77); run_sync(shell(sys.argv[1]), grace=30, stderr=DEVNULL)"
    with hosting(tmp_path, code) as (host, pids):
        watcher = watcher_of(host)
        host.kill()
        assert host.stdout.read() == "" and alive(watcher.pid)
        eventually(lambda: written(tmp_path / "signals"))
        for pid in (pids[0], pids[2]):
            kill_own(pid)
        all_die([*pids, watcher.pid])


def test_it_spares_what_was_kept_and_what_is_named(tmp_path):
    os.symlink("/bin/sleep", tmp_path / "shared-daemon")
    code = """
        kept = run_sync(shell("sleep 30 >/dev/null 2>&1 & echo $!"), leftovers="keep").stdout
        run_sync(shell(sys.argv[1], kept), spare=["shared-daemon"])
    """
    script = "setsid ./shared-daemon 30 & echo $$ $1 $! >pids; exec sleep 30"
    with hosting(tmp_path, code, script=script) as (host, (stage, *spared)):
        eventually(lambda: psutil.Process(int(spared[1])).name() == "shared-daemon")
        watcher = watcher_of(host)
        host.kill()
        all_die([stage, watcher.pid])
    assert all(map(alive, spared))
    for pid in spared:
        kill_own(pid)


@pytest.mark.parametrize("kind", ["usual", "portable"])
def test_it_is_replaced_if_something_kills_it(tmp_path, kind):
    code = "run_sync(shell(sys.argv[1]), grace=0.2, stderr=DEVNULL)"
    with hosting(tmp_path, HOSTS[kind], code) as (host, pids):
        first = watcher_of(host)
        first.kill()
        eventually(lambda: watcher_of(host) not in (None, first))
        host.kill()
        all_die(pids)


def test_a_forked_child_does_not_keep_it_waiting(tmp_path):
    code = """
        job = detach(shell(sys.argv[1]), grace=0.2, stderr=DEVNULL)
        if os.fork() == 0:
            print(os.getpid(), flush=True)
            sys.stdin.read()
            os._exit(0)
        time.sleep(30)
    """
    with hosting(tmp_path, code) as (host, pids):
        forked = host.stdout.readline()
        host.kill()
        all_die(pids)
        assert alive(forked)


def test_a_file_that_awaits_its_commit_is_removed_too(tmp_path):
    code = """
        def stall(descriptor):
            time.sleep(0.5)  # Longer than an idle supervisor stays.
            os.kill(os.getpid(), signal.SIGKILL)
        os.fsync = stall
        run_sync(shell(sys.argv[1]), stdout=File("out", atomic=True))
    """
    with hosting(tmp_path, code, script="echo $$ >pids") as (host, _):
        assert host.wait() == -signal.SIGKILL
        eventually(lambda: os.listdir(tmp_path) == ["pids"])


def test_a_child_whose_spawn_had_not_returned_is_found_by_its_mark(tmp_path):
    code = """
        from cuprum._system.posix.tree import PosixTree
        PosixTree.recover = lambda tree: time.sleep(30)
        run_sync(shell(sys.argv[1]), grace=0.2, stderr=DEVNULL)
    """
    with hosting(tmp_path, code) as (host, pids):
        host.kill()
        all_die(pids)


def test_a_pipeline_has_not_ended_while_its_last_spawn_has_not_returned(tmp_path):
    code = """
        from cuprum._system.posix.tree import PosixTree
        recover = PosixTree.recover
        def stall_the_second(tree):
            if not tree.children:
                return recover(tree)
            while not tree.children[0].reaped_at:
                time.sleep(0.01)
            print("the first has been reaped", flush=True)
            time.sleep(30)
        PosixTree.recover = stall_the_second
        run_sync(cmd("true") | shell(sys.argv[1]), grace=0.2, stderr=DEVNULL)
    """
    with hosting(tmp_path, code) as (host, pids):
        assert host.stdout.readline()
        host.kill()
        all_die(pids)


def test_runs_go_on_where_no_watcher_can_start():
    code = """
        def refuse(event, arguments):
            if event == "subprocess.Popen" and "cuprum-watcher" in arguments[1]:
                raise RuntimeError
        sys.addaudithook(refuse)
        print(run_sync(["echo", "ran"]).stdout, has_children())
    """
    assert in_host(code) == ["ran", "False"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_host_that_gives_up_root_does_not_go_on_with_roots_watcher():
    code = """
        import psutil
        with start(["sleep", 30]):
            os.seteuid(65534)
            with start(["sleep", 30], cwd="/"):
                os.seteuid(0)
                print(*sorted(each.name() != "sleep" for each in psutil.Process().children()))
    """
    assert in_host(code) == ["False", "False", "True", "True"]
