"""``handle_signals``, in a second interpreter that gets real signals."""

import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import cuprum
from cuprum.unittests.hosts.programs import handle_signals as programs
from cuprum.unittests.hosts.second_interpreter import program_argv, run_function
from cuprum.unittests.support import alive, eventually, in_time, is_suspended, started
from cuprum.unittests.terminals import in_a_shell

pytestmark = pytest.mark.each_loop


@contextmanager
def hosting(program, *args, runs=1):
    argv = program_argv(program, *args)
    with in_time(), started(argv, stderr=subprocess.PIPE) as host:
        assert [host.stdout.readline() for _ in range(runs)] == ["up\n"] * runs
        yield host


def ending(host, number):
    """The words that it prints after the signal, and its exit code."""
    host.send_signal(number)
    words, errors = host.stdout.read().split(), host.stderr.read()
    assert not errors or errors.endswith("KeyboardInterrupt\n"), errors
    return " ".join(words), host.wait()


@pytest.mark.parametrize("main", programs.MAINS)
@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGINT, "got INT KeyboardInterrupt()"), (signal.SIGHUP, "got HUP SystemExit(129)")],
)
def test_the_tree_gets_that_signal_once_and_its_grace(main, number, words):
    with hosting(programs.say_what_ends_the_block, main) as host:
        assert ending(host, number) == (words, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT])
def test_a_thread_pool_ends_promptly_and_the_main_thread_can_clean_up(number):
    errors = [f"Interrupted {number:d} CANCELLED {began}" for began in (True, True, False)]
    expected = " ".join([f"got {number.name[3:]}"] * 2 + errors + ["cleaned"])
    with hosting(programs.run_in_a_thread_pool, runs=3) as host:
        assert ending(host, number) == (expected, -2 if number == 2 else 128 + number)


def test_a_run_that_names_its_own_signal_gets_that():
    with hosting(programs.run_with_its_own_stop_signal) as host:
        assert ending(host, signal.SIGINT)[0] == "got USR1"


@pytest.mark.parametrize("main", ["blocking", "detached"])
def test_a_second_signal_kills(main):
    with hosting(programs.run_a_deaf_script, main) as host:
        host.terminate()
        assert host.stdout.readline() == "got TERM\n"
        assert ending(host, signal.SIGTERM) == ("", 143)


def test_ignored_signals_stay_ignored_and_all_is_as_before_afterwards():
    assert run_function(programs.ignore_sighup_and_compare_handlers) == ["143", "True", "True"]


def test_a_signal_that_the_event_loop_had_no_time_for_is_not_lost():
    assert run_function(programs.leave_the_block_before_the_loop_turns) == ["143"]


def test_only_the_main_thread_may_ask():
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(cuprum.handle_signals().__enter__).result()


def test_ctrl_z_suspends_the_trees_and_fg_resumes_them():
    with in_a_shell(shlex.join(program_argv(programs.show_pids_and_await_ctrl_c))) as terminal:
        pids = terminal.value_of("daemon"), terminal.value_of("stage")
        for _ in range(2):
            terminal.screen = ""
            terminal.type("\x1a")
            terminal.expect("Stopped")
            eventually(lambda: all(map(is_suspended, pids)))
            terminal.type("fg\n")
            eventually(lambda: not any(map(is_suspended, pids)))
        terminal.type("\x03")
        terminal.expect("host=interrupted.")
        assert not any(map(alive, pids))


def test_sigterm_after_a_caught_ctrl_c_still_exits():
    with pytest.raises(BaseException) as caught, cuprum.handle_signals():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
    assert caught.value.args == (143,)
