"""A shell tool for an AI agent. It keeps its state, and always comes back with a short answer."""

from cuprum import CAPTURE, STDOUT, Keep, Process, ShellSession, TimeoutExpired, shell_session


def open_shell(directory: str) -> ShellSession:
    return shell_session(cwd=directory, stderr=STDOUT, check=False, keep=Keep(50_000, 50_000))


class ShellTool:
    def __init__(self, shell: ShellSession) -> None:
        self.shell = shell
        self.jobs: list[tuple[Process, bytearray]] = []

    async def run(self, script: str, timeout: float = 120) -> str:
        try:
            result = await self.shell.run(script, timeout=timeout)
        except TimeoutExpired as error:
            stuck = [(each.name, each.waiting_for) for each in error.result.tree[:10]]
            return f"{error.result.excerpt()}[timed out; running: {stuck}]"
        return f"{result.excerpt()}[exit code {result.returncode}, in {self.shell.cwd}]"

    def start(self, script: str) -> int:
        news = bytearray()  # Reading the process itself would give secrets in the clear.
        job = self.shell.detach(script, stdout=[CAPTURE, news.extend], mask_output=True)
        self.jobs.append((job, news))
        return len(self.jobs) - 1

    def poll(self, number: int) -> str:
        job, news = self.jobs[number]
        if result := job.poll():
            return f"{result.excerpt()}[exit code {result.returncode}]"
        taken = bytes(news)
        del news[: len(taken)]
        return f"{taken[-4000:].decode(errors='replace')}[still running]"
