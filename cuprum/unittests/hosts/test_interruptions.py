"""Signal handlers and finalizers run in the middle of our code, and on our own thread."""

import signal

import pytest

from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import sizes

# The main thread allocates nothing between enabling the collector and the end of its wait. So the
# collection falls to the thread that is reading the chatter.
COLLECT_ELSEWHERE = """
    import gc
    gc.disable()
    chatter = detach(shell("for n in $(seq 900); do echo; sleep .05; done"))
    bystander = detach(["cat"], stdin=PIPE)
    main, finalized = threading.get_ident(), threading.Lock()
    finalized.acquire()

    def collect_elsewhere():
        bystander.request_sync("all that was started has settled", timeout=GENEROUS)
        gc.set_threshold(1)
        gc.enable()
        finalized.acquire()
        gc.set_threshold(700)

    def others_are_unharmed():
        assert bystander.request_sync("still here", timeout=GENEROUS) == "still here"
        assert chatter.stop_sync().outcome is Outcome.STOPPED
        assert timed_out(run_sync, "echo up; sleep 30").stdout == "up\\n"
"""


def test_a_block_that_is_collected_on_our_own_thread_stops_its_process():
    code = """
        def follow(itself):
            try:
                with start(["sleep", 30]) as process:
                    yield process.pid
            finally:
                print(threading.get_ident() != main)
                finalized.release()

        cycle = []
        cycle.append(follow(cycle))
        pid = next(cycle[0])
        del cycle
        collect_elsewhere()
        eventually(lambda: not alive(pid))
        others_are_unharmed()
    """
    assert in_host(COLLECT_ELSEWHERE, code) == ["True"]


def test_a_finalizer_on_our_own_thread_can_run_a_command():
    code = """
        class Resource:
            def __del__(self):
                try:
                    print(threading.get_ident() != main)
                    print(run_sync(["echo", "released"], timeout=GENEROUS).stdout)
                finally:
                    finalized.release()

        cycle = Resource()
        cycle.itself = cycle
        del cycle
        collect_elsewhere()
        others_are_unharmed()
    """
    assert in_host(COLLECT_ELSEWHERE, code) == ["True", "released"]


@sizes("signals", 50, 300)
def test_a_signal_handler_can_run_a_command_in_the_middle_of_another(host_call, signals):
    code = """
        import random
        inner = []

        def handler(number, frame):
            inner.append(run_sync(["echo", "inner"], timeout=GENEROUS).stdout)

        call(["true"])
        began = time.monotonic()
        call(["true"])
        span = time.monotonic() - began
        signal.signal(signal.SIGALRM, handler)
        for n in range(int(sys.argv[1])):
            # Half of the signals come early, where the run is being handed over.
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + span * random.random() ** 2)
            assert call(["echo", n], timeout=GENEROUS).stdout == f"{n}\\n"
            eventually(lambda: len(inner) > n)
        print(*set(inner), has_children())
    """
    assert in_host(host_call, code, args=[signals]) == ["inner", "False"]


RAISE_AT_RANDOM = """
    import collections, random, cuprum
    kind, folder = getattr(__builtins__, sys.argv[1]), sys.argv[2]
    path, library = os.path.join(folder, "out"), os.path.dirname(cuprum.__file__)
    pending, dropped, faults = [], [], collections.Counter()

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
        landed = [await attempt(n, random.uniform(1e-6, span)) for n in range(int(sys.argv[3]))]
        print(any(landed), *(f"{fault}*{count}" for fault, count in faults.items()))

    signal.signal(signal.SIGALRM, handler)
    sys.unraisablehook = note_dropped
    asyncio.run(main())
"""
WRITERS = {
    "blocking": """
        async def write(*args, **options):
            run_sync(*args, **options)

        def may_raise_in(frame):
            return True
    """,
    "async": """
        write = run

        def may_raise_in(frame):
            # An event loop does not survive an exception at any point of its own code.
            return frame.f_code.co_filename.startswith(library) and asyncio.current_task()
    """,
}


@pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])
@pytest.mark.parametrize("writer", WRITERS)
@sizes("signals", 60, 300)
def test_what_a_signal_handler_raises_comes_out_and_leaves_nothing(writer, kind, signals, tmp_path):
    assert in_host(WRITERS[writer], RAISE_AT_RANDOM, args=[kind, tmp_path, signals]) == ["True"]


@pytest.mark.parametrize("during", ["a run", "a sleep"])
def test_a_ctrl_c_that_was_handled_does_not_change_a_later_stop_signal(during):
    code = """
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
            if sys.argv[1] == "a run":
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
    """
    assert in_host(code, args=[during]) == [str(-signal.SIGUSR1)]


@pytest.mark.parametrize("grace", [0, 30])
def test_a_child_that_has_not_yet_made_its_group_is_still_stopped(grace):
    """An exception in ``Popen`` can hand us a forked child that has not reached ``setsid``."""
    code = """
        from cuprum._system.posix import spawn, tree
        tree.Spawn = lambda stage, program, own_session: spawn.Spawn(stage, program, False)
        with start(["sleep", 20], grace=int(sys.argv[1])) as process:
            result = process.stop_sync()
        print(result.survivors, result.returncode in (-signal.SIGTERM, -signal.SIGKILL))
    """
    assert in_host(code, args=[grace]) == ["()", "True"]
