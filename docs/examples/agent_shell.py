"""A shell tool for an AI agent. It keeps its state, and always comes back with a short answer."""

import os
import select
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cuprum
from cuprum import CAPTURE, PIPE, STDOUT, Outcome, Process, Pty, Result, ShellSession, Via

CTRL_C, CTRL_D = "\x03", "\x04"
QUIET, LARGEST_LOG = 5, 10**9  # Seconds, and bytes.
STATES = {"input": "waits for input", "quiet": "has gone quiet", "running": "is still running"}
STDIN_IS_A_PIPE = (
    "it may be reading its stdin, a pipe, as rg does if it is given no path. "
    r"Answer it, end its input with \x04, or interrupt it with \x03"
)


@asynccontextmanager
async def shell_tool(directory: str, via: Via | None = None) -> AsyncIterator["ShellTool"]:
    # Many programs prompt only on a terminal, and some cut their lines to its width.
    terminal = Pty(columns=250) if via is None and terminals_work() else False
    drain = 0.5 if via is None else 3  # A slow sandbox takes longer to confirm a stop.
    options: cuprum.Options = {"cwd": directory, "via": via, "pty": terminal, "drain": drain}
    session = cuprum.shell_session(**options, env={"PAGER": "cat"}, stderr=STDOUT, check=False)
    with TemporaryDirectory(prefix="agent-") as logs:
        async with session as shell:
            yield ShellTool(shell, Path(logs), bool(terminal), is_remote=via is not None)


def terminals_work() -> bool:
    """Those of some sandboxes, such as an older gVisor, never tell us that output has ended."""
    ours, theirs = os.openpty()
    os.close(theirs)
    with open(ours, "rb") as terminal:
        return bool(select.select([terminal], [], [], 0)[0])


class Job(NamedTuple):
    script: str
    process: Process
    log: Path


class ShellTool:
    def __init__(self, shell: ShellSession, logs: Path, has_pty: bool, is_remote: bool) -> None:
        self.shell, self.logs, self.has_pty, self.is_remote = shell, logs, has_pty, is_remote
        self.jobs: dict[int, Job] = {}
        self.numbers = count(1)

    async def __call__(
        self, script: str = "", job: int = 0, answer: str = "", stop: bool = False, wait: float = 30
    ) -> str:
        """Run a script. Or name a job, to poll it, type an answer with its newline, or stop it.

        With no arguments, list the jobs whose end has not been reported.
        """
        try:
            if script:
                job = self.start(script)
            if not job:
                listed = (
                    f"job {number}: {each.script[:80]!r}" for number, each in self.jobs.items()
                )
                return "\n".join(listed) or "[there are no jobs]"
            if job not in self.jobs:
                return f"[there is no job {job}]"
            if stop:
                await self.jobs[job].process.stop()
            elif answer:
                await self.type(self.jobs[job].process, answer, wait)
        except ValueError as error:  # No program can take that text, as when it holds a NUL.
            return f"[{error}]"
        return await self.report(job, wait)

    def start(self, script: str) -> int:
        number = next(self.numbers)
        log = self.logs / f"{number}.log"
        log.touch()
        outputs = [CAPTURE, partial(save, log)]
        process = self.shell.detach(
            script, stdin=PIPE, stdout=outputs, mask_output=True, remember=True
        )
        self.jobs[number] = Job(script, process, log)
        return number

    async def type(self, process: Process, keys: str, wait: float) -> None:
        with suppress(cuprum.CuprumError):  # It has ended, or does not read. The report says so.
            if self.has_pty:
                await process.send(keys.replace("\n", "\r"), timeout=wait)  # That is the Enter key.
            elif keys == CTRL_C:  # There is no terminal to give these two keys their meaning.
                process.signal(signal.SIGINT)
            elif keys == CTRL_D:
                process.close_stdin()
            else:
                await process.send(keys, timeout=wait)

    async def report(self, number: int, wait: float) -> str:
        job = self.jobs[number]
        step = await job.process.settle(wait, quiet=QUIET)
        if (result := step.result) is None:
            notes = [f"job {number} {STATES[step.reason]}"]
            notes += [STDIN_IS_A_PIPE] * (not self.has_pty and step.reason == "quiet")
        else:
            del self.jobs[number]
            notes = notes_on(result)
        if " bytes omitted ...]" in step.text:
            part = "all" if job.log.stat().st_size < LARGEST_LOG else "the start"
            notes.append(f"{part} of the output is in {await self.within_reach(job.log)}")
        return f"{step.text}[{'; '.join(notes)}]"

    async def within_reach(self, log: Path) -> str:
        """The path of the log, or of a copy on the remote machine, for the agent's next script."""
        if not self.is_remote:
            return str(log)
        copy = self.shell.detach('f=$(mktemp) && cat >"$f" && printf %s "$f"', stdin=log)
        return (await copy.wait()).stdout


def notes_on(result: Result) -> list[str]:
    code = result.returncode
    notes = [f"ended by signal {-code}" if code and code < 0 else f"exit code {code}"]
    if result.outcome is Outcome.STOPPED:  # It may still have exited with 0.
        notes = ["stopped"]
    if "everything" in result.not_carried:
        notes.append("its changes to the shell were not kept")
    elif result.not_carried:
        notes.append(f"not carried to later scripts: {', '.join(result.not_carried)}")
    if result.truncated and not result.dropped:
        notes.append("a background job's output is not shown")
    return notes


def save(log: Path, data: bytes) -> None:
    with log.open("ab") as file:
        if file.tell() < LARGEST_LOG:  # Otherwise a runaway `yes` would fill the disk.
            file.write(data)
