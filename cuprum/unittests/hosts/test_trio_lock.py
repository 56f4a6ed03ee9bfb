"""Waking a trio task takes a lock of trio's, which any thread may be holding when it is stalled."""

import threading
from types import SimpleNamespace

from cuprum._host.event_loops import _schedule_on_trio
from cuprum.unittests.hosts.second_interpreter import in_host

# trio hashes an idempotent call under its lock. A run that a task is awaiting ends just then.
HOLDING_THE_LOCK = """
    import trio

    def while_locked(action):
        theirs, ours = os.pipe()
        pids, actions = [], [action]

        class Argument:
            def __hash__(self):
                if actions:
                    os.close(ours)
                    eventually(lambda: not alive(pids[0]))
                    time.sleep(0.2)  # For the supervisor to get to the lock.
                    actions.pop()()
                return 0

        async def awaited():
            async with start(["cat"], stdin=theirs) as cat:
                pids.append(cat.pid)
                print((await cat.wait()).ok)

        async def main():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(awaited)
                while not pids:
                    await trio.sleep(0.01)
                await trio.sleep(0.1)
                trio.lowlevel.current_trio_token().run_sync_soon(bool, Argument(), idempotent=True)

        trio.run(main)
"""


def test_a_handler_that_interrupts_the_holder_of_the_lock_can_run_a_command():
    code = """
        signal.signal(signal.SIGALRM, lambda *_: print(run_sync(["echo", "nested"]).stdout))
        while_locked(lambda: signal.raise_signal(signal.SIGALRM))
    """
    assert in_host(HOLDING_THE_LOCK, code) == ["nested", "True"]


def test_the_task_is_woken_though_no_thread_can_wait_for_the_lock():
    code = """
        from types import SimpleNamespace
        from cuprum._host import event_loops

        def refuse(*_):
            raise RuntimeError("can't start new thread")

        no_threads = {"thread": SimpleNamespace(start_new_thread=refuse)}
        event_loops.native = SimpleNamespace(**vars(event_loops.native) | no_threads)
        while_locked(bool)
    """
    assert in_host(HOLDING_THE_LOCK, code) == ["True"]


def test_the_main_thread_leaves_the_lock_to_trio():
    calls = []
    queue = SimpleNamespace(lock="has no acquire")
    _schedule_on_trio(SimpleNamespace(run_sync_soon=calls.append, _reentry_queue=queue), print)
    assert calls == [print]


def test_a_trio_without_that_lock_is_still_reached():
    calls = []
    token = SimpleNamespace(run_sync_soon=calls.append)
    thread = threading.Thread(target=_schedule_on_trio, args=(token, print))
    thread.start()
    thread.join()
    assert calls == [print]
