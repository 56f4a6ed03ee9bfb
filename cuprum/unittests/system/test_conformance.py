"""The hazards that apply everywhere, with Python children. POSIX and Windows share this suite."""

import io
import os
import pickle
import sys
import time

import anyio
import psutil
import pytest

import cuprum
from cuprum import PIPE, CommandFailed, File, Keep, Outcome, TimeoutExpired
from cuprum.testing import Script
from cuprum.unittests.support import (
    WINDOWS,
    WINE,
    alive,
    bare_program,
    eventually,
    eventually_async,
    host_argv,
    in_time,
    kill_own,
    python,
    started,
    thread_count,
)

SLEEP = Script().sleep(30).command()
MEGABYTE = bytes(range(256)) * 4096
FLOOD = python("import os\nfor _ in range(10**6): os.write(1, b'y' * 65536)")


def parent(code):
    return bare_program("system/parent", code)


def time_out_once_it_speaks(run, target, **options):
    """Python may be slow to start, so the clock starts with the first line."""
    with in_time(), cuprum.budget(0.3) as clock, pytest.raises(TimeoutExpired) as caught:
        pauses = [clock.paused()]
        pauses[0].__enter__()

        def resume(line):
            return pauses and pauses.pop().__exit__(None, None, None)

        run(target, **{"on_line": resume, "grace": 0.3, "drain": 5, **options})
    assert caught.value.result.survivors == ()
    return caught.value


def test_a_timeout_holds_and_keeps_the_output(every_run):
    error = time_out_once_it_speaks(every_run, Script().out("a\n").sleep(30).command())
    assert error.stdout == "a\n" and error.result.returncode not in (0, None)
    assert not alive(error.result.stages[0].pid)


def test_a_child_that_ignores_the_stop(run):
    error = time_out_once_it_speaks(run, Script().ignore_stop().out("a\n").sleep(30).command())
    assert not alive(error.result.stages[0].pid)


@pytest.mark.parametrize(
    "code",
    [
        "say(spawn().pid); time.sleep(30)",
        "say(spawn(detached=True).pid); time.sleep(30)",
        "spawn_parent('say(spawn(detached=True).pid)').wait(); time.sleep(30)",
        "[(say(spawn(detached=True).pid), time.sleep(0.05)) for _ in range(100)]",
    ],
    ids=["grandchild", "detached", "orphaned", "keeps forking"],
)
def test_the_whole_tree_dies(run, code):
    pids = time_out_once_it_speaks(run, parent(code)).stdout.split()
    assert pids and not any(map(alive, pids))


def test_a_job_that_holds_the_pipe_is_stopped(every_run):
    with in_time(), pytest.raises(cuprum.CuprumError, match="background job") as caught:
        every_run(parent("say(spawn().pid)"), grace=5)
    result = caught.value.result
    assert not result.ok and result.truncated and not alive(result.stdout)


def test_a_pipe_holder_that_is_kept_costs_no_thread():
    counts = []
    for _ in range(4):
        result = cuprum.run_sync(parent("say(spawn().pid)"), leftovers="keep", drain=0.05)
        counts.append(thread_count())
        assert result.truncated and alive(result.stdout)
        kill_own(result.stdout)
    assert max(counts) == counts[0]


def test_input_that_is_never_read(run):
    time_out_once_it_speaks(run, Script().out("a\n").sleep(30).command(), input=MEGABYTE * 10)


def test_input_is_copied_or_left(every_run):
    assert every_run(Script().copy_stdin().command(), input=MEGABYTE).stdout_bytes == MEGABYTE
    assert every_run(Script().exit(3).command(), input=MEGABYTE, check=False).returncode == 3


def test_a_flood(run):
    with in_time(), pytest.raises(cuprum.OutputLimitExceeded):
        run(FLOOD, max_output=1_000_000)
    flood = parent("say()\nfor _ in range(10**6): os.write(2, b'y' * 65535 + b'\\n')")
    assert time_out_once_it_speaks(run, flood, keep=Keep(3, 3)).stderr[:3] == "yyy"


def test_a_child_that_closes_its_output_and_runs_on(run):
    time_out_once_it_speaks(run, parent("say(); os.close(1); os.close(2); time.sleep(30)"))


def test_chatter_does_not_extend_the_drain(run):
    chatter = "import os, time\nfor _ in range(300): os.write(1, b'x'); time.sleep(0.1)"
    with in_time():
        assert run(parent(f"spawn({chatter!r})"), leftovers="group").truncated


def test_cancellation(loop, seen):
    async def main():
        async with anyio.create_task_group() as group:
            target = parent("say(os.getpid(), spawn().pid); time.sleep(30)")
            group.start_soon(lambda: cuprum.run(target, on_line=lines.append))
            await eventually_async(lambda: lines)
            # Fifty emulated interpreters take longer to start than the test allows.
            for _ in range(10 if "QEMU_LD_PREFIX" in os.environ else 50):
                group.start_soon(cuprum.run, SLEEP)
            await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()

    lines = []
    with in_time():
        loop(main)
    assert not any(map(alive, lines[0].split()))
    assert {e.result.outcome for e in seen if hasattr(e, "result")} == {Outcome.CANCELLED}


def test_a_deadline_is_kept_while_the_event_loop_is_blocked(loop):
    async def main():
        with pytest.raises(TimeoutExpired):
            async with cuprum.start(SLEEP, timeout=1) as process:
                eventually(lambda: not alive(process.pid))

    loop(main)


def test_pipelines(run):
    upper = python("import sys; sys.stdout.write(sys.stdin.read().upper())")
    assert run(Script().out("abc").command() | upper).stdout == "ABC"
    with in_time(), pytest.raises(CommandFailed) as caught:
        run(Script().exit(1).command() | SLEEP)
    assert caught.value.result.failed_stage == 0
    with pytest.raises(cuprum.ProgramNotFound, match="stage 2 of 2"):
        run(SLEEP | cuprum.cmd("no-such-program"))


def test_half_an_input_never_ends_cleanly(run, tmp_path):
    commit = Script().ignore_stop().copy_stdin().err("committed").command()
    producer = Script().out("half").sleep(1).exit(1).command()
    result = run(
        producer | commit, grace=0.3, check=False, stdout=File(tmp_path / "o", atomic=True)
    )
    assert (result.stderr, result.failed_stage, os.listdir(tmp_path)) == ("", 0, [])


def test_files_and_sinks(run, tmp_path, monkeypatch):
    data, echoed = b"\xff\r\n\x1a\n", io.StringIO()
    (path := tmp_path / "a é").write_bytes(data)
    run(
        Script().copy_stdin().out("!").command(),
        stdin=path,
        stdout=File(tmp_path / "b", atomic=True),
    )
    run(Script().out("?").command(), stdout=File(tmp_path / "b", append=True))
    monkeypatch.setattr(sys, "stdout", echoed)
    result = run(Script().copy_stdin().command(), stdin=tmp_path / "b", echo=True)
    assert result.stdout_bytes == data + b"!?"
    assert result.stdout == echoed.getvalue() == "\ufffd\r\n\x1a\n!?"


def test_arguments_and_environment_arrive_as_they_are(run):
    words = ["a b", "'\"", "$(x) %PATH% & ^", "line\nbreak", "日本語", "", "back\\", 'q\\" z']
    show = python("import os, sys; print(ascii([*sys.argv[1:], os.environ['V']]))", *words)
    assert run(show, env={"V": "é =;"}).stdout.strip() == ascii([*words, "é =;"])


@pytest.mark.skipif(
    not WINDOWS and sys.platform != "linux", reason="nothing here outlives the interpreter to do it"
)
def test_the_tree_dies_with_the_interpreter(host_call):
    code = host_call + "call(sys.argv[1:], echo=True)"
    target = parent("say(os.getpid(), spawn().pid); time.sleep(30)")
    with started(host_argv(code, *target.argv)) as host:
        pids = host.stdout.readline().split()
        assert len(pids) == 2 and all(map(alive, pids))
        host.kill()
        eventually(lambda: not any(map(alive, pids)))


def test_a_missing_program_leaks_nothing_and_its_error_pickles():
    count = psutil.Process().num_handles if WINDOWS else psutil.Process().num_fds
    held = []
    for _ in range(200):
        with pytest.raises(cuprum.ProgramNotFound) as caught:
            cuprum.run_sync(["no-such-program"])
        held.append(count())
    assert held[-1] <= max(held[:10])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_live_conversation():
    script = Script().out(b"\xc3").sleep(0.05).out(b"\xa9\r").sleep(0.05).out("\n").copy_stdin()
    with cuprum.start(script.command(), stdin=PIPE) as process:
        assert next(process.lines()) == "é"
        assert process.request_sync("x" * 10_000_000, timeout=60) == "x" * 10_000_000
        process.send_sync("1\n2")
        process.close_stdin()
        eventually(lambda: not alive(process.pid))
        time.sleep(0.6)
        assert list(process.lines()) == ["1", "2"]


@pytest.mark.skipif(WINE, reason="Wine does not count another process's work")
def test_work_is_not_idle():
    window = 3 if WINDOWS else 0.7
    assert cuprum.run_sync(Script().work(2 * window).command(), idle_timeout=window).ok


def test_sleep_is_idle():
    with in_time(), pytest.raises(TimeoutExpired, match="idle"):
        cuprum.run_sync(SLEEP, idle_timeout=0.5)


def test_a_live_tree_and_its_limits():
    target = parent("say(spawn(detached=True).pid); sys.stdin.readline(); spawn(); time.sleep(30)")
    with pytest.raises(cuprum.LimitExceeded, match=r"running \| ([Pp]ython|qemu)") as caught:
        with cuprum.start(target, stdin=PIPE, limits=cuprum.Limits(processes=2)) as process:
            child = int(next(process.lines()))
            assert [each.pid for each in process.tree()] == [process.pid, child]
            process.send_sync("\n")
            process.wait_sync()
    assert (caught.value.limit, caught.value.used, alive(child)) == ("processes", 3, False)


def test_a_memory_limit(run):
    hog = Script().use_memory(90_000_000).sleep(30).command()
    with in_time(), pytest.raises(cuprum.LimitExceeded, match="memory"):
        run(hog, limits=cuprum.Limits(memory=80_000_000, cpu_time=20))


def test_cpu_time_is_right_or_unknown():
    usage = cuprum.run_sync(python("import time\nwhile time.process_time() < 0.1: pass")).usage
    assert usage == cuprum.Usage(None, None) if WINE else usage.cpu_time >= 0.1
