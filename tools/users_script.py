"""A user's script that touches the whole API, for type checkers. It is never run.

Each line with a ``type: ignore`` has to be an error, or the unused comment is reported.
"""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

import asyncio
import io
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import AsyncIterator
from datetime import timedelta
from pathlib import Path
from typing import Unpack, assert_type

from anyio.abc import ByteSendStream

import cuprum
from cuprum import Batch, File, Keep, Outcome, Process, Result, Secret, cmd, events, shell
from cuprum import subprocess as dropin
from cuprum.otel import SpanObserver
from cuprum.testing import Script, simulate
from cuprum.testing.strategies import pipelines, scripts

git: cuprum.Command = cmd("git", cwd=Path(), env={"TOKEN": Secret("x"), "A": None}, ok_codes=[0, 1])
pipeline: cuprum.Pipeline = git("log", 5, 0.5, b"x") | shell("cat", Path()) | git


def observe(event: events.Event) -> None:
    if isinstance(event, events.Finished):
        assert_type(event.result, Result)


async def pieces() -> AsyncIterator[bytes]:
    yield b""


async def asynchronous() -> None:
    result = await cuprum.run(pipeline, timeout=timedelta(1), input=pieces(), keep=Keep(1, 2))
    assert_type(result.stdout, str)
    assert_type(result.stages[0], cuprum.StageResult)
    assert_type(result.outcome, Outcome)
    assert_type(await cuprum.run_many([git, ["ls"]], limit=2, grace=1), Batch)
    async with cuprum.start(git, stdin=cuprum.PIPE, stderr=cuprum.STDOUT) as process:
        assert_type(await process.ready(line="up", port=80, timeout=1), re.Match[str])
        assert_type(await process.ready(port=80, timeout=1), None)
        assert_type(await process.expect("a", cuprum.EOF, timeout=1), cuprum.Found)
        assert_type(await process.read_until(b"a", timeout=1), bytes)
        assert_type(await process.wait(), Result)
        await process.send("x")
        assert_type(await process.request("x", timeout=1), str)
        async for line in process.lines("both", cr=True):
            assert_type(line, str)
        assert_type(await process.wait(1), Result | None)
        assert_type(await process.stop(), Result)


async def streaming(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, stream: ByteSendStream
) -> AsyncIterator[bytes]:
    async def log(line: cuprum.Line) -> None: ...

    await cuprum.run(git, input=reader, stdout=[writer, stream, stream.send], on_line=log)
    async with cuprum.iter_lines(git, keepends=True, input=cuprum.iter_bytes(git)) as lines:
        assert_type(await anext(lines), str)
        await lines.aclose()
    return cuprum.iter_bytes(("ls", Path(), 5), stdin=tempfile.SpooledTemporaryFile())


def wrapper(target: cuprum.Target, **options: Unpack[cuprum.Options]) -> Result:
    assert_type(cuprum.start(target, **options), cuprum.Starting)
    assert_type(cuprum.iter_lines(target, **options), cuprum.Reader[str])
    return cuprum.run_sync(target, **options)


def as_files(process: Process, words: list[str]) -> None:
    wrapper(words, timeout=1)
    wrapper(["diff", cuprum.as_file("a"), Path("b"), 5])
    assert_type(cuprum.as_file("a"), cuprum.FileArgument)
    assert_type(io.TextIOWrapper(process.reader()).readline(), str)
    with process.writer() as file, tarfile.open(fileobj=file, mode="w|"):
        assert_type(process.ready_sync(line=re.compile("up"), timeout=None)[0], str)
        assert_type(process.wait_sync(), Result)
        assert_type(process.wait_sync(timeout=1), Result | None)


def blocking() -> None:
    with cuprum.budget(60) as clock, clock.paused(), cuprum.scope(allow=["git"], observe=observe):
        assert_type(clock.remaining + cuprum.remaining(), float)
        cuprum.run_sync(["ls", "-l"], stdout=File("x", atomic=True), stderr=io.StringIO())
        cuprum.run_sync(git, stdin=Path(), stdout=sys.stdout, stderr=subprocess.DEVNULL)
        cuprum.run_many_sync([git], on_result=print, stop_signal=signal.SIGINT, leftovers="all")
    with cuprum.scope(observe=SpanObserver()), cuprum.start(git, on_line=print) as process:
        for chunk in process.chunks():
            assert_type(chunk, bytes)
    try:
        assert_type(cuprum.detach(git, idle_timeout=1, idle_on="output"), Process)
    except cuprum.TimeoutExpired as error:
        print(error.stdout + error.clock, error.timeout + error.result.duration)
    except cuprum.CommandFailed as error:
        print(error.returncode, error.result.failed_stage)
    except cuprum.BatchFailed as error:
        print(error.batch.failures, error.batch.reason)
    with simulate() as world:
        world.on("git", script=Script().out("x").sleep(1).exit(2))
        print(world.now, world.calls[0].argv, scripts(), pipelines())


def rebuilding() -> None:
    dump = cmd("pg_dump", user="postgres", group=5, extra_groups=["a", 1], umask=0o77, pass_fds=[3])
    assert_type(cmd("sudo", *dump.argv, cwd=dump.cwd, env=dump.env), cuprum.Command)
    assert_type(dump.replace(argv=["nice", *dump.argv], user=None), cuprum.Command)
    assert_type(pipeline.commands, tuple[cuprum.Command, ...])
    cuprum.run_sync(dump, user=0, group="root", extra_groups=(), umask=0, pass_fds={3})


def standard() -> None:
    assert_type(dropin.run(["ls"], capture_output=True), subprocess.CompletedProcess[bytes])
    assert_type(dropin.run("ls", shell=True, text=True), dropin.CompletedProcess[str])
    assert_type(dropin.check_output([Path("ls")], stderr=dropin.STDOUT), bytes)
    assert_type(dropin.check_output(["ls"], encoding="utf-8", process_group=0), str)
    assert_type(dropin.call(["ls"], timeout=1) + dropin.check_call(["ls"]), int)
    assert_type(dropin.getstatusoutput("ls"), tuple[int, str])
    assert_type(dropin.getoutput("ls") + dropin.list2cmdline(["ls"]), str)
    assert_type(dropin.Popen(["ls"], text=True), subprocess.Popen[str])
    with simulate(subprocess=True) as world:
        world.missing("ls")


def mistakes() -> None:
    git.replace(timeout=1)  # type: ignore[call-arg]
    dropin.run(["ls"], timout=1)  # type: ignore[call-overload]
    dropin.nothing()  # type: ignore[attr-defined]
    cuprum.run_sync(git, timout=1)  # type: ignore[call-arg]
    cuprum.start(git, leftovers="none")  # type: ignore[arg-type]
    cuprum.run_sync("ls -l")  # type: ignore[arg-type]
    cuprum.iter_lines(b"ls")  # type: ignore[arg-type]
    wrapper(git, timout=1)  # type: ignore[call-arg]
    cuprum.detach(git).ready_sync(line="up")  # type: ignore[call-overload]
    cmd("git", None)  # type: ignore[arg-type]
