"""The manual's shell tool, docs/examples/agent_shell.py, used as an agent would use it."""

import asyncio
import re
import sys
import time
from unittest.mock import patch

import pytest

import cuprum
from cuprum.testing import Script, simulate
from cuprum.unittests import portable
from cuprum.unittests.session.versions import HAS_TERMINALS, SHOWS_WAITS, needs_terminals
from cuprum.unittests.support import GENEROUS
from cuprum.unittests.test_examples import load

agent = load("agent_shell")
REMOTE = cuprum.Via(["env"])
here_and_remote = pytest.mark.parametrize("via", [None, REMOTE], ids=["here", "remote"])


def converse(directory, via, conversation):
    async def main():
        async with agent.shell_tool(str(directory), via) as tool:
            await conversation(tool)

    asyncio.run(main())


async def until(wanted, tool, *args, **options):
    """Call the tool, and poll until the text has come. Little time counts as quiet meanwhile."""
    with patch.object(agent, "QUIET", 0.3):
        text, end = await tool(*args, **options), time.monotonic() + GENEROUS
        while wanted not in text and (found := re.search(r"\[job (\d+) has gone quiet.*", text)):
            assert time.monotonic() < end, text
            text = text[: found.start()] + await tool(job=int(found[1]))
    return text


@here_and_remote
def test_a_conversation(tmp_path, via):
    (data := tmp_path / "my données").mkdir()
    sees_waits = via is None and SHOWS_WAITS and not portable.ALWAYS
    prompt = "waits for input]" if sees_waits else "has gone quiet"

    async def conversation(tool):
        assert await tool() == "[there are no jobs]"
        assert await tool("cd my*; word=kept") == "[exit code 0]"
        answer = await tool("echo $word $PWD; seq 100000 >&2; exit 3")
        assert answer.startswith(f"kept {data}\n1\n") and "100000\n[exit code 3; " in answer
        assert len(answer) < 4300 and "bytes omitted" in answer
        text = await until("Name", tool, "printf '\\e[1mName? '; read name")
        assert text.startswith(f"Name? [job 3 {prompt}")
        assert ("reading its stdin" in text) == (via is not None or not HAS_TERMINALS)
        assert await tool(job=3, answer="Ada\n") == "[exit code 0]"
        await tool.shell.run("export TOKEN=$1", cuprum.Secret("hunter2"))
        assert await tool("echo $name $TOKEN") == "Ada ***\n[exit code 0]"
        text = await tool("trap 'exit 0' TERM; sleep 30 & wait", wait=0.1)
        assert text == "[job 5 is still running]"
        assert await tool() == "job 5: \"trap 'exit 0' TERM; sleep 30 & wait\""
        assert "[stopped" in await tool(job=5, stop=True)
        assert "NUL" in await tool("echo \0")
        assert await tool(job=5) == "[there is no job 5]"

    converse(tmp_path, via, conversation)


@here_and_remote
def test_the_middle_of_long_output_is_in_a_file_without_its_secrets(tmp_path, via):
    async def conversation(tool):
        await tool.shell.run("TOKEN=$1; export TMPDIR=$PWD", cuprum.Secret("hunter2"))
        text = await tool("seq 5000; echo middle $TOKEN; seq 5000")
        path = re.search(r"all of the output is in (.*)\]$", text)[1]
        assert "middle *" not in text
        assert await tool(f"grep -Fc 'middle ***' '{path}'") == "1\n[exit code 0]"

    converse(tmp_path, via, conversation)


@here_and_remote
@pytest.mark.parametrize(("key", "ending"), [("\x03", "code 130|signal 2"), ("\x04", "code 0")])
def test_ctrl_c_and_ctrl_d(tmp_path, via, key, ending):
    async def conversation(tool):
        await until("up", tool, "echo up; cat")
        assert re.search(ending, await tool(job=1, answer=key))

    converse(tmp_path, via, conversation)


@needs_terminals
def test_a_newline_is_the_enter_key_and_the_terminal_is_wide(tmp_path):
    code = "import os, tty; tty.setraw(0); print(*os.get_terminal_size()); print(os.read(0, 9))"

    async def conversation(tool):
        assert (await until("250", tool, f"'{sys.executable}' -uc '{code}'")).startswith("250 ")
        assert "b'y\\r'" in await tool(job=1, answer="y\n", wait=GENEROUS)

    converse(tmp_path, None, conversation)


@needs_terminals
def test_under_simulation():
    async def main():
        async with load("agent_shell").shell_tool("/srv") as tool:
            assert await tool("./setup") == "building\n[job 1 is still running]"
            assert await tool(job=1) == "Go on? [job 1 waits for input]"
            assert await tool(job=1, answer="y\n") == "[job 1 has gone quiet]"
            assert await tool(job=1, answer="late\n") == "[exit code 4]"

    setup = Script().out("building\n").work(45).out("Go on? ").expect("y").sleep(8).exit(4)
    with simulate() as world:
        world.on(cuprum.shell("./setup"), script=setup)
        asyncio.run(main())
