"""``handle_signals``, in a second interpreter that gets real signals."""

import shlex
import signal
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import cuprum
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import alive, eventually, host_argv, in_time, is_suspended, started
from cuprum.unittests.terminals import in_a_shell

PRELUDE = """
from concurrent.futures import ThreadPoolExecutor
TRAPS = 'for name in INT TERM HUP QUIT USR1; do trap "sleep .1; echo got $name; $1" $name; done'
LOOP = "echo up; n=0; while [ $((n += 1)) -lt 300 ]; do sleep .1; done"
POLITE, DEAF = (shell(f"ulimit -c 0; {TRAPS}; {LOOP}", then) for then in ("exit", ":"))
SHOWN = dict(stdout=INHERIT, stderr=DEVNULL, grace=20)
# Python overlooks a signal that comes just before a wait begins, so one long sleep will not do.
idle = lambda: [time.sleep(0.05) for _ in range(600)]
say = lambda *words: os.write(1, " ".join([*map(str, words), "\\n"]).encode())
"""


@contextmanager
def hosting(code, runs=1):
    argv = host_argv(PRELUDE + textwrap.dedent(code))
    with in_time(), started(argv, stderr=subprocess.PIPE) as host:
        assert [host.stdout.readline() for _ in range(runs)] == ["up\n"] * runs
        yield host


def ending(host, number):
    """The words that it prints after the signal, and its exit code."""
    host.send_signal(number)
    words, errors = host.stdout.read().split(), host.stderr.read()
    assert not errors or errors.endswith("KeyboardInterrupt\n"), errors
    return " ".join(words), host.wait()


MAINS = {
    "blocking": "run_sync(POLITE, **SHOWN)",
    "live": "with start(POLITE, **SHOWN): idle()",
    "detached": "detach(POLITE, **SHOWN); idle()",
    "batch": "run_many_sync([POLITE] * 3, limit=1, **SHOWN)",
    "asyncio": "asyncio.run(run(POLITE, **SHOWN))",
    "uvloop": "import uvloop; uvloop.run(run(POLITE, **SHOWN))",
    "trio": "import trio; trio.run(lambda: run(POLITE, **SHOWN))",
    "trio task": "import trio; trio.run(in_a_nursery)",
    "blocked loop": "asyncio.run(blocking_a_loop())",
}
AROUND_MAIN = """
async def in_a_nursery():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: run(POLITE, **SHOWN))
async def blocking_a_loop():
    run_sync(POLITE, **SHOWN)
try:
    with handle_signals():
        {}
except (KeyboardInterrupt, SystemExit) as error:
    say(repr(error))
"""


@pytest.mark.parametrize("main", MAINS)
@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGINT, "got INT KeyboardInterrupt()"), (signal.SIGHUP, "got HUP SystemExit(129)")],
)
def test_the_tree_gets_that_signal_once_and_its_grace(main, number, words):
    with hosting(AROUND_MAIN.format(MAINS[main])) as host:
        assert ending(host, number) == (words, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT])
def test_a_thread_pool_ends_promptly_and_the_main_thread_can_clean_up(number):
    code = """
        with handle_signals():
            try:
                with ThreadPoolExecutor(2) as pool:
                    jobs = [pool.submit(run_sync, POLITE, **SHOWN) for _ in range(2)]
                    jobs.append(pool.submit(run_many_sync, [POLITE], check=False, **SHOWN))
                    os.write(1, b"up\\n")
                    idle()
            finally:
                for error in (job.exception() for job in jobs):
                    started = error.result.stages[0].pid is not None
                    say(type(error).__name__, error.signal, error.result.outcome.name, started)
                run_sync(["echo", "cleaned"], stdout=INHERIT)
    """
    errors = [f"Interrupted {number:d} CANCELLED {began}" for began in (True, True, False)]
    expected = " ".join([f"got {number.name[3:]}"] * 2 + errors + ["cleaned"])
    with hosting(code, runs=3) as host:
        assert ending(host, number) == (expected, -2 if number == 2 else 128 + number)


def test_a_run_that_names_its_own_signal_gets_that():
    code = "with handle_signals(): run_sync(POLITE, stop_signal=signal.SIGUSR1, **SHOWN)"
    with hosting(code) as host:
        assert ending(host, signal.SIGINT)[0] == "got USR1"


@pytest.mark.parametrize("main", [MAINS["blocking"], MAINS["detached"]])
def test_a_second_signal_kills(main):
    with hosting("with handle_signals(): " + main.replace("POLITE", "DEAF")) as host:
        host.terminate()
        assert host.stdout.readline() == "got TERM\n"
        assert ending(host, signal.SIGTERM) == ("", 143)


def test_ignored_signals_stay_ignored_and_all_is_as_before_afterwards():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        handlers = lambda: [signal.getsignal(each) for each in signal.Signals]
        before = handlers()
        with handle_signals():
            signal.raise_signal(signal.SIGHUP)
            try:
                signal.raise_signal(signal.SIGTERM)
            except SystemExit as error:
                print(error.code)
        print(handlers() == before, ThreadPoolExecutor().submit(run_sync, ["true"]).result().ok)
    """
    assert in_host(code) == ["143", "True", "True"]


def test_a_signal_that_the_event_loop_had_no_time_for_is_not_lost():
    code = """
        async def main():
            with handle_signals():
                signal.raise_signal(signal.SIGTERM)
            print("went on")
        try:
            asyncio.run(main())
        except SystemExit as error:
            print(error.code)
    """
    assert in_host(code) == ["143"]


def test_only_the_main_thread_may_ask():
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(cuprum.handle_signals().__enter__).result()


def test_ctrl_z_suspends_the_trees_and_fg_resumes_them():
    code = """
        script = "echo daemon=$(setsid sleep 30 >/dev/null & echo $!). stage=$$.; exec sleep 30"
        try:
            with handle_signals():
                run_sync(shell(script), echo=True)
        except KeyboardInterrupt:
            print("host=" + "interrupted.")
    """
    with in_a_shell(shlex.join(host_argv(code))) as terminal:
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
