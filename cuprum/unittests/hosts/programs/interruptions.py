"""The programs of ``test_interruptions``."""

import builtins
import collections
import gc
import os
import signal
import sys
import threading
import time

import cuprum
from cuprum import PIPE, File, Outcome, run, run_sync, scope, shell

from .tools import (
    GENEROUS,
    alive,
    children,
    entry_point,
    eventually,
    has_children,
    keep_until_exit,
    timed_out,
)


class Collection:
    """A garbage collection that happens on cuprum's own thread, beside two other runs.

    The main thread allocates nothing between enabling the collector and the end of its wait. So
    the collection falls to the thread that is reading the chatter.
    """

    def __init__(self):
        from cuprum import detach

        gc.disable()
        self.chatter = detach(shell("for n in $(seq 900); do echo; sleep .05; done"))
        self.bystander = keep_until_exit(detach(["cat"], stdin=PIPE))
        self.main_thread, self.finalized = threading.get_ident(), threading.Lock()
        self.finalized.acquire()

    def happen_elsewhere(self):
        """Returns once a finalizer has released ``finalized``."""
        self.bystander.request_sync("all that was started has settled", timeout=GENEROUS)
        gc.set_threshold(1)
        gc.enable()
        self.finalized.acquire()
        gc.set_threshold(700)

    def check_that_others_are_unharmed(self):
        assert self.bystander.request_sync("still here", timeout=GENEROUS) == "still here"
        assert self.chatter.stop_sync().outcome is Outcome.STOPPED
        assert timed_out(run_sync, "echo up; sleep 30").stdout == "up\n"


def collect_a_block():
    from cuprum import start

    def follow(itself):
        try:
            with start(["sleep", 30]) as process:
                yield process.pid
        finally:
            print(threading.get_ident() != collection.main_thread)
            collection.finalized.release()

    collection = Collection()
    cycle = []
    cycle.append(follow(cycle))
    pid = next(cycle[0])
    del cycle
    collection.happen_elsewhere()
    eventually(lambda: not alive(pid))
    collection.check_that_others_are_unharmed()


def run_in_a_finalizer():
    class Resource:
        def __del__(self):
            try:
                print(threading.get_ident() != collection.main_thread)
                print(run_sync(["echo", "released"], timeout=GENEROUS).stdout)
            finally:
                collection.finalized.release()

    collection = Collection()
    cycle = Resource()
    cycle.itself = cycle
    del cycle
    collection.happen_elsewhere()
    collection.check_that_others_are_unharmed()


def run_in_a_signal_handler(way, signals):
    import random

    def handler(number, frame):
        inner.append(run_sync(["echo", "inner"], timeout=GENEROUS).stdout)

    call, inner = entry_point(way), []
    call(["true"])
    began = time.monotonic()
    call(["true"])
    span = time.monotonic() - began
    signal.signal(signal.SIGALRM, handler)
    for n in range(signals):
        # Half of the signals come early, where the run is being handed over.
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + span * random.random() ** 2)
        assert call(["echo", n], timeout=GENEROUS).stdout == f"{n}\n"
        eventually(lambda n=n: len(inner) > n)
    print(*set(inner), has_children())


def raise_at_random(way, exception, folder, signals):
    import asyncio
    import random

    kind, path = getattr(builtins, exception), os.path.join(folder, "out")
    library = os.path.dirname(cuprum.__file__)
    tests = os.path.join(library, "unittests")
    pending, dropped, faults = [], [], collections.Counter()

    async def write_blocking(*args, **options):
        run_sync(*args, **options)

    write = write_blocking if way == "blocking" else run

    def may_raise_in(frame):
        if way == "blocking":
            return True
        # An event loop does not survive an exception at any point of its own code.
        file = frame.f_code.co_filename
        return file.startswith(library) and not file.startswith(tests) and asyncio.current_task()

    def handler(number, frame):
        is_safe = may_raise_in(frame)
        del number, frame  # As a tidy handler may. Nothing shows any longer that it is one.
        if pending and is_safe:
            raise pending.pop()
        if pending:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(5e-5, 2e-4))

    def note_dropped(report):
        # Python itself drops an exception that lands in a finalizer.
        if isinstance(report.exc_value, kind):
            dropped.append(report.exc_value)
        else:
            sys.__unraisablehook__(report)

    async def attempt(n, delay):
        error, caught = kind(n), None
        pending.append(error)
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            await write(["echo", n], stdout=File(path, atomic=True), timeout=GENEROUS)
            unraised = pending and pending.pop()
        except BaseException as raised:
            caught, unraised = raised, pending and pending.pop()
        signal.setitimer(signal.ITIMER_REAL, 0)
        if caught is not (None if unraised or error in dropped else error):
            faults[f"came-out:{type(caught).__name__}"] += 1
        if any(map(alive, children())):  # A zombie may be left, as under ``subprocess``.
            faults["child-left"] += 1
        for name in set(os.listdir(folder)) - {"out"}:
            faults["temporary-file-left"] += 1
            os.unlink(os.path.join(folder, name))
        return caught is error

    async def main():
        spans = []
        for n in range(-5, 0):
            began = time.monotonic()
            await attempt(n, 0)
            spans.append(time.monotonic() - began)
        span = sorted(spans)[2]
        landed = [await attempt(n, random.uniform(1e-6, span)) for n in range(signals)]
        print(any(landed), *(f"{fault}*{count}" for fault, count in faults.items()))

    signal.signal(signal.SIGALRM, handler)
    sys.unraisablehook = note_dropped
    asyncio.run(main())


def cancel_a_run_after_a_handled_ctrl_c(during):
    import asyncio

    from cuprum.events import Finished, Started

    async def cancelled_run(cancel):
        def observe(event):
            if isinstance(event, Started):
                loop.call_soon_threadsafe(cancel)
            elif isinstance(event, Finished):
                codes.append(event.result.returncode)

        loop, codes = asyncio.get_running_loop(), []
        try:
            with scope(observe=observe):
                await run(["sleep", 30], stop_signal=signal.SIGUSR1)
        except asyncio.CancelledError:
            asyncio.current_task().uncancel()
        return codes

    async def main():
        if during == "a run":
            codes = await cancelled_run(lambda: signal.raise_signal(signal.SIGINT))
            assert codes == [-signal.SIGINT], codes
        else:
            try:
                signal.raise_signal(signal.SIGINT)
                await asyncio.sleep(30)
            except asyncio.CancelledError:
                asyncio.current_task().uncancel()
        print(*await cancelled_run(asyncio.current_task().cancel))

    asyncio.run(main())


def stop_a_child_that_has_no_group(grace):
    from cuprum import start
    from cuprum._system.posix import spawn, tree

    tree.Spawn = lambda stage, program, own_session: spawn.Spawn(stage, program, False)
    with start(["sleep", 20], grace=grace) as process:
        result = process.stop_sync()
    print(result.survivors, result.returncode in (-signal.SIGTERM, -signal.SIGKILL))
