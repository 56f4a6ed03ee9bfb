"""The programs of ``test_handle_signals``."""

import os
import signal
import time
from functools import partial

from cuprum import DEVNULL, INHERIT, handle_signals, run, run_sync, shell

TRAPS = 'for name in INT TERM HUP QUIT USR1; do trap "sleep .1; echo got $name; $1" $name; done'
LOOP = "echo up; n=0; while [ $((n += 1)) -lt 300 ]; do sleep .1; done"
# Both say which signals they get. The polite one then exits, and the deaf one carries on.
POLITE, DEAF = (shell(f"ulimit -c 0; {TRAPS}; {LOOP}", then) for then in ("exit", ":"))
SHOWN = {"stdout": INHERIT, "stderr": DEVNULL, "grace": 20}


def idle():
    # Python overlooks a signal that comes just before a wait begins, so one long sleep will not do.
    for _ in range(600):
        time.sleep(0.05)


def say(*words):
    os.write(1, " ".join([*map(str, words), "\n"]).encode())


def _blocking(script):
    run_sync(script, **SHOWN)


def _live(script):
    from cuprum import start

    with start(script, **SHOWN):
        idle()


def _detached(script):
    from cuprum import detach

    detach(script, **SHOWN)
    idle()


def _batch(script):
    from cuprum import run_many_sync

    run_many_sync([script] * 3, limit=1, **SHOWN)


def _on_asyncio(script):
    import asyncio

    asyncio.run(run(script, **SHOWN))


def _on_uvloop(script):
    import uvloop

    uvloop.run(run(script, **SHOWN))


def _on_trio(script):
    import trio

    trio.run(partial(run, script, **SHOWN))


def _in_a_trio_task(script):
    import trio

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(run, script, **SHOWN))

    trio.run(main)


def _blocking_a_loop(script):
    import asyncio

    async def main():
        run_sync(script, **SHOWN)

    asyncio.run(main())


MAINS = {
    "blocking": _blocking,
    "live": _live,
    "detached": _detached,
    "batch": _batch,
    "asyncio": _on_asyncio,
    "uvloop": _on_uvloop,
    "trio": _on_trio,
    "trio task": _in_a_trio_task,
    "blocked loop": _blocking_a_loop,
}


def say_what_ends_the_block(main):
    try:
        with handle_signals():
            MAINS[main](POLITE)
    except (KeyboardInterrupt, SystemExit) as error:
        say(repr(error))


def run_a_deaf_script(main):
    with handle_signals():
        MAINS[main](DEAF)


def run_in_a_thread_pool():
    from concurrent.futures import ThreadPoolExecutor

    from cuprum import run_many_sync

    with handle_signals():
        try:
            with ThreadPoolExecutor(2) as pool:
                jobs = [pool.submit(run_sync, POLITE, **SHOWN) for _ in range(2)]
                jobs.append(pool.submit(run_many_sync, [POLITE], check=False, **SHOWN))
                os.write(1, b"up\n")
                idle()
        finally:
            for error in (job.exception() for job in jobs):
                started = error.result.stages[0].pid is not None
                say(type(error).__name__, error.signal, error.result.outcome.name, started)
            run_sync(["echo", "cleaned"], stdout=INHERIT)


def run_with_its_own_stop_signal():
    with handle_signals():
        run_sync(POLITE, stop_signal=signal.SIGUSR1, **SHOWN)


def ignore_sighup_and_compare_handlers():
    from concurrent.futures import ThreadPoolExecutor

    def handlers():
        return [signal.getsignal(each) for each in signal.Signals]

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before = handlers()
    with handle_signals():
        signal.raise_signal(signal.SIGHUP)
        try:
            signal.raise_signal(signal.SIGTERM)
        except SystemExit as error:
            print(error.code)
    print(handlers() == before, ThreadPoolExecutor().submit(run_sync, ["true"]).result().ok)


def leave_the_block_before_the_loop_turns():
    import asyncio

    async def main():
        with handle_signals():
            signal.raise_signal(signal.SIGTERM)
        print("went on")

    try:
        asyncio.run(main())
    except SystemExit as error:
        print(error.code)


def show_pids_and_await_ctrl_c():
    script = "echo daemon=$(setsid sleep 30 >/dev/null & echo $!). stage=$$.; exec sleep 30"
    try:
        with handle_signals():
            run_sync(shell(script), echo=True)
    except KeyboardInterrupt:
        print("host=interrupted.")
