"""A shell tool for an AI agent. It keeps its state, and always comes back with a short answer."""

from contextlib import suppress
from itertools import count

from cuprum import PIPE, STDOUT, CuprumError, Outcome, Process, ShellSession, Via, shell_session

STATES = {"input": "waits for input", "quiet": "has gone quiet", "running": "is still running"}


def open_shell(directory: str, via: Via | None = None) -> ShellSession:
    terminal = via is None  # Many programs prompt only on a terminal, and a remote side has none.
    env = {"PAGER": "cat"}
    return shell_session(cwd=directory, via=via, pty=terminal, env=env, stderr=STDOUT, check=False)


class ShellTool:
    def __init__(self, shell: ShellSession) -> None:
        self.shell = shell
        self.jobs: dict[int, Process] = {}
        self.numbers = count(1)

    async def __call__(
        self, script: str = "", job: int = 0, answer: str = "", stop: bool = False, wait: float = 30
    ) -> str:
        """Run a script. Or name a job, to poll it, type an answer with its newline, or stop it."""
        try:
            if script:
                job = next(self.numbers)
                self.jobs[job] = self.shell.detach(script, stdin=PIPE, remember=True)
            if (process := self.jobs.get(job)) is None:
                return f"[there is no job {job}]"
            if stop:
                await process.stop()
            elif answer:
                with suppress(CuprumError):  # It has ended, or does not read. The report says so.
                    await process.send(answer, timeout=wait)
        except ValueError as error:  # No program can take that text, as when it holds a NUL.
            return f"[{error}]"
        step = await process.settle(wait, quiet=5)
        if (result := step.result) is None:
            return f"{step.text}[job {job} {STATES[step.reason]}]"
        del self.jobs[job]
        stopped = result.outcome is Outcome.STOPPED  # It may still have exited with 0.
        notes = ["stopped" if stopped else f"exit code {result.returncode}"]
        if "everything" in result.not_carried:
            notes.append("its changes to the shell were not kept")
        elif result.not_carried:
            notes.append(f"not carried to later scripts: {', '.join(result.not_carried)}")
        notes += ["some output may be missing"] * result.truncated
        return f"{step.text}[{'; '.join(notes)}]"
