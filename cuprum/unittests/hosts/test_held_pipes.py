"""The host is killed, and its ends of the pipes stay open until the stages have been stopped."""

import os
import signal

import pytest

from cuprum import cmd, transform
from cuprum.unittests.hosts.dying_host import (
    HOSTS,
    all_die,
    hosting,
    kill_and_await_the_clean_up,
    watcher_of,
)
from cuprum.unittests.hosts.second_interpreter import in_host, permitted
from cuprum.unittests.support import GENEROUS, alive, eventually, linux_only

pytestmark = linux_only

# It outlasts its stop signal, so it would commit if its input ended at any time before the kill.
UPLOADER = """
trap '' TERM HUP; exec 2>/dev/null <"${1:-/dev/stdin}"
read -r first; echo $$ >pids; cat >/dev/null; touch committed
"""
# It prints more than any pipe holds, and keeps its lock unless all of that could be written.
TIDY = """
trap 'head -c 3000000 /dev/zero && head -c 300000 /dev/zero >&2 && rm lock; exit' TERM
touch lock; echo $$ >pids; for n in $(seq 300); do sleep .1; done
"""
PARTS = """
    stage = shell(sys.argv[1])
    # Without a reader for its stderr, it would die at once.
    dump = shell("echo half; for n in $(seq 3000); do echo working >&2; sleep .01; done")

    def half():
        yield "half\\n"
        time.sleep(30)

    def copy(lines):
        yield from lines

    def sending(**options):
        job = detach(stage, grace=0.2, **options)
        job.send_sync("half\\n")
        time.sleep(30)
"""
FEEDS = {
    "iterator": "call(stage, input=half(), grace=0.2)",
    "send": "sending(stdin=PIPE)",
    "pty": "sending(pty=True, stdin=PIPE)",
    "transform": "call(dump | transform(copy) | stage, grace=0.2)",
    "stage": "call(dump | stage, grace=0.2)",
    "stage without fail_fast": "call(dump | stage, grace=0.2, fail_fast=False)",
    "as_file": "call(shell(sys.argv[1], as_file(dump)), grace=0.2)",
}
READERS = {
    "capture": "call(stage, grace=30)",
    "callback": "call(stage, on_line=len, grace=30)",
    "pty": "call(stage, pty=True, grace=30)",
    "transform": "call(stage | transform(copy), grace=30)",
    "stage": "call(stage | cmd('cat'), grace=30)",
    "as_file": "call(cmd('cat', as_file(stage)), grace=30)",
}
BLOCKING = "call = run_sync\n"


def left_after_a_kill(folder, *pieces, script):
    with hosting(folder, *pieces, script=script) as (host, _):
        kill_and_await_the_clean_up(host)
    return set(os.listdir(folder)) - {"pids"}


@pytest.mark.parametrize("feed", FEEDS)
def test_no_stage_sees_the_end_of_its_input(tmp_path, feed):
    assert not left_after_a_kill(tmp_path, BLOCKING, PARTS, FEEDS[feed], script=UPLOADER)


def test_bytes_that_were_not_all_written_do_not_end(tmp_path, host_call):
    script = "trap '' TERM; read -r x; echo $$ >pids; read -r _ <gate; cat; touch committed"
    os.mkfifo(tmp_path / "gate")
    code = "call(shell(sys.argv[1]), input=b'half\\n' * 10**6, stdout=DEVNULL, grace=0.5)"
    with hosting(tmp_path, host_call, code, script=script) as (host, _):
        watcher = watcher_of(host)
        host.kill()
        host.wait()
        with open(tmp_path / "gate", "r+b", buffering=0) as gate:
            gate.write(b"go\n")
            all_die([watcher.pid])
    assert not (tmp_path / "committed").exists()


@pytest.mark.parametrize("reader", READERS)
def test_a_stage_can_print_while_it_cleans_up(tmp_path, reader):
    assert not left_after_a_kill(tmp_path, BLOCKING, PARTS, READERS[reader], script=TIDY)


@pytest.mark.parametrize("kind", ["portable", "frozen", "no shell"])
def test_every_kind_of_watcher_takes_the_pipes_over(tmp_path, kind):
    code = "run_sync(shell(sys.argv[1]), input=half(), grace=1)"
    # The reader has to be in the background, since a shell runs no trap while it waits for one.
    script = "exec 3<&0; (trap '' TERM; cat <&3; touch committed) &" + TIDY
    assert not left_after_a_kill(tmp_path, HOSTS[kind], PARTS, code, script=script)


def test_a_stage_that_reads_on_during_its_grace_misses_nothing(tmp_path):
    code = """
        numbers = shell("trap '' TERM; seq 400000; sleep 30")
        run_sync(numbers | shell(sys.argv[1]), grace=2)
    """
    script = "trap 'sleep .3; head -n 400000 >got; exit' TERM; echo $$ >pids; sleep 30 & wait"
    assert left_after_a_kill(tmp_path, code, script=script) == {"got"}
    assert (tmp_path / "got").read_text().split() == [str(n) for n in range(1, 400001)]


def test_a_new_watcher_holds_the_pipes_of_older_runs(tmp_path):
    with hosting(tmp_path, PARTS, FEEDS["send"], script=UPLOADER) as (host, _):
        first = watcher_of(host)
        first.kill()
        eventually(lambda: watcher_of(host) not in (None, first))
        kill_and_await_the_clean_up(host)
    assert os.listdir(tmp_path) == ["pids"]


@pytest.mark.permissions
def test_a_forked_childs_runs_do_not_disturb_the_parents_pipes(tmp_path):
    code = """
        job = detach(stage, stdin=PIPE, grace=0.2)
        if not (child := os.fork()):
            run_sync(["cat"], input="whole")
            os._exit(0)
        os.waitpid(child, 0)
        job.send_sync("half\\n")
        time.sleep(30)
    """
    assert not left_after_a_kill(tmp_path, PARTS, code, script=UPLOADER)


@pytest.fixture
def ordinary_user():
    """The limit on descriptors in sockets does not bind root."""
    if os.geteuid():
        return ()
    identity = ["--reuid=65534", "--regid=65534", "--clear-groups"]
    return permitted(
        "setpriv", *identity, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    )


def test_hundreds_of_runs_that_start_while_others_end_are_all_held(tmp_path, ordinary_user):
    code = """
        import resource
        from concurrent.futures import ThreadPoolExecutor
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        sys.setswitchinterval(1e-5)

        def one(_):
            assert run_sync(["cat"], input="whole", timeout=30).stdout == "whole"
            return detach(shell(sys.argv[1]), stdin=PIPE, grace=0.2)

        jobs = list(ThreadPoolExecutor(4).map(one, range(200)))
        with open("pids", "w") as file:
            print(*(job.pid for job in jobs), file=file)
        time.sleep(30)
    """
    script = "read -r line; : >committed"
    with hosting(tmp_path, code, script=script, under=ordinary_user) as (host, pids):
        kill_and_await_the_clean_up(host)
    assert os.listdir(tmp_path) == ["pids"] and not any(map(alive, pids))


def test_input_ends_as_usual_when_no_more_can_be_held(ordinary_user):
    code = """
        import resource, socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        with start(["cat"], stdin=PIPE) as earlier:
            ours, theirs = socket.socketpair()
            socket.send_fds(ours, [b"!"], [0] * 200)
            print(run_sync(["cat"], input="later", timeout=GENEROUS).stdout)
            earlier.close_stdin()
            print(earlier.wait_sync(timeout=GENEROUS).ok)
    """
    assert in_host(code, under=ordinary_user) == ["later", "True"]


def test_input_ends_while_the_watcher_is_suspended():
    code = """
        import psutil
        with start(["cat"], stdin=PIPE) as job:
            (watcher,) = (each for each in psutil.Process().children() if each.pid != job.pid)
            watcher.suspend()
            job.close_stdin()
            print(job.wait_sync(timeout=GENEROUS).ok)
            watcher.resume()
    """
    assert in_host(code) == ["True"]


def test_a_transform_that_has_had_enough_still_breaks_its_pipe(run):
    def first(lines):
        yield next(lines)

    result = run(cmd("yes") | transform(first), timeout=GENEROUS)
    assert (result.stdout, result.stages[0].returncode) == ("y\n", -signal.SIGPIPE)
