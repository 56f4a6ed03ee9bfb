"""The uses of the library that the sweep interrupts. Each returns what shows that it worked."""

import os
import select
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cuprum
from cuprum import PIPE, File, cmd, subprocess
from cuprum.unittests.stress import promises
from cuprum.unittests.stress.promises import require

# Longer than the sweep waits, so that no limit of the run's own can hide a lost interruption.
LONG = 30


def plain():
    return cuprum.run_sync(["echo", "one"], timeout=LONG).stdout


def handed_over():
    return len(cuprum.run_sync(["head", "-c", 5000, "/dev/zero"], timeout=LONG).stdout)


def iterated():
    with closing(cuprum.iter_lines(["printf", "one\\ntwo\\n"], timeout=LONG)) as lines:
        return list(lines)


def timed_out():
    script = cuprum.shell(f"exec 3>held; setsid sleep {LONG} & wait")
    try:
        return cuprum.run_sync(script, timeout=0.008, grace=0.002, drain=LONG)
    except cuprum.TimeoutExpired as error:
        return error.result.outcome.name, error.result.survivors


def atomic():
    pipeline = cmd("echo", "new") | cmd("cat")
    return cuprum.run_sync(pipeline, stdout=File("file", atomic=True), timeout=LONG).ok


def live():
    with cuprum.start(["cat"], stdin=PIPE, timeout=LONG) as process:
        reply = process.request_sync("one", timeout=LONG)
        process.send_sync("two\n")
        process.close_stdin()
        return reply, list(process.lines()), process.wait_sync().ok


def on_line():
    lines = []
    script = cuprum.shell(f"echo one; exec sleep {LONG}")
    with cuprum.start(script, on_line=lines.append, grace=0.05, drain=LONG) as process:
        process.ready_sync(line="one", timeout=LONG)
    return lines, process.stop_sync().outcome.name


def batch():
    targets = [["echo", word] for word in ("one", "two", "three")]
    return [each.stdout for each in cuprum.run_many_sync(targets, limit=2, timeout=LONG).results]


def composed():
    pipeline = cmd("cat", cuprum.as_file("one\n")) | cuprum.transform(iter) | cmd("cat")
    return cuprum.run_sync(pipeline, timeout=LONG).stdout


def retried():
    retry = cuprum.Retry(2, backoff=0.001)
    return len(cuprum.run_sync(["false"], retry=retry, check=False, timeout=LONG).earlier)


def standard():
    return subprocess.check_output(["cat"], input="one\n", text=True, timeout=LONG)


def session():
    with cuprum.shell_session(timeout=LONG) as shell:
        return shell.run_sync("echo one").stdout


async def plain_async():
    return (await cuprum.run(["echo", "one"], timeout=LONG)).stdout


async def live_async():
    async with cuprum.start(["cat"], stdin=PIPE, timeout=LONG) as process:
        reply = await process.request("one", timeout=LONG)
        await process.send("two\n")
        process.close_stdin()
        return reply, [line async for line in process.lines()], (await process.wait()).ok


async def session_async():
    async with cuprum.shell_session(timeout=LONG) as shell:
        return (await shell.run("echo one")).stdout


class Scenario(NamedTuple):
    call: Callable
    expected: object
    runs: int = 1
    is_observed: bool = True
    """A run that has an observer never ends early."""


SCENARIOS = {
    "plain": Scenario(plain, "one\n"),
    "timed_out": Scenario(timed_out, ("TIMED_OUT", ())),
    "atomic": Scenario(atomic, True),
    "live": Scenario(live, ("one", ["two"], True)),
    "on_line": Scenario(on_line, (["one"], "STOPPED")),
    "batch": Scenario(batch, ["one\n", "two\n", "three\n"], runs=3),
    "composed": Scenario(composed, "one\n"),
    "retried": Scenario(retried, 1, runs=2),
    "standard": Scenario(standard, "one\n"),
    "session": Scenario(session, "one\n"),
    "plain_async": Scenario(plain_async, "one\n"),
    "early": Scenario(plain, "one\n", is_observed=False),
    "early_async": Scenario(plain_async, "one\n", is_observed=False),
    "handed_over": Scenario(handed_over, 5000, is_observed=False),
    "iterated": Scenario(iterated, ["one", "two"]),
    "live_async": Scenario(live_async, ("one", ["two"], True)),
    "session_async": Scenario(session_async, "one\n"),
}


class Folder:
    """The current directory, with what the scenarios write to."""

    def __init__(self):
        self._file = Path("file")
        self._file.write_text("old\n")
        # A grandchild holds this open, which shows that it lives without a search of all processes.
        os.mkfifo("held")
        self._held = os.open("held", os.O_RDONLY | os.O_NONBLOCK)

    def reset(self):
        if self._file.read_text() != "old\n":
            self._file.write_text("old\n")
        for name in set(os.listdir()) - {"file", "held"}:
            os.unlink(name)

    def require_nothing_left(self):
        promises.require_no_temporary_file(".", ["file", "held"])
        try:
            os.read(self._held, 1)
        except BlockingIOError:
            promises.require_no_process(promises.marked(), zombies_too=False)
            # The search does not see a process that is half way through dying, or through an exec.
            require(select.select([self._held], [], [], 2)[0], "the grandchild lives on")

    def require_file(self, *allowed):
        text = self._file.read_text()
        require(text in allowed, f"the file holds {text!r}, which is not among {allowed}")
