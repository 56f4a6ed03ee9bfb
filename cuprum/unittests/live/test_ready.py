"""``ready`` with colour codes, a port of the run's own, and probes."""

import socket

import anyio
import pytest

import cuprum
from cuprum import CommandFailed, cmd, start
from cuprum.testing import Script
from cuprum.unittests.live.ways import each_way, every_way, free_port
from cuprum.unittests.support import in_time


@each_way
async def test_colour_codes_do_not_defeat_a_match_and_a_timeout_quotes_stdout(start):
    script = r"head -c 16000000 /dev/zero; printf '\nlocalhost:\033[1m5173\033[22m/\n'; sleep 30"
    async with start(cuprum.shell(script)) as server:
        assert (await server.ready(line=r"localhost:(\d+)", timeout=60))[1] == "5173"
    async with start(cuprum.shell(script.replace("16000000", "0"))) as server:
        assert (await server.ready(line=r"\d+", timeout=30))[0] == "5173"
        assert await server.ready(line=r"\x1b\[1m", timeout=30)
        with pytest.raises(TimeoutError, match=r"\| localhost:5173/"):
            await server.ready(line="listening", timeout=0.01)


@each_way
async def test_a_strangers_port_is_not_our_own(start):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        taken, port = stranger.getsockname()[1], free_port()
        argv = Script().listen(port).hang().command().argv
        async with start(cmd("sh", "-c", '"$@" & wait', "sh", *argv)) as server:
            await server.ready(port=port, own=True, timeout=30)
            await server.ready(port=taken, timeout=30)
            with pytest.raises(TimeoutError, match=f"did not listen on port {taken}"):
                await server.ready(port=taken, own=True, timeout=0.05)


def test_nor_is_it_in_a_simulation(cuprum_world):
    with start(Script().listen(80).hang().command()):
        with start(Script().sleep(9).listen(80).hang().command()) as server:
            server.ready_sync(port=80, own=True, timeout=30)
            assert 9 <= cuprum_world.now < 9.2


@every_way
async def test_a_probe_is_tried_until_it_is_true(start, cuprum_world):
    def probe():
        if cuprum_world.now < 3:
            raise ConnectionRefusedError("not yet")
        return cuprum_world.now >= 5

    async with start(Script().out("v1\n").sleep(9).exit(3).command()) as server:
        with pytest.raises(TimeoutError, match="did not pass its probe within 1s") as caught:
            await server.ready(probe=probe, timeout=1)
        assert isinstance(caught.value.__cause__, ConnectionRefusedError)
        assert (await server.ready(line=r"v\d", probe=probe, timeout=30))[0] == "v1"
        assert 5 <= cuprum_world.now < 5.2
        with pytest.raises(ZeroDivisionError):
            await server.ready(probe=lambda: 1 / 0, timeout=30)
        with pytest.raises(CommandFailed):
            await server.ready(probe=bool, timeout=30)
    assert cuprum_world.now == 9


def test_our_own_errors_are_not_taken_for_a_refusal():
    with start(["sleep", 30]) as server, pytest.raises(cuprum.ProgramNotFound):
        server.ready_sync(probe=lambda: cuprum.run_sync(["no-such-program"]), timeout=5)


def test_async_probes(loop):
    async def third_time():
        await anyio.sleep(0)
        tries.append(None)
        if len(tries) == 1:
            raise ConnectionResetError
        return len(tries) == 3

    async def hang_as_it_dies():
        server.signal(9)
        await anyio.sleep(30)

    async def main():
        nonlocal server
        async with start(["sleep", 30]) as server:
            await server.ready(probe=third_time, timeout=30)
            with pytest.raises(TimeoutError, match="probe"):
                await server.ready(probe=lambda: anyio.sleep(30), timeout=0.02)
            with pytest.raises(CommandFailed):
                await server.ready(probe=hang_as_it_dies, timeout=30)

    tries, server = [], None
    with in_time():
        loop(main)
    assert len(tries) == 3
