"""Start Redis and then a web server, restart either if it ends, and stop both on Ctrl-C.

Usage: python dev_stack.py REDIS_PORT WEB_PORT
"""

import asyncio
import sys
import time
from contextlib import AsyncExitStack, suppress

from cuprum import STDOUT, Command, CuprumError, cmd, start


async def keep_running(name: str, command: Command, port: int, is_up: asyncio.Event) -> None:
    backoff = 0.25
    while True:
        began = time.monotonic()
        try:
            async with start(command, label=name, echo=True, stderr=STDOUT) as process:
                await process.ready(port=port, own=True, timeout=30)
                print(f"{name} is ready, as pid {process.pid}", flush=True)
                is_up.set()
                await process.wait()
        except CuprumError as error:
            print(error, flush=True)
        backoff = 0.5 if time.monotonic() - began > 60 else min(2 * backoff, 10)
        print(f"{name} restarts in {backoff}s", flush=True)
        await asyncio.sleep(backoff)


async def main(redis_port: int, web_port: int) -> None:
    redis = cmd("redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", "")
    web = cmd(sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", web_port)
    async with AsyncExitStack() as stack:
        for service in [("redis", redis, redis_port), ("web", web, web_port)]:
            task = asyncio.create_task(keep_running(*service, is_up := asyncio.Event()))
            # The stack unwinds backwards: it cancels the last task, waits for it, and goes on.
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
            await is_up.wait()
        await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*map(int, sys.argv[1:])))
