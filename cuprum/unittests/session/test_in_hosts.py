"""A session's block can be left by a finalizer or a forked child, neither of which can wait."""

from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.hosts.test_interruptions import COLLECT_ELSEWHERE

COMMON = """
    JOB = "sleep 30 >/dev/null 2>&1 & echo $!"
    complaints = []
    sys.unraisablehook = lambda report: complaints.append(repr(report.exc_value))
"""


def test_a_session_that_is_collected_on_our_own_thread_stops_its_jobs():
    code = """
        def follow(itself):
            try:
                with shell_session() as session:
                    yield int(session.run_sync(JOB).stdout), session.detach("sleep 30").pid
            finally:
                print(threading.get_ident() != main)
                finalized.release()

        cycle = []
        cycle.append(follow(cycle))
        pids = next(cycle[0])
        del cycle
        collect_elsewhere()
        eventually(lambda: not any(map(alive, pids)))
        others_are_unharmed()
        print(complaints)
    """
    assert in_host(COLLECT_ELSEWHERE, COMMON, code) == ["True", "[]"]


def test_a_session_in_a_coroutine_that_is_thrown_away_stops_its_jobs():
    code = """
        import gc

        async def follow():
            async with shell_session() as session:
                job = int((await session.run(JOB)).stdout)
                pids.set_result((job, session.detach("sleep 30").pid))
                await asyncio.Future()

        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *report: None)
        pids = loop.create_future()
        task = loop.create_task(follow())
        pids = loop.run_until_complete(pids)
        loop.close()
        del task
        gc.collect()
        eventually(lambda: not any(map(alive, pids)))
        print(complaints)
    """
    assert in_host(COMMON, code) == ["[]"]


def test_a_forked_child_leaves_the_block_quietly_and_the_jobs_go_on():
    code = """
        def fork_in(session):
            job = int(session.run_sync(JOB).stdout)
            if child := os.fork():
                print(os.waitpid(child, 0)[1], alive(job), flush=True)
            return child

        def blocking():
            with shell_session() as session:
                child = fork_in(session)
            child or os._exit(0)

        async def in_task():
            async with shell_session() as session:
                child = fork_in(session)
            child or os._exit(0)

        def awaiting():
            asyncio.run(in_task())

        parent = os.getpid()
        try:
            blocking()
            awaiting()
        finally:
            os.getpid() == parent or os._exit(1)
    """
    assert in_host(COMMON, code) == ["0", "True"] * 2


def test_a_forked_child_does_not_wait_for_a_script_in_another_thread_of_its_parent(tmp_path):
    code = """
        os.chdir(sys.argv[1])
        with shell_session() as session:
            script = "touch began; until [ -e done ]; do sleep .02; done"
            thread = threading.Thread(target=lambda: session.run_sync(script, timeout=40))
            thread.start()
            eventually(lambda: os.path.exists("began"))
            if not (child := os.fork()):
                signal.alarm(GENEROUS)
                os._exit(session.run_sync("exit 7", check=False).returncode)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            open("done", "w").close()
            thread.join()
    """
    assert in_host(code, args=[tmp_path]) == ["7"]
