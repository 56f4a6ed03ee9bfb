import asyncio
import ctypes
import os
import re
import site
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import cuprum
from cuprum.unittests import portable
from cuprum.unittests.in_program import GENEROUS, NO_EARLY_ENDING, NO_WAKE_UP, eventually

ROOT = Path(__file__).parents[2]
WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")

if WINDOWS and sys.prefix != sys.base_prefix:
    # In a virtual environment, python.exe only starts the real interpreter and waits for it. The
    # tests count processes and compare pids, so they start the real one, with our import paths.
    sys.executable = os.path.join(sys.base_prefix, "python.exe")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *site.getsitepackages()])
elif not WINDOWS:
    # These come last, so they are found only where the system lacks the real program.
    os.environ["PATH"] += os.pathsep + str(Path(__file__).parent / "stand_ins")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
tuned_only = pytest.mark.skipif(portable.ALWAYS, reason="Linux's features are switched off")
# The tree is listed in the last twentieth of a timeout, which this makes enough on a busy machine.
TIME_FOR_A_TREE = 4

# Long enough for a shell to have set itself up on a busy machine.
SOON = 0.4


def sizes(name, quick, full):
    """Run a test at a small size by default, and at its full size among the slow tests."""
    return pytest.mark.parametrize(name, [quick, pytest.param(full, marks=pytest.mark.slow)])


def python(code, *args, **options):
    return cuprum.cmd(sys.executable, "-S", "-c", textwrap.dedent(code), *args, **options)


def program(name, *args):
    """The argv that runs a program: "io/flood" stands for ``io/programs/flood.py``.

    Any Python program of more than a few lines lies in a ``programs`` folder beside its tests,
    where ruff sees it. The module ``in_program`` has tools for those that use cuprum.
    """
    folder, _, stem = name.rpartition("/")
    path = Path(__file__).parent / folder / "programs" / f"{stem}.py"
    return [sys.executable, str(path), *map(str, args)]


def bare_program(name, *args):
    """A command for a program that needs only the standard library, and so can start sooner."""
    return cuprum.cmd(sys.executable, "-S", *program(name, *args)[1:])


def run_program(name, *args):
    """The words that a program prints. It must end well, with nothing on stderr."""
    return _words_of(program(name, *args), stdin=subprocess.DEVNULL)


def _words_of(argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.split()


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_suspended(pid):
    return psutil.Process(int(pid)).status() == psutil.STATUS_STOPPED


async def eventually_async(condition):
    import anyio

    with anyio.fail_after(GENEROUS):
        while not (value := condition()):
            await anyio.sleep(0.005)
    return value


def written(path):
    """The file's words, once it has a whole line."""
    text = path.read_text() if path.exists() else ""
    return text.split() if text.endswith("\n") else None


@contextmanager
def in_time():
    began = time.monotonic()
    yield
    assert time.monotonic() - began < GENEROUS


@contextmanager
def disk_full_at(size):
    """No file can grow past that size, for us or our children. A real disk would need root."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def on_loop(name, main):
    if name == "trio":
        import trio

        return trio.run(main)
    if name == "uvloop":
        from uvloop import new_event_loop as factory
    else:
        factory = asyncio.SelectorEventLoop if name == "selector" else None
    with asyncio.Runner(loop_factory=factory) as runner:
        return runner.run(main())


def imports_for(code):
    """Only those that it names, since imports are most of what a second interpreter costs."""
    words = set(re.findall(r"\w+", code))
    names = sorted(words & set(cuprum.__all__) | {"run_sync"})
    lines = [f"from cuprum import {', '.join(names)}", *["import asyncio"] * ("asyncio" in words)]
    lines += ["sys.modules['cuprum._host.threads'].LONGEST_WAIT = 3600"] * NO_WAKE_UP
    lines += ["import cuprum.unittests.in_program"] * NO_EARLY_ENDING
    return "\n".join([*lines, ""])


def host_argv(code, *args):
    """A second interpreter that uses cuprum, for what would harm this one."""
    prelude = "import os, signal, sys, time\n" + imports_for(code)
    return [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]


def run_host(code, *args):
    return _words_of(host_argv(code, *args))


@contextmanager
def started(argv, **options):
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_own(pid):
    """Clean up a daemon that the test started on purpose."""
    os.kill(int(pid), 9)
    eventually(lambda: not alive(pid))


# Either entry point, for code in a second interpreter.
HOST_CALLS = {
    "blocking": "call = run_sync\n",
    "async": "call = lambda *a, **k: asyncio.run(run(*a, **k))\n",
}


def thread_count():
    """The system's own count, since ``threading`` does not know of the supervisor."""
    return psutil.Process().num_threads()
