"""Conversations with real programs, none of which needs a buffer or a parser of its own."""

import os
import pickle
import random
import re
import subprocess
import sys

import pytest

from cuprum import PIPE, STDOUT, CommandFailed, Secret, run_sync
from cuprum.unittests.live.ways import each_way
from cuprum.unittests.support import ROOT, python


def test_the_manuals_client_for_ruff_server(tmp_path):
    (path := tmp_path / "my données.py").write_text("import os\nprint(café)\n", encoding="utf-8")
    argv = [sys.executable, ROOT / "docs" / "examples" / "language_server.py", path]
    output = subprocess.check_output(argv, env={**os.environ, "PYTHONUTF8": "1"}, timeout=120)
    assert {"1 `os` imported but unused", "2 Undefined name `café`"} <= {
        *output.decode().split("\n")
    }


@each_way
async def test_git_cat_file_on_binary_files(start, tmp_path):
    blobs = [b"", b"\n", b"\xc3", "é".encode()[::-1] * 9, random.Random(0).randbytes(3_000_000)]
    run_sync(["git", "init", "-q", tmp_path])
    store = ["git", "hash-object", "-w", "--stdin"]
    names = [run_sync(store, input=blob, cwd=tmp_path).stdout for blob in blobs]
    async with start(["git", "cat-file", "--batch"], stdin=PIPE, cwd=tmp_path) as git:
        await git.send("".join(names * 2), timeout=30)
        for blob in blobs * 2:
            header = await git.expect(re.compile(r"blob (\d+)\n"), timeout=30)
            assert await git.read(int(header.match[1]) + 1, timeout=30) == blob + b"\n"
        assert await git.request("absent", timeout=30) == "absent missing"


@each_way
async def test_an_interactive_python(start):
    env = {"TERM": "dumb", "PYTHON_BASIC_REPL": 1}
    for options in ({"pty": True}, {"stderr": STDOUT}):
        argv = [sys.executable, "-S", "-u", "-i", "-q"]
        async with start(argv, stdin=PIPE, env=env, **options) as repl:
            await repl.expect(">>> ", timeout=30)
            await repl.send("def double(n):\n")
            assert (await repl.expect(">>> ", "... ", timeout=30)).index == 1
            await repl.send("    return 2 * n\n\n")
            await repl.expect(">>> ", timeout=30)
            await repl.send(f"double(len('{'x' * 9000}'))\n")
            assert (await repl.expect(">>> ", timeout=30)).before.strip() == "18000"
            await repl.send("raise SystemExit(3)\n")
            with pytest.raises(CommandFailed, match="code 3"):
                await repl.expect(">>> ", timeout=30)


@each_way
async def test_a_password_prompt_on_the_terminal(start):
    login = python("import getpass, sys; sys.exit(f'{getpass.getpass()} is wrong')")
    async with start(login, pty=True, stdin=PIPE) as process:
        await process.expect("Password: ", timeout=30)
        await process.send(Secret("hunter2"))
        await process.send("\n")
        with pytest.raises(CommandFailed, match=r"output \| Password: \n +\| \*\*\* is") as caught:
            await process.wait()
    result = pickle.loads(pickle.dumps(caught.value.result))
    assert "hunter2 is wrong" in result.stdout
    assert result.excerpt() == "Password: \n*** is wrong\n"
