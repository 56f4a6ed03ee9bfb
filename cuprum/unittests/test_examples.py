"""The programs in docs/examples, run as their users would run them."""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

import cuprum
from cuprum.unittests.support import ROOT, alive, linux_only, started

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
    jobs = ["büild: printf half; echo ' a line' >&2; sleep .2; touch built"]
    jobs += ["check < büild: test -e built", "broken: (exit 3) | cat; true"]
    jobs += ["retried: test -e seen || ! touch seen", "deploy < check broken: echo deployed"]
    (tmp_path / "jobs").write_text("\ufeff" + "\r\n".join(jobs) + "\r\n\r\n", newline="")
    done = example("ci_runner", "jobs", cwd=tmp_path)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (
        1,
        [
            "[broken] `bash -eo pipefail -c '(exit 3) | cat; true'` exited with code 3"
            " (this was attempt 3)",
            "[büild] half a line",
            *(f"{name}: succeeded" for name in ("büild", "check", "retried")),
        ],
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(job["outcome"], len(job["earlier"])) for job in report] == [
        ("succeeded", 0), ("succeeded", 0), ("failed", 2), ("succeeded", 1), ("skipped", 0)
    ]  # fmt: skip
    (tmp_path / "jobs").write_text("test < biuld: true")
    assert "only jobs above it: test < biuld" in example("ci_runner", "jobs", cwd=tmp_path).stderr
    assert not (tmp_path / "report.json").exists()


def test_ci_runner_shuts_down_gracefully(tmp_path):
    job = "trap 'echo tidied; exit' TERM; sh -c 'echo up; exec sleep 30' & wait"
    (tmp_path / "jobs").write_text(f"a: {job}\nb: {job}\n")
    with started([sys.executable, EXAMPLES / "ci_runner.py", "jobs"], cwd=tmp_path) as runner:
        assert {runner.stdout.readline() for _ in "ab"} == {"[a] up\n", "[b] up\n"}
        runner.terminate()
        lines, code = sorted(runner.stdout.read().splitlines()), runner.wait()
    for name in "ab":
        assert f"[{name}] tidied" in lines
        assert sum(line.startswith(f"[{name}] `") and "got SIGTERM" in line for line in lines) == 1
    assert code == 143


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_dev_stack(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        redis_port, web_port = a.getsockname()[1], b.getsockname()[1]
    argv = [sys.executable, EXAMPLES / "dev_stack.py", redis_port, web_port]
    with cuprum.start(argv, cwd=tmp_path, timeout=60) as stack:

        def next_ready():
            return stack.expect_sync(
                re.compile(r"(\w+) is ready, as pid (\d+)\n"), timeout=30
            ).match

        redis, web = next_ready(), next_ready()
        assert (redis[1], web[1]) == ("redis", "web")
        for backoff in (0.5, 1.0):
            os.kill(int(redis[2]), signal.SIGKILL)
            stack.expect_sync(f"redis restarts in {backoff}s", timeout=30)
            redis = next_ready()
        with socket.create_connection(("127.0.0.1", redis_port)) as client:
            client.sendall(b"PING\r\n")
            assert client.recv(100) == b"+PONG\r\n"
        with closing(HTTPConnection("127.0.0.1", web_port)) as client:
            client.request("HEAD", "/")
            assert client.getresponse().status == 200
        stack.signal(signal.SIGINT)
        output = stack.wait_sync().stdout
    assert output.index("[web] Keyboard interrupt received") < output.index("Received SIGINT")
    assert re.search(r"\[redis\] .* ready to exit", output)
    assert not alive(redis[2]) and not alive(web[2])


@linux_only
def test_deploy(data, tmp_path):
    git = cuprum.cmd("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", cwd=data)
    cuprum.run_sync(git("init"))
    for tag, code in (("good", 0), ("bad", 1)):
        (data / "migrate").write_text(f'#!/bin/sh\necho "$AS $DATABASE_URL"; exit {code}')
        (data / "migrate").chmod(0o755)
        for words in (["add", "."], ["commit", "-m", tag], ["tag", tag]):
            cuprum.run_sync(git(*words))
    # These clients stay on this machine, where each host is a folder, and change no user.
    clients = {
        "ssh": f'shift $(($# - 2)); cd "{tmp_path}/$1" || exit 255; exec sh -c "$2"',
        "sudo": 'export AS="$3"; shift 4; exec "$@"',
    }
    for name, code in clients.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}")
        (tmp_path / name).chmod(0o755)
    sites = [tmp_path / host / "my site" for host in ("web1", "web2")]
    for site in sites:
        site.mkdir(parents=True)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DATABASE_URL": "pg://hush"}

    def deploy(tag, *more):
        return example("deploy", tag, "a file", "my site", "web1", "web2", *more, cwd=data, env=env)

    plan = deploy("good", "--dry-run")
    assert (plan.returncode, plan.stderr.count("\n"), "hush" in plan.stderr) == (0, 7, False)
    assert "failed in the connection" in deploy("good", "web3").stderr
    assert not any(os.listdir(site) for site in sites)
    assert deploy("good").stdout == "[migration] app ***\n"
    assert "`./migrate` via ssh web1, then sudo -u app exited with code 1" in deploy("bad").stderr
    for site in sites:
        assert os.readlink(site / "current") == "my site/releases/good"
        assert (site / "releases/good/app.conf").read_bytes() == (data / "a file").read_bytes()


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
