"""Talking to a child: our time over that of the usual way. Every contender checks its output."""

import statistics
import subprocess

import pexpect
from pexpect import replwrap

import cuprum
from benchmarks.rounds import expect, median_ratio, peak_memory, race

LIMIT = 120
QUESTIONS = [f"question {number}" for number in range(2000)]
LINES = 300_000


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
        pipe = subprocess.PIPE
        with subprocess.Popen(["wc", "-l"], stdin=pipe, stdout=pipe, text=True) as process:
            for line in lines():
                process.stdin.write(line)
            expect(int(process.communicate(timeout=LIMIT)[0]), LINES)

    def megabytes(count):
        code = f"run_sync(['wc', '-l'], input=(f'line {{n}}\\n' for n in range({count})))"
        return round(peak_memory(code) / 1e6)

    row = compare("300,000 lines from a generator", ours, "subprocess", theirs, goal=1.2)
    return row | {"peak MB by lines": {count: megabytes(count) for count in (LINES, 30 * LINES)}}


def transforming():
    source, count = ["seq", "500000"], 500_000

    def numbered(lines):
        return (f"line {line}" for line in lines)

    def ours():
        pipeline = cuprum.cmd(*source) | cuprum.transform(numbered) | cuprum.cmd("wc", "-l")
        expect(int(cuprum.run_sync(pipeline, timeout=LIMIT).stdout), count)

    def theirs():
        pipe = subprocess.PIPE
        with subprocess.Popen(source, stdout=pipe, text=True) as first:
            with subprocess.Popen(["wc", "-l"], stdin=pipe, stdout=pipe, text=True) as last:
                for line in numbered(first.stdout):
                    last.stdin.write(line)
                expect(int(last.communicate(timeout=LIMIT)[0]), count)

    def megabytes(size):
        stages = f"cmd('head', '-c', {size}, '/dev/zero') | transform(iter, True) | cmd('wc', '-c')"
        return round(peak_memory(f"assert int(run_sync({stages}).stdout) == {size}") / 1e6)

    row = compare("500,000 lines through a transform", ours, "subprocess", theirs, goal=1.2)
    return row | {"peak MB by bytes": {size: megabytes(size) for size in (10**8, 10**10)}}


def session():
    def ours():
        expect([sh.run_sync(f"echo {n}").stdout for n in range(10)], [f"{n}\n" for n in range(10)])

    def theirs():
        expect([f"{n}\r\n" in bash.run_command(f"echo {n}") for n in range(10)], [True] * 10)

    bash = replwrap.bash()
    with cuprum.shell_session(timeout=LIMIT) as sh, bash.child:
        return compare("10 scripts in a shell session", ours, "replwrap", theirs, goal=0.3)


def compare(title, ours, peer, theirs, goal):
    times = race({"cuprum": ours, peer: theirs}, 21)
    return {
        "workload": title,
        "against": peer,
        "goal": goal,
        "ratio": round(median_ratio(times["cuprum"], times[peer]), 2),
        "milliseconds": {name: round(statistics.median(times[name]) * 1000) for name in times},
    }
