"""The host is killed, and its ends of the pipes stay open until the stages have been stopped."""

import os
import signal

import pytest

from cuprum import cmd, transform
from cuprum.unittests.hosts.dying_host import (
    all_die,
    hosting,
    kill_and_await_the_clean_up,
    watcher_of,
)
from cuprum.unittests.hosts.programs import held_pipes as programs
from cuprum.unittests.hosts.second_interpreter import permitted, run_function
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


def left_after_a_kill(folder, program, *args, script):
    with hosting(folder, program, *args, script=script) as (host, _):
        kill_and_await_the_clean_up(host)
    return set(os.listdir(folder)) - {"pids"}


@pytest.mark.parametrize("feed", programs.FEEDS)
def test_no_stage_sees_the_end_of_its_input(tmp_path, feed):
    assert not left_after_a_kill(tmp_path, programs.feed_half, feed, script=UPLOADER)


def test_bytes_that_were_not_all_written_do_not_end(tmp_path, way):
    script = "trap '' TERM; read -r x; echo $$ >pids; read -r _ <gate; cat; touch committed"
    os.mkfifo(tmp_path / "gate")
    with hosting(tmp_path, programs.feed_more_than_a_pipe_holds, way, script=script) as (host, _):
        watcher = watcher_of(host)
        host.kill()
        host.wait()
        with open(tmp_path / "gate", "r+b", buffering=0) as gate:
            gate.write(b"go\n")
            all_die([watcher.pid])
    assert not (tmp_path / "committed").exists()


@pytest.mark.parametrize("reader", programs.READERS)
def test_a_stage_can_print_while_it_cleans_up(tmp_path, reader):
    assert not left_after_a_kill(tmp_path, programs.read_the_output, reader, script=TIDY)


@pytest.mark.parametrize("kind", ["portable", "frozen", "no shell"])
def test_every_kind_of_watcher_takes_the_pipes_over(tmp_path, kind):
    # The reader has to be in the background, since a shell runs no trap while it waits for one.
    script = "exec 3<&0; (trap '' TERM; cat <&3; touch committed) &" + TIDY
    assert not left_after_a_kill(tmp_path, programs.feed_half_as, kind, script=script)


def test_a_stage_that_reads_on_during_its_grace_misses_nothing(tmp_path):
    script = "trap 'sleep .3; head -n 400000 >got; exit' TERM; echo $$ >pids; sleep 30 & wait"
    assert left_after_a_kill(tmp_path, programs.feed_numbers, script=script) == {"got"}
    assert (tmp_path / "got").read_text().split() == [str(n) for n in range(1, 400001)]


def test_a_new_watcher_holds_the_pipes_of_older_runs(tmp_path):
    with hosting(tmp_path, programs.feed_half, "send", script=UPLOADER) as (host, _):
        first = watcher_of(host)
        first.kill()
        eventually(lambda: watcher_of(host) not in (None, first))
        kill_and_await_the_clean_up(host)
    assert os.listdir(tmp_path) == ["pids"]


@pytest.mark.permissions
def test_a_forked_childs_runs_do_not_disturb_the_parents_pipes(tmp_path):
    program = programs.feed_half_after_a_forked_childs_run
    assert not left_after_a_kill(tmp_path, program, script=UPLOADER)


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
    script = "read -r line; : >committed"
    program = programs.start_hundreds_while_others_end
    with hosting(tmp_path, program, script=script, under=ordinary_user) as (host, pids):
        kill_and_await_the_clean_up(host)
    assert os.listdir(tmp_path) == ["pids"] and not any(map(alive, pids))


def test_input_ends_as_usual_when_no_more_can_be_held(ordinary_user):
    program = programs.end_inputs_with_too_many_descriptors_in_sockets
    assert run_function(program, under=ordinary_user) == ["later", "True"]


def test_input_ends_while_the_watcher_is_suspended():
    assert run_function(programs.end_an_input_while_the_watcher_is_suspended) == ["True"]


def test_a_transform_that_has_had_enough_still_breaks_its_pipe(run):
    def first(lines):
        yield next(lines)

    result = run(cmd("yes") | transform(first), timeout=GENEROUS)
    assert (result.stdout, result.stages[0].returncode) == ("y\n", -signal.SIGPIPE)
