"""A shell tool for an AI agent: it always comes back, with an answer of bounded size.

Usage: python agent_shell.py SCRIPT
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable

from cuprum import STDOUT, Budget, Keep, TimeoutExpired, budget, run, shell

KEPT = 2000


async def shell_tool(
    script: str,
    turn: Budget,
    approve: Callable[[str], Awaitable[bool]],
    show: Callable[[str], object],
    timeout: float = 120,
    idle_timeout: float = 30,
) -> str:
    with turn.paused():  # The time that a person takes is not the agent's.
        if not await approve(script):
            return "[refused]"
    try:
        result = await run(
            shell(script),
            timeout=timeout,
            idle_timeout=idle_timeout,
            stderr=STDOUT,
            on_line=show,
            keep=Keep(head=KEPT, tail=KEPT),
            check=False,
        )
        status = f"exit code {result.returncode}"
    except TimeoutExpired as error:
        result, status = error.result, f"stopped: {error.clock} limit of {error.timeout:g}s"
    text = result.stdout
    if result.dropped:
        head, tail = result.stdout_bytes[:KEPT], result.stdout_bytes[KEPT:]
        text = (head + b"\n[%d bytes omitted]\n" % result.dropped + tail).decode(errors="replace")
    return f"{text}[{status}]"


async def ask(script: str) -> bool:
    return (await asyncio.to_thread(input, f"Run {script!r}? [y/N] ")).strip().lower() == "y"


async def main(script: str) -> None:
    with budget(300) as turn:
        print(await shell_tool(script, turn, ask, lambda line: print("|", line, file=sys.stderr)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
