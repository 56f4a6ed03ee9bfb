"""Check what cuprum and its peers do in the same situations, for the table in the README.

Usage: python -m benchmarks.peers

It needs Linux, sshd, fabric, pexpect, plumbum and processkit-py. Each library is called in its
documented way, with its default options. fabric runs its scripts through an sshd on loopback.
A dash means that it has no call of its own for the job.
"""

import asyncio
import multiprocessing
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from functools import partial
from importlib.metadata import requires, version
from pathlib import Path

import anyio
import fabric
import invoke
import pexpect
import plumbum
import processkit
import psutil

import cuprum
from cuprum.testing import Script, every_fault

PACKAGES = {"processkit": "processkit-py"}
TIMEOUT = 1
SLACK = 3
"""How long past a timeout, or a kill, still counts as in time."""
LIFETIME = 8
"""Every process ends by itself after this many seconds."""
SLEEP = f"sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep {LIFETIME}'"


# Each of these runs `sh script`, and returns the timeout's error and the output that came with it.


def with_cuprum(timeout):
    try:
        cuprum.run_sync(["sh", "script"], timeout=timeout)
    except cuprum.TimeoutExpired as error:
        return error, error.stdout


def with_subprocess(timeout):
    try:
        subprocess.run(["sh", "script"], capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired as error:
        return error, error.stdout


def with_anyio(timeout):
    async def main():
        with anyio.fail_after(timeout):
            await anyio.run_process(["sh", "script"])

    try:
        anyio.run(main)
    except TimeoutError as error:
        return error, getattr(error, "stdout", None)


def with_pexpect(timeout):
    with pexpect.spawn("sh", ["script"]) as child:
        try:
            child.expect(pexpect.EOF, timeout=timeout)
        except pexpect.TIMEOUT as error:
            return error, child.before


def with_plumbum(timeout):
    try:
        plumbum.local["sh"]["script"].run(timeout=timeout)
    except plumbum.ProcessTimedOut as error:
        return error, getattr(error, "stdout", None)


def with_processkit(timeout):
    try:
        processkit.Command("sh", ["script"]).timeout(timeout).run()
    except processkit.Timeout as error:
        return error, error.stdout


def run_with_fabric(**options):
    port, key = os.environ["SSHD_FOR_FABRIC"].split(" ", 1)
    login = {"key_filename": key, "allow_agent": False, "look_for_keys": False}
    config = fabric.Config({"load_ssh_configs": False})
    with fabric.Connection("127.0.0.1", port=int(port), config=config, connect_kwargs=login) as web:
        script = f"cd {shlex.quote(os.getcwd())} && sh script"
        return web.run(script, hide=True, in_stream=False, **options)


def with_fabric(timeout):
    try:
        run_with_fabric(timeout=timeout)
    except invoke.CommandTimedOut as error:
        return error, error.result.stdout


RUNNERS = {
    "cuprum": with_cuprum,
    "subprocess": with_subprocess,
    "anyio": with_anyio,
    "pexpect": with_pexpect,
    "plumbum": with_plumbum,
    "processkit": with_processkit,
    "fabric": with_fabric,
}


def soon(condition):
    deadline = time.monotonic() + SLACK
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


def sleeper():
    """The process that SLEEP started, while it lives. Its directory shows that it is ours."""
    pid = int(Path("pid").read_text())
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).cwd() == os.getcwd():
            return process
    return None


@contextmanager
def script(text):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("script").write_text(text)
        try:
            yield
        finally:
            if Path("pid").exists() and (process := sleeper()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def in_another_python(library):
    """A new interpreter, once the script that it runs has reached SLEEP."""
    host = multiprocessing.get_context("spawn").Process(target=RUNNERS[library], args=[60])
    host.start()
    try:
        while not Path("pid").exists():
            assert host.is_alive()
            time.sleep(0.01)
        yield host
    finally:
        host.kill()
        host.join()


def returns_in_time(library):
    with script(f"{SLEEP} & wait"):
        began = time.monotonic()
        assert RUNNERS[library](TIMEOUT)
        return time.monotonic() - began < TIMEOUT + SLACK


def ends(command, library):
    """The job holds no pipe of ours, so that no library waits until it has ended by itself."""
    with script(f"{command} > /dev/null 2>&1 & wait"):
        assert RUNNERS[library](TIMEOUT)
        return soon(lambda: not sleeper())


def lets_it_clean_up(library):
    with script(f"trap ': > cleaned; exit' HUP INT TERM; {SLEEP} > /dev/null 2>&1 & wait"):
        assert RUNNERS[library](TIMEOUT)
        return soon(Path("cleaned").exists)


def keeps_output(library):
    with script(f"echo so far; exec {SLEEP}"):
        _, output = RUNNERS[library](TIMEOUT)
        return "so far" in str(output)


def names_what_was_stuck(library):
    with script(f"{SLEEP} > /dev/null 2>&1 & wait"):
        error, _ = RUNNERS[library](TIMEOUT)
        return "sleep" in str(error)


def ends_with_python(library):
    with script(f"exec {SLEEP}"), in_another_python(library) as host:
        host.kill()
        return soon(lambda: not sleeper())


def starts_no_helper(library):
    with script(f"exec {SLEEP}"), in_another_python(library) as host:
        time.sleep(0.5)  # A helper may start after the child.
        return len(psutil.Process(host.pid).children()) == (library != "fabric")


@contextmanager
def remote_side():
    """An sshd of our own, on loopback. It descends from no library's child, so none can end it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key = os.path.abspath("key")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("known_hosts").write_text(f"[127.0.0.1]:{port} {Path('key.pub').read_text()}")
    server = [f"HostKey={key}", f"AuthorizedKeysFile={key}.pub", "ListenAddress=127.0.0.1"]
    server += [f"SetEnv=HOME={os.getcwd()}"]  # The user's own login script may be slow.
    server += ["StrictModes=no", "PasswordAuthentication=no", "UsePAM=no", "PidFile=none"]
    argv = ["/usr/sbin/sshd", "-D", "-f", os.devnull, "-p", port, *(f"-o{o}" for o in server)]
    with cuprum.start(argv, timeout=900) as sshd:
        sshd.ready_sync(port=port, own=True, timeout=30)
        known = f"-oUserKnownHostsFile={os.path.abspath('known_hosts')}"
        options = "-F", os.devnull, "-p", str(port), "-i", key, known, "-oIdentityAgent=none"
        yield ("-oKexAlgorithms=curve25519-sha256", *options)


def ends_a_remote_job(library):
    """Those that know nothing of ssh run the ``ssh`` program, as they would any command."""
    with script(f"{SLEEP} > /dev/null 2>&1 & wait"), remote_side() as options:
        if library == "cuprum":
            with cuprum.scope(via=cuprum.Via.ssh("127.0.0.1", *options), cwd=os.getcwd()):
                assert with_cuprum(2 * TIMEOUT)
        elif library == "fabric":
            assert with_fabric(2 * TIMEOUT)
        else:
            Path("script").rename("remote")
            ssh = ["ssh", *options, "127.0.0.1", f"cd {os.getcwd()} && sh remote"]
            Path("script").write_text(f"exec {shlex.join(ssh)}")
            assert RUNNERS[library](2 * TIMEOUT)
        return soon(lambda: not sleeper())


def needs_no_other_package(library):
    package = PACKAGES.get(library, library)
    needs = [] if library in sys.stdlib_module_names else requires(package) or []
    return all(";" in each for each in needs)  # The rest are for extras and other platforms.


def piped(library, first, second):
    """Whether that pipeline of two scripts raised. None if the library has no pipelines."""
    calls = {
        "cuprum": lambda: cuprum.run_sync(cuprum.shell(first) | cuprum.shell(second)),
        "plumbum": lambda: (plumbum.local["sh"]["-c", first] | plumbum.local["sh"]["-c", second])(),
        "processkit": lambda: (
            processkit.Command("sh", ["-c", first]).pipe(processkit.Command("sh", ["-c", second]))
        ).run(),
    }
    if library not in calls:
        return None
    try:
        calls[library]()
    except (cuprum.CommandFailed, plumbum.ProcessExecutionError, processkit.ProcessError):
        return True
    return False


def fails_with_a_first_stage(library):
    return piped(library, "false", "cat")


def commits_no_half_input(library):
    """A race can go either way, so it has to hold five times."""
    with script(""), plumbum.local.cwd(os.getcwd()):
        for _ in range(5):
            if piped(library, "echo half; sleep 0.1; false", "cat > part && mv part whole") is None:
                return None
        time.sleep(0.2)
        return not Path("whole").exists()


async def answer_with_processkit():
    process = await processkit.Command("sh", ["script"]).pty().keep_stdin_open().astart()
    await process.await_for_output("Name? ", timeout=LIFETIME)
    stdin = process.take_stdin()
    await stdin.write_line("Ada")
    return "hello Ada" in (await process.aoutput()).stdout


def answers_a_prompt(library):
    with script("printf 'Name? ' > /dev/tty; read name < /dev/tty; echo \"hello $name\""):
        if library == "cuprum":
            with cuprum.start(["sh", "script"], pty=True, stdin=cuprum.PIPE) as process:
                process.expect_sync("Name? ", timeout=LIFETIME)
                process.send_sync("Ada\n")
                return "hello Ada" in process.wait_sync(LIFETIME).stdout
        if library == "pexpect":
            with pexpect.spawn("sh", ["script"], timeout=LIFETIME) as child:
                child.expect_exact("Name? ")
                child.sendline("Ada")
                return b"hello Ada" in child.read()
        if library == "processkit":
            return asyncio.run(answer_with_processkit())
        if library == "fabric":
            answer = invoke.Responder(r"Name\? ", "Ada\n")
            return "hello Ada" in run_with_fabric(pty=True, watchers=[answer]).stdout
    return None


def can_be_awaited(library):
    async def expect_the_end():
        with pexpect.spawn("sleep", ["0.5"]) as child:
            await child.expect(pexpect.EOF, async_=True)

    async def lets_the_loop_run(call):
        task = asyncio.ensure_future(call())
        await asyncio.sleep(0.1)
        was_running = not task.done()
        await task
        return was_running

    calls = {
        "cuprum": lambda: cuprum.run(["sleep", "0.5"]),
        "anyio": lambda: anyio.run_process(["sleep", "0.5"]),
        "pexpect": expect_the_end,
        "plumbum": lambda: plumbum.async_local["sleep"]["0.5"].run(),
        "processkit": lambda: processkit.Command("sleep", ["0.5"]).arun(),
    }
    return asyncio.run(lets_the_loop_run(calls[library])) if library in calls else None


def finds_a_planted_bug(library):
    """The lock stays if the command fails. The test describes only the happy path."""

    def deploy():
        Path("lock").touch()
        cuprum.run_sync(["make", "install"], timeout=60)
        Path("lock").unlink()

    def scenario(world):
        world.on("make", script=Script())
        try:
            deploy()
        finally:
            assert not Path("lock").exists()

    if library != "cuprum":
        return None
    with script(""):
        try:
            every_fault(scenario)
        except AssertionError as error:
            return "make install" in str(error)
    return False


CHECKS = {
    "Times out though a job holds the pipe": returns_in_time,
    "Lets the child clean up at a timeout": lets_it_clean_up,
    "Gives the output so far": keeps_output,
    "Ends a background job": partial(ends, SLEEP),
    "Ends a daemon": partial(ends, f"setsid {SLEEP}"),
    "Ends a job on a remote machine, over ssh": ends_a_remote_job,
    "Names the process that was stuck": names_what_was_stuck,
    "Ends the child if Python is killed": ends_with_python,
    "Fails a pipeline if its first stage fails": fails_with_a_first_stage,
    "Keeps half an input from being committed": commits_no_half_input,
    "Finds a planted bug, given the happy path": finds_a_planted_bug,
    "Answers a prompt on a terminal": answers_a_prompt,
    "Can be awaited": can_be_awaited,
    "Starts no helper process": starts_no_helper,
    "Needs no other package": needs_no_other_package,
}


def main():
    names = ("anyio", "pexpect", "plumbum", "processkit-py", "fabric")
    packages = [f"{name} {version(name)}" for name in names]
    print(f"Python {sys.version.split()[0]}", *packages, sep=", ")
    print(" " * 50, *(f"{library:10}" for library in RUNNERS))
    with script(""), remote_side() as options:
        port, key = (options[options.index(flag) + 1] for flag in ("-p", "-i"))
        os.environ["SSHD_FOR_FABRIC"] = f"{port} {key}"
        for title, check in CHECKS.items():
            answers = [{True: "yes", False: "no", None: "-"}[check(each)] for each in RUNNERS]
            print(f"{title:50}", *(f"{answer:10}" for answer in answers), flush=True)


if __name__ == "__main__":
    main()
