"""The programs in docs/examples, run as their users would run them."""

import asyncio
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

import cuprum
from cuprum.unittests.support import ROOT, TIME_FOR_A_TREE, eventually_async, started

EXAMPLES = ROOT / "docs" / "examples"


def example(name, *args, **options):
    argv = [sys.executable, EXAMPLES / f"{name}.py", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def data(tmp_path):
    (directory := tmp_path / "my données").mkdir()
    (directory / "a file").write_bytes(os.urandom(100_000))
    return directory


def test_quickstart(data, tmp_path):
    # It may use only what every POSIX system has. macOS had no sha256sum before version 15.
    for name in ("tar", "gzip", "sleep"):
        (tmp_path / name).symlink_to(shutil.which(name))
    archive = subprocess.check_output("tar cf - . | gzip -n", shell=True, cwd=data)
    output = example("quickstart", data, env=os.environ | {"PATH": str(tmp_path)}).stdout
    assert hashlib.sha256(archive).hexdigest() in output
    for words in (
        "'step 1 done\\n'",
        "was killed 0.5s later",
        "| waiting for lock",
        "survivors: []",
    ):
        assert words in output


def test_ci_runner(tmp_path):
    jobs = ["büild: printf half; echo ' a line' >&2", "flaky: test -e seen || ! touch seen"]
    jobs += ["broken: exit 3"]
    (tmp_path / "jobs").write_text("\ufeff" + "\r\n".join(jobs) + "\r\n\r\n", newline="")
    done = example("ci_runner", "jobs", cwd=tmp_path)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (
        1,
        [
            "[büild] half a line",
            "broken: failed, attempt 3",
            "büild: succeeded, attempt 1",
            "flaky: succeeded, attempt 2",
        ],
    )


def test_ci_runner_shuts_down_gracefully(tmp_path):
    job = "trap 'echo tidied; exit' TERM; sh -c 'echo up; exec sleep 30' & wait"
    (tmp_path / "jobs").write_text(f"a: {job}\nb: {job}\n")
    with started([sys.executable, EXAMPLES / "ci_runner.py", tmp_path / "jobs"]) as runner:
        assert {runner.stdout.readline() for _ in "ab"} == {"[a] up\n", "[b] up\n"}
        runner.terminate()
        lines, code = sorted(runner.stdout.read().splitlines()), runner.wait()
    assert lines == ["[a] tidied", "[b] tidied", *(f"{n}: cancelled, attempt 1" for n in "ab")]
    assert code == 143


def test_agent_shell(data):
    async def main():
        async with agent.open_shell(data.parent) as shell:
            tool = agent.ShellTool(shell)
            assert await tool.run("cd my*; word=kept") == f"[exit code 0, in {data}]"
            answer = await tool.run("echo $word; seq 100000 >&2; exit 3")
            assert answer.startswith("kept\n1\n") and "100000\n[exit code 3" in answer
            assert len(answer) < 4200 and "bytes omitted" in answer
            stuck = await tool.run("echo a; sleep 30", timeout=TIME_FOR_A_TREE)
            assert stuck.startswith("a\n[timed out; running: [('bash', ") and "'sleep'" in stuck
            job = tool.start("echo $word; until [ -e go ]; do sleep .02; done; exit 4")
            await eventually_async(lambda: tool.poll(job) == "kept\n[still running]")
            await tool.run("touch go")
            await eventually_async(lambda: tool.poll(job) == "kept\n[exit code 4]")
            await shell.run("export TOKEN=$1", cuprum.Secret("hunter2"))
            job = tool.start("echo $TOKEN; sleep 30")
            assert await eventually_async(lambda: tool.poll(job).partition("[")[0]) == "***\n"

    agent = load("agent_shell")
    asyncio.run(main())


def test_deploy(data, tmp_path):
    git = cuprum.cmd("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", cwd=data)
    site = tmp_path / "my site"
    cuprum.run_sync(git("init"))
    for tag, code in (("good", 0), ("bad", 1)):
        (data / "smoke-test").write_text(f"#!/bin/sh\nexit {code}")
        (data / "smoke-test").chmod(0o755)
        for words in (["add", "."], ["commit", "-m", tag], ["tag", tag]):
            cuprum.run_sync(git(*words))
    plan = example("deploy", data, "good", site, "--dry-run")
    assert (plan.returncode, plan.stderr.count("\n"), site.exists()) == (0, 4, False)
    assert example("deploy", data, "good", site).stderr == plan.stderr
    assert "this was attempt 3" in example("deploy", data, "bad", site).stderr
    assert (site / "current").resolve() == site / "releases" / "good"


def test_server_fixture(tmp_path):
    argv = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        EXAMPLES / "server_fixture.py",
    ]
    argv += ["--basetemp", tmp_path / "inner"]
    assert "1 passed" in subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
