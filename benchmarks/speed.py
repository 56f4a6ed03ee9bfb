"""Our time over each peer's, on default options. Every contender checks its output."""

import asyncio
import logging
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import anyio
import plumbum
import processkit
from shellous import sh

import cuprum
import cuprum.subprocess
from benchmarks.rounds import busy_cores, expect, median_ratio, peak_memory, race

MIB = 1 << 20
PIPE = subprocess.PIPE
LIMIT = 120
logging.getLogger("shellous").setLevel(logging.ERROR)  # It warns of each spawn in a crowd.


async def by_asyncio(argv):
    async with asyncio.timeout(LIMIT):
        process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE, stderr=PIPE)
        return (await process.communicate())[0]


async def by_anyio(argv):
    with anyio.fail_after(LIMIT):
        return (await anyio.run_process(argv)).stdout


async def by_shellous(argv):
    return (await sh(*argv).set(timeout=LIMIT).result).output_bytes


async def by_processkit(argv):
    return (await processkit.Command(argv[0], argv[1:]).timeout(LIMIT).aoutput_bytes()).stdout


def by_plumbum(argv):
    """Through ``popen``, since its ``run`` would also pay for decoding."""
    process = plumbum.local[argv[0]].popen(argv[1:], stdin=subprocess.DEVNULL)
    return process.communicate(timeout=LIMIT)[0]


async def by_cuprum(argv):
    return (await cuprum.run(argv, timeout=LIMIT)).stdout_bytes


ASYNC = {
    "cuprum": by_cuprum,
    "asyncio": by_asyncio,
    "anyio": by_anyio,
    "shellous": by_shellous,
    "processkit": by_processkit,
}
BLOCKING = {
    "cuprum": lambda argv: cuprum.run_sync(argv, timeout=LIMIT).stdout_bytes,
    "subprocess": lambda argv: subprocess.run(argv, capture_output=True, timeout=LIMIT).stdout,
    "plumbum": by_plumbum,
    "processkit": lambda argv: (
        processkit.Command(argv[0], argv[1:]).timeout(LIMIT).output_bytes().stdout
    ),
}


def bash(script):
    return subprocess.check_output(["bash", "-o", "pipefail", "-c", script])


def on_loop(main, *args):
    return lambda: asyncio.run(main(*args))


TRUE, GIT = ["true"], ["git", "--version"]


def repeatedly(argv, contenders):
    wanted = [subprocess.check_output(argv)] * 200
    return {
        name: lambda run=run: expect([run(argv) for _ in range(200)], wanted)
        for name, run in contenders.items()
    }


def spawn_blocking(argv):
    program, env = shutil.which(argv[0]), dict(os.environb)
    words = " ".join([program, *argv[1:]])
    loop = f"for ((i = 0; i < 200; i++)); do x=$({words}); done"

    def bare(argv):
        """The least that a run can do: a session, an environment of its own, and no timeout."""
        options = {"stdout": PIPE, "stderr": PIPE, "env": env, "start_new_session": True}
        with subprocess.Popen(argv, executable=program, **options) as process:
            return process.stdout.read()

    def untimed(argv):
        """With a timeout, ``subprocess`` sleeps if the pipes end a moment before the exit."""
        return subprocess.run(argv, capture_output=True).stdout

    floors = {"subprocess, no timeout": untimed, "bare Popen": bare}
    return repeatedly(argv, BLOCKING | floors) | {"bash": lambda: expect(bash(loop), b"")}


def spawn_with_options():
    options = {"cwd": "/", "input": b"hello", "timeout": LIMIT, "check": False}
    script = ["sh", "-c", "read line; echo $line $A; exit 1"]

    def theirs():
        return subprocess.run(script, capture_output=True, env={**os.environ, "A": "a"}, **options)

    contenders = {
        "cuprum": lambda: cuprum.run_sync(script, env={"A": "a"}, **options).stdout_bytes,
        "subprocess": lambda: theirs().stdout,
    }
    return {
        name: lambda run=run: expect([run() for _ in range(200)], [b"hello a\n"] * 200)
        for name, run in contenders.items()
    }


def spawn_drop_in():
    def drop_in(argv):
        return cuprum.subprocess.run(argv, capture_output=True, timeout=LIMIT).stdout

    return repeatedly(TRUE, {"cuprum": drop_in, "subprocess": BLOCKING["subprocess"]})


def batch():
    def ours():
        results = cuprum.run_many_sync([TRUE] * 400, limit=4, timeout=LIMIT).results
        expect([result.stdout_bytes for result in results], [b""] * 400)

    def theirs():
        with ThreadPoolExecutor(4) as pool:
            expect([*pool.map(BLOCKING["subprocess"], [TRUE] * 400)], [b""] * 400)

    return {"cuprum": ours, "a thread pool": theirs}


def python_calls():
    """How many Python functions a plain run calls. Noise cannot move this."""

    def count(frame, event, argument):
        counts[-1] += event == "call"

    def calls_of(run):
        run(TRUE)
        for _ in range(21):
            counts.append(0)
            sys.setprofile(count)
            run(TRUE)
            sys.setprofile(None)
        return statistics.median(counts[-21:])

    counts = []
    # ``Popen`` makes two calls for each variable that it is given, so their number is fixed here.
    with mock.patch.dict(os.environ, {"PATH": os.defpath}, clear=True):
        return {name: calls_of(BLOCKING[name]) for name in ("cuprum", "subprocess")}


def pty_from_a_large_program():
    def seconds():
        (times,) = race({"": lambda: expect(cuprum.run_sync(TRUE, pty=True).ok, True)}, 31).values()
        return statistics.median(times)

    small, ballast = seconds(), b"x" * GIB
    large = seconds()
    del ballast
    return {"milliseconds": round(large * 1000, 1), "ratio": round(large / small, 1)}


def spawn_popen():
    def repeat(popen):
        def once():
            return popen(["true"], stdout=PIPE, stderr=PIPE).communicate(timeout=LIMIT)[0]

        return lambda: expect([once() for _ in range(200)], [b""] * 200)

    return {"cuprum": repeat(cuprum.subprocess.Popen), "subprocess": repeat(subprocess.Popen)}


def spawn_async(argv):
    async def repeat(run):
        expect([await run(argv) for _ in range(200)], wanted)

    wanted = [subprocess.check_output(argv)] * 200
    return {name: on_loop(repeat, run) for name, run in ASYNC.items()}


def capture():
    size = 256 * MIB
    argv = ["head", "-c", str(size), "/dev/zero"]

    async def once(run):
        expect(len(await run(argv)), size)

    contenders = {name: on_loop(once, run) for name, run in ASYNC.items()}
    contenders |= {n: lambda run=run: expect(len(run(argv)), size) for n, run in BLOCKING.items()}
    contenders["cuprum"] = lambda: expect(
        len(cuprum.run_sync(argv, timeout=LIMIT, max_output=None).stdout_bytes), size
    )
    return contenders


GIB = 1024 * MIB
IN_SMALL_WRITES = ["head", "-c", str(GIB), "/dev/zero"]
IN_LARGE_WRITES = ["dd", "if=/dev/zero", f"bs={MIB}", "count=1024", "status=none"]


def pipeline(producer):
    stages = [producer, ["cat"], ["wc", "-c"]]
    source, middle, counter = stages

    def by_subprocess():
        with subprocess.Popen(source, stdout=PIPE) as first:
            with subprocess.Popen(middle, stdin=first.stdout, stdout=PIPE) as second:
                return subprocess.check_output(counter, stdin=second.stdout)

    async def through_anyio():
        (read1, write1), (read2, write2) = os.pipe(), os.pipe()
        first = await anyio.open_process(source, stdout=write1)
        second = await anyio.open_process(middle, stdin=read1, stdout=write2)
        for end in (read1, write1, write2):
            os.close(end)
        async with first, second:
            output = (await anyio.run_process(counter, stdin=read2)).stdout
        os.close(read2)
        return output

    async def through_shellous():
        return await (sh(*source) | sh(*middle) | sh(*counter))

    def joined(make):
        first, second, third = map(make, stages)
        return first | second | third

    contenders = {
        "cuprum": lambda: cuprum.run_sync(joined(lambda argv: cuprum.cmd(*argv))).stdout,
        "bash": lambda: bash(" | ".join(map(" ".join, stages))),
        "subprocess": by_subprocess,
        "anyio": on_loop(through_anyio),
        "shellous": on_loop(through_shellous),
        "plumbum": joined(lambda argv: plumbum.local[argv[0]][argv[1:]]),
        "processkit": lambda: joined(lambda argv: processkit.Command(argv[0], argv[1:])).run(),
    }
    return {name: lambda run=run: expect(int(run()), GIB) for name, run in contenders.items()}


def crowd():
    async def at_once(run):
        outputs = await asyncio.gather(*(run(["sleep", "0.2"]) for _ in range(1000)))
        expect(outputs, [b""] * 1000)

    return {name: on_loop(at_once, run) for name, run in ASYNC.items()}


COUNT = ["seq", "1000000"]


def lines_async():
    async def ours():
        async with cuprum.start(COUNT) as process:
            async for line in process.lines():  # noqa: B007
                pass
        expect(line, COUNT[1])

    async def theirs():
        process = await asyncio.create_subprocess_exec(*COUNT, stdout=PIPE)
        async for line in process.stdout:  # noqa: B007
            pass
        await process.wait()
        expect(line, b"1000000\n")

    return {"cuprum": on_loop(ours), "asyncio": on_loop(theirs)}


def lines_blocking():
    def ours():
        with cuprum.start(COUNT) as process:
            for line in process.lines():  # noqa: B007
                pass
        expect(line, COUNT[1])

    def theirs():
        with subprocess.Popen(COUNT, stdout=PIPE, text=True) as process:
            for line in process.stdout:  # noqa: B007
                pass
        expect(line, "1000000\n")

    return {"cuprum": ours, "subprocess": theirs}


def first_command():
    # With bytecode written, as it is for an installed package.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    programs = {
        "cuprum": "import cuprum; print(cuprum.run_sync(['echo', 'x'], timeout=9).stdout_bytes)",
        "anyio": "import anyio; print(anyio.run(anyio.run_process, ['echo', 'x']).stdout)",
    }

    def start(code):
        argv = [sys.executable, "-c", code]
        return lambda: expect(subprocess.check_output(argv, env=env), b"b'x\\n'\n")

    return {name: start(code) for name, code in programs.items()}


class Workload(NamedTuple):
    title: str
    contenders: object
    against: str | None
    """None for the fastest peer."""
    goal: float
    rounds: int


def reading_a_file():
    def count(file):
        expect(sum(map(len, iter(partial(file.read, 64 << 10), b""))), GIB)

    def ours():
        with cuprum.start(IN_LARGE_WRITES) as process:
            count(process.reader())

    def theirs():
        with subprocess.Popen(IN_LARGE_WRITES, stdout=PIPE) as process:
            count(process.stdout)

    return {"cuprum": ours, "subprocess": theirs}


def writing_a_file():
    """In pieces of the size that ``shutil.copyfileobj`` uses, as above."""

    def fill(file):
        with file:
            file.writelines([bytes(64 << 10)] * (GIB >> 16))

    def ours():
        with cuprum.start(["wc", "-c"], stdin=cuprum.PIPE) as process:
            fill(process.writer())
            expect(int(process.wait_sync().stdout), GIB)

    def theirs():
        with subprocess.Popen(["wc", "-c"], stdin=PIPE, stdout=PIPE) as process:
            fill(process.stdin)
            expect(int(process.stdout.read()), GIB)

    return {"cuprum": ours, "subprocess": theirs}


THROUGH_FILES = {
    "reader": f"""
with start({IN_LARGE_WRITES}) as process, process.reader() as file:
    while file.read(65536): pass""",
    "writer": """
with start(["wc", "-c"], stdin=PIPE) as process, process.writer() as file:
    for _ in range(16384): file.write(bytes(65536))""",
}

WORKLOADS = {
    "spawn": Workload("true, blocking", partial(spawn_blocking, TRUE), "subprocess", 1.15, 21),
    "spawn-async": Workload("true, async", partial(spawn_async, TRUE), None, 1.15, 21),
    "git": Workload("git --version", partial(spawn_blocking, GIT), "subprocess", 1.15, 21),
    "git-async": Workload("git --version, async", partial(spawn_async, GIT), None, 1.15, 21),
    "options": Workload("cwd, env, input, exit 1", spawn_with_options, "subprocess", 1.15, 21),
    "drop-in": Workload("true, cuprum.subprocess.run", spawn_drop_in, "subprocess", 1.3, 21),
    "run-many": Workload("true, four at a time", batch, None, 1.1, 21),
    "popen": Workload("true, Popen", spawn_popen, "subprocess", 1.15, 21),
    "capture": Workload("Capture 256 MiB", capture, None, 0.7, 7),
    "pipeline": Workload(
        "1 GiB, head | cat | wc", partial(pipeline, IN_SMALL_WRITES), "bash", 1.0, 21
    ),
    "pipeline-dd": Workload(
        "1 GiB, dd | cat | wc", partial(pipeline, IN_LARGE_WRITES), "bash", 1.0, 21
    ),
    "crowd": Workload("1,000 of sleep 0.2 at once", crowd, None, 0.95, 7),
    "lines-async": Workload("1,000,000 lines, async", lines_async, "asyncio", 0.25, 7),
    "lines": Workload("1,000,000 lines, blocking", lines_blocking, "subprocess", 1.2, 21),
    "reader": Workload("1 GiB from reader()", reading_a_file, "subprocess", 1.3, 7),
    "writer": Workload("1 GiB into writer()", writing_a_file, "subprocess", 1.3, 7),
    "first-command": Workload("A new interpreter, one command", first_command, "anyio", 0.95, 31),
}


def measure(name):
    workload = WORKLOADS[name]
    contenders = workload.contenders()
    times = race(contenders, workload.rounds)
    medians = {peer: statistics.median(seconds) for peer, seconds in times.items()}
    ours = times.pop("cuprum")
    against = workload.against or min(times, key=medians.get)
    row = {
        "workload": workload.title,
        "against": against,
        "goal": workload.goal,
        "ratio": round(median_ratio(ours, times[against]), 2),
        "milliseconds": {peer: round(seconds * 1000) for peer, seconds in medians.items()},
    }
    if name == "capture":
        code = f"run_sync(['head', '-c', {256 * MIB}, '/dev/zero'], max_output=None).stdout_bytes"
        row["peak memory over output"] = round(peak_memory(code) / (256 * MIB), 2)
    if name in THROUGH_FILES:
        row["peak memory in MB"] = round(peak_memory(THROUGH_FILES[name]) / 1e6)
    if name.startswith("pipeline"):
        row["over each"] = {peer: round(median_ratio(ours, times[peer]), 2) for peer in times}
        row["cores that bash keeps busy"] = round(busy_cores(contenders["bash"]), 2)
    return row
