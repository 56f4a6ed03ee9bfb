"""Talking to a child: our time over that of the usual way. Every contender checks its output."""

import asyncio
import statistics
import subprocess

import pexpect
from pexpect import replwrap

import cuprum
from benchmarks.rounds import expect, median_ratio, peak_memory, race

LIMIT = 120
QUESTIONS = [f"question {number}" for number in range(2000)]
LINES = 300_000
GIB = 1 << 30
PIPE = subprocess.PIPE


def round_trips():
    def ours():
        with cuprum.start(["cat"], stdin=cuprum.PIPE) as cat:
            expect([cat.request_sync(line, timeout=LIMIT) for line in QUESTIONS], QUESTIONS)

    def theirs():
        def request(line):
            cat.sendline(line)
            cat.expect_exact("\r\n")
            return cat.before

        with pexpect.spawn("cat", echo=False, encoding="utf-8", timeout=LIMIT) as cat:
            cat.delaybeforesend = cat.delayafterread = None
            cat.ptyproc.delayafterclose = 0
            expect([request(line) for line in QUESTIONS], QUESTIONS)
            cat.sendeof()
            cat.wait()

    return compare("2,000 round trips with cat", ours, "pexpect", theirs, goal=1.3)


def feeding():
    def lines():
        return (f"line {number}\n" for number in range(LINES))

    def ours():
        expect(int(cuprum.run_sync(["wc", "-l"], input=lines(), timeout=LIMIT).stdout), LINES)

    def theirs():
        with subprocess.Popen(["wc", "-l"], stdin=PIPE, stdout=PIPE, text=True) as process:
            for line in lines():
                process.stdin.write(line)
            expect(int(process.communicate(timeout=LIMIT)[0]), LINES)

    def megabytes(count):
        code = f"run_sync(['wc', '-l'], input=(f'line {{n}}\\n' for n in range({count})))"
        return round(peak_memory(code) / 1e6)

    row = compare("300,000 lines from a generator", ours, "subprocess", theirs, goal=0.75)
    return row | {"peak MB by lines": {count: megabytes(count) for count in (LINES, 30 * LINES)}}


def transforming():
    source, count = ["seq", "500000"], 500_000

    def numbered(lines):
        return (f"line {line}" for line in lines)

    def ours():
        pipeline = cuprum.cmd(*source) | cuprum.transform(numbered) | cuprum.cmd("wc", "-l")
        expect(int(cuprum.run_sync(pipeline, timeout=LIMIT).stdout), count)

    def theirs():
        with subprocess.Popen(source, stdout=PIPE, text=True) as first:
            with subprocess.Popen(["wc", "-l"], stdin=PIPE, stdout=PIPE, text=True) as last:
                for line in numbered(first.stdout):
                    last.stdin.write(line)
                expect(int(last.communicate(timeout=LIMIT)[0]), count)

    def megabytes(size):
        stages = f"cmd('head', '-c', {size}, '/dev/zero') | transform(iter, True) | cmd('wc', '-c')"
        return round(peak_memory(f"assert int(run_sync({stages}).stdout) == {size}") / 1e6)

    row = compare("500,000 lines through a transform", ours, "subprocess", theirs, goal=0.6)
    return row | {"peak MB by bytes": {size: megabytes(size) for size in (10**8, 10**10)}}


def on_line():
    source, latest = ["seq", str(LINES)], None

    def note(line):
        nonlocal latest
        latest = line

    def ours():
        note(None)
        cuprum.run_sync(source, on_line=note, timeout=LIMIT)
        expect(latest, source[1])

    def theirs():
        note(None)
        with subprocess.Popen(source, stdout=PIPE, text=True) as process:
            for line in process.stdout:
                note(line)
        expect(latest, f"{LINES}\n")

    return compare("300,000 calls of on_line", ours, "subprocess", theirs, goal=2.5)


def sending():
    lines = [f"line {number}\n" for number in range(20_000)]

    async def ours():
        async with cuprum.start(["wc", "-l"], stdin=cuprum.PIPE, timeout=LIMIT) as process:
            for line in lines:
                await process.send(line)
            process.close_stdin()
            expect(int((await process.wait()).stdout), len(lines))

    async def theirs():
        process = await asyncio.create_subprocess_exec("wc", "-l", stdin=PIPE, stdout=PIPE)
        for line in lines:
            process.stdin.write(line.encode())
            await process.stdin.drain()
        process.stdin.close()
        expect(int((await process.communicate())[0]), len(lines))

    return compare_async("20,000 sends of a line, async", ours, "asyncio", theirs, goal=4.5)


def async_round_trips():
    async def ours():
        async with cuprum.start(["cat"], stdin=cuprum.PIPE) as cat:
            expect([await cat.request(line, timeout=LIMIT) for line in QUESTIONS], QUESTIONS)

    async def theirs():
        async def request(line):
            async with asyncio.timeout(LIMIT):
                cat.stdin.write(f"{line}\n".encode())
                await cat.stdin.drain()
                return (await cat.stdout.readline()).decode()[:-1]

        cat = await asyncio.create_subprocess_exec("cat", stdin=PIPE, stdout=PIPE)
        expect([await request(line) for line in QUESTIONS], QUESTIONS)
        cat.stdin.close()
        await cat.wait()

    return compare_async("2,000 round trips with cat, async", ours, "asyncio", theirs, goal=1.5)


def iterating():
    source = ["seq", "1000000"]

    async def ours():
        async for line in cuprum.iter_lines(source, timeout=LIMIT):  # noqa: B007
            pass
        expect(line, source[1])

    async def theirs():
        async with cuprum.start(source, timeout=LIMIT) as process:
            async for line in process.lines():  # noqa: B007
                pass
        expect(line, source[1])

    return compare_async("1,000,000 lines from iter_lines", ours, "start", theirs, goal=1.1)


def async_sink():
    source, sizes = ["head", "-c", str(GIB), "/dev/zero"], []

    async def sink(data):
        sizes.append(len(data))

    async def ours():
        sizes.clear()
        await cuprum.run(source, stdout=sink, timeout=LIMIT)
        expect(sum(sizes), GIB)

    async def theirs():
        sizes.clear()
        process = await asyncio.create_subprocess_exec(*source, stdout=PIPE, limit=1 << 20)
        while data := await process.stdout.read(1 << 20):
            await sink(data)
        expect((await process.wait(), sum(sizes)), (0, GIB))

    def megabytes(size):
        call = f"run(['head', '-c', {size}, '/dev/zero'], stdout=lambda _: asyncio.sleep(0.001))"
        return round(peak_memory(f"import asyncio; asyncio.run({call})") / 1e6)

    row = compare_async("1 GiB into an async sink", ours, "asyncio", theirs, goal=1.2, rounds=7)
    return row | {"peak MB by bytes": {size: megabytes(size) for size in (GIB // 16, GIB)}}


def session():
    def ours():
        expect([sh.run_sync(f"echo {n}").stdout for n in range(10)], [f"{n}\n" for n in range(10)])

    def theirs():
        expect([f"{n}\r\n" in bash.run_command(f"echo {n}") for n in range(10)], [True] * 10)

    bash = replwrap.bash()
    with cuprum.shell_session(timeout=LIMIT) as sh, bash.child:
        return compare("10 scripts in a shell session", ours, "replwrap", theirs, goal=0.3)


def compare_async(title, ours, peer, theirs, **options):
    ours, theirs = (lambda main=main: asyncio.run(main()) for main in (ours, theirs))
    return compare(title, ours, peer, theirs, **options)


def compare(title, ours, peer, theirs, goal, rounds=21):
    times = race({"cuprum": ours, peer: theirs}, rounds)
    return {
        "workload": title,
        "against": peer,
        "goal": goal,
        "ratio": round(median_ratio(times["cuprum"], times[peer]), 2),
        "milliseconds": {name: round(statistics.median(times[name]) * 1000) for name in times},
    }


BENCHMARKS = {
    "round-trips": round_trips,
    "round-trips-async": async_round_trips,
    "feeding": feeding,
    "transform": transforming,
    "on-line": on_line,
    "sending": sending,
    "iter-lines": iterating,
    "async-sink": async_sink,
    "session": session,
}
