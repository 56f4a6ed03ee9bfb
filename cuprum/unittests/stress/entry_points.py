"""The ways in which the soak makes a run. Each takes a case, and returns a result or a batch.

Those that return nothing make runs of their own, and check them themselves.
"""

import asyncio
import faulthandler
import gc
import os
import signal
import time
import traceback
from contextlib import closing, suppress

import anyio

import cuprum
import cuprum.subprocess
from cuprum._system.engines import retire_idle_supervisors
from cuprum.events import Finished
from cuprum.unittests.stress.jobs import SLEEP
from cuprum.unittests.stress.promises import require


def run_sync(case):
    return cuprum.run_sync(case.job.target, **case.job.options)


async def run(case):
    return await cuprum.run(case.job.target, **case.job.options)


def run_many_sync(case):
    return cuprum.run_many_sync([job.target for job in case.jobs], **_batch_options(case))


async def run_many(case):
    return await cuprum.run_many([job.target for job in case.jobs], **_batch_options(case))


def _batch_options(case):
    return {**case.job.options, "limit": case.random.randint(1, 4), "stop_on_failure": False}


def start(case):
    use = _plan_use(case)
    with cuprum.start(case.job.target, **case.job.options) as process:
        _use(process, use, case.job)
    return process.stop_sync()


def detach(case):
    use = _plan_use(case)
    case.detached = process = cuprum.detach(case.job.target, **case.job.options)
    _use(process, use, case.job)
    return process.stop_sync()


async def start_async(case):
    use, job = _plan_use(case), case.job
    async with cuprum.start(job.target, **job.options) as process:
        if use == "request":
            _require_read(await process.request(job.word, timeout=60), job.word)
            process.close_stdin()
        elif use == "expect":
            await process.send(job.line)
            _require_read((await process.expect("\n", timeout=60)).before, job.word)
            process.close_stdin()
        elif use == "lines":
            _require_read([line async for line in process.lines()], _lines(job))
        elif use == "chunks":
            _require_read(b"".join([chunk async for chunk in process.chunks()]), job.output)
        if use != "leave":
            await process.wait()
    return await process.stop()


def _plan_use(case):
    job, uses = case.job, ["wait", "leave"]
    if job.streams_plainly:
        uses += ["lines", "chunks"]
    if not job.options and job.target == cuprum.cmd("echo", job.word):
        uses += ["request", "expect"] * 2
    case.use = case.random.choice(uses)
    if case.use in ("request", "expect"):
        job.target, job.options["stdin"] = cuprum.cmd("cat"), cuprum.PIPE
    return case.use


def _use(process, use, job):
    if use == "request":
        _require_read(process.request_sync(job.word, timeout=60), job.word)
        process.close_stdin()
    elif use == "expect":
        process.send_sync(job.line)
        _require_read(process.expect_sync("\n", timeout=60).before, job.word)
        process.close_stdin()
    elif use == "lines":
        _require_read(list(process.lines()), _lines(job))
    elif use == "chunks":
        _require_read(b"".join(process.chunks()), job.output)
    if use != "leave":
        process.wait_sync()


def _lines(job):
    return job.output.decode().splitlines()


def _require_read(read, expected):
    require(read == expected, f"read {read!r:.200}, and not {expected!r:.200}")


def iterated(case):
    with closing(cuprum.iter_lines(["echo", case.job.word], timeout=60)) as lines:
        _require_read(list(lines), [case.job.word])
    with closing(cuprum.iter_bytes(["yes"], timeout=60)) as chunks:
        _require_read(next(chunks)[:1], b"y")


def session(case):
    with cuprum.shell_session(grace=0.01, drain=5) as shell:
        shell.run_sync(f"word=$1; {SLEEP} >/dev/null 2>&1 &", case.job.word, drain=0)
        with suppress(cuprum.TimeoutExpired):
            shell.run_sync(SLEEP, timeout=case.random.uniform(0, 0.02))
        _require_read(shell.run_sync("echo $word").stdout_bytes, case.job.line)


def standard(case):
    output = cuprum.subprocess.check_output(["cat"], input=case.job.line, timeout=60)
    _require_read(output, case.job.line)
    with suppress(cuprum.subprocess.TimeoutExpired):
        cuprum.subprocess.run(SLEEP.split(), timeout=case.random.uniform(0, 0.01))


def retried(case):
    failing = cuprum.shell('echo "$1"; exit 3', case.job.word)
    result = cuprum.run_sync(failing, retry=cuprum.Retry(3, backoff=0.001), check=False)
    _require_read([each.stdout_bytes for each in (*result.earlier, result)], [case.job.line] * 3)


def dropped(case):
    """A block in a generator in a cycle, which whatever thread collects next has to close."""

    def hold():
        with cuprum.start(case.job.target):
            yield

    case.job.replace(SLEEP.split(), cuprum.Outcome.STOPPED, b"")
    generator = hold()
    next(generator)
    cycle = [generator]
    cycle.append(cycle)
    del generator, cycle
    while True:
        time.sleep(0.01)
        if isinstance(event := (case.events or [None])[-1], Finished):
            return event.result
        gc.collect()


def forked(case):
    """The forked child makes the run, while the other threads here are in the middle of theirs."""
    case.job.replace(["echo", case.job.word], cuprum.Outcome.SUCCEEDED, case.job.line)
    if (pid := os.fork()) == 0:
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
            signal.alarm(20)
            _require_read(cuprum.run_sync(case.job.target).stdout_bytes, case.job.line)
            retire_idle_supervisors()
            code = 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    require(
        code == 0,
        "the forked child " + ("hung" if code == -signal.SIGALRM else f"exited with {code}"),
    )


async def cancel_by_scope(call, delay):
    with anyio.move_on_after(delay):
        return await call()


async def cancel_natively(call, delay, times):
    task = asyncio.ensure_future(call())
    for _ in range(times):
        await asyncio.wait([task], timeout=delay)
        task.cancel()
    with suppress(asyncio.CancelledError):
        return await task
