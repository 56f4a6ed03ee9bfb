"""How soon ``settle`` sees a prompt, what it costs while it waits, and answering on a terminal."""

import shutil
import statistics
import tempfile
import time

import pexpect

import cuprum
from benchmarks.conversation import LIMIT, compare
from benchmarks.rounds import expect
from cuprum.unittests.live.prompting import AT_A_PROMPT, NOT_AT_A_PROMPT

INPUTS = {"pty": {"pty": True}, "pipe": {"stdin": cuprum.PIPE}}


def prompts():
    """The median milliseconds from the start or the last output until "input". The goal is 100."""
    return {
        name: {
            kind: round(statistics.median(_delay(program, options) for _ in range(5)) * 1000)
            for kind, options in INPUTS.items()
            if kind == "pty" or program.reads_a_pipe
        }
        for name, program in AT_A_PROMPT.items()
        if shutil.which(program.needs)
    }


def _delay(program, options):
    times = []
    sinks = [cuprum.CAPTURE, lambda _: times.append(time.monotonic())]
    with tempfile.TemporaryDirectory() as directory:
        options = {**options, "stdout": sinks, "stderr": cuprum.STDOUT, "env": {"TERM": "xterm"}}
        with cuprum.start(program.command, cwd=directory, grace=0.1, **options) as process:
            times.insert(0, time.monotonic())
            expect(process.settle_sync(LIMIT).reason, "input")
            return time.monotonic() - max(times)


def cost():
    """The percent of a core that four seconds of waiting take. The goal is under 2."""
    return {
        name: {"plain": _cost(program, None), "with quiet": _cost(program, 5)}
        for name, program in NOT_AT_A_PROMPT.items()
        if shutil.which(program.needs)
    }


def _cost(program, quiet):
    with (
        tempfile.TemporaryDirectory() as directory,
        cuprum.start(program.command, cwd=directory, pty=True, grace=0.1) as process,
    ):
        process.expect_sync("up", timeout=LIMIT)
        began = time.process_time()
        expect(process.settle_sync(4, quiet=quiet).reason, "running")
        return round((time.process_time() - began) / 4 * 100, 1)


def answers():
    questions = [f"question {number}" for number in range(1000)]

    def ours():
        with cuprum.start(["cat"], pty=True) as cat:
            expect([cat.request_sync(line, timeout=LIMIT) for line in questions], questions)

    def theirs():
        with pexpect.spawn("cat", echo=False, encoding="utf-8", timeout=LIMIT) as cat:
            cat.delaybeforesend = cat.delayafterread = None
            cat.ptyproc.delayafterclose = 0
            for line in questions:
                cat.sendline(line)
                cat.expect_exact(f"{line}\r\n")

    return compare("1,000 round trips on a terminal", ours, "pexpect", theirs, goal=None)


BENCHMARKS = {"settle-prompts": prompts, "settle-cost": cost, "terminal-round-trips": answers}
