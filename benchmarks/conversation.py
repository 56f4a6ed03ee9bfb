"""Talking to a child: our time over that of the usual way. Every contender checks its output."""

import statistics
import subprocess

import pexpect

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


def compare(title, ours, peer, theirs, goal):
    times = race({"cuprum": ours, peer: theirs}, 21)
    return {
        "workload": title,
        "against": peer,
        "goal": goal,
        "ratio": round(median_ratio(times["cuprum"], times[peer]), 2),
        "milliseconds": {name: round(statistics.median(times[name]) * 1000) for name in times},
    }
