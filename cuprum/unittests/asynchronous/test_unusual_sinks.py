"""Sinks that are async without being coroutine functions, and sinks that never return."""

import asyncio

import anyio
import pytest

import cuprum
from cuprum.unittests.support import GENEROUS


@pytest.mark.parametrize(("option", "expected"), [("stdout", [b"a\n"]), ("on_line", ["a"])])
def test_any_awaitable_that_a_sink_returns_is_awaited(option, expected):
    async def collect():
        while True:
            got.append((yield))

    async def main():
        await anext(generator := collect())
        await cuprum.run(["echo", "a"], **{option: generator.asend})
        await generator.aclose()

    got = []
    asyncio.run(main())
    assert got == expected


def test_a_future_that_fails_fails_the_run():
    def write(data):
        return asyncio.get_running_loop().run_in_executor(None, lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(cuprum.run(["echo", "a"], stdout=write))


def test_stop_returns_although_a_sink_is_stuck(loop):
    async def main():
        async def stuck(data):
            is_stuck.set()
            await anyio.sleep_forever()

        is_stuck, script = anyio.Event(), cuprum.shell("echo a; sleep 30")
        with anyio.fail_after(GENEROUS):
            async with cuprum.start(script, stdout=stuck, drain=0.05) as process:
                await is_stuck.wait()
                return await process.stop()

    assert loop(main).outcome is cuprum.Outcome.STOPPED
