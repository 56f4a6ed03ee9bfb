"""The programs of ``test_green_threads``. Each prints the names of the checks that have passed."""

import importlib
import os
import subprocess

# ``start`` is loaded on first use, and a patch that comes after our import is to come after that.
from cuprum import PIPE, cmd, run_sync, shell, start

from .before_import import patch_with_eventlet, patch_with_gevent
from .tools import DAEMON, GENEROUS, alive, eventually, timed_out

PATCHES = {"gevent": patch_with_gevent, "eventlet": patch_with_eventlet}


def check(library, names):
    checks = Checks(library)
    for name in names:
        getattr(checks, name)()
        print(name, flush=True)


def patch_and_check(library, names):
    PATCHES[library]()
    check(library, names)


def run_then_patch_and_check(library, names):
    run_sync(["true"])
    patch_and_check(library, names)


def use_subprocess_and_check(library, names):
    subprocess.run(["true"], check=True)
    check(library, names)


class Checks:
    def __init__(self, library):
        self.library = library
        self.spawn = importlib.import_module(library).spawn

    def result_of(self, greenlet):
        return greenlet.get() if self.library == "gevent" else greenlet.wait()

    def exit_codes(self):
        def exit_code(n):
            return run_sync(shell(f"exit {n}"), check=False, timeout=GENEROUS).returncode

        codes = [exit_code(n) for n in range(5)]
        assert codes == [*range(5)], codes
        greenlets = [self.spawn(exit_code, n) for n in range(10)]
        codes = [*map(self.result_of, greenlets)]
        assert codes == [*range(10)], codes

    def pty(self):
        result = run_sync(shell("test -t 1 && echo yes"), pty=True, timeout=GENEROUS)
        assert result.stdout.split() == ["yes"], result

    def pipeline(self):
        result = run_sync(cmd("cat") | cmd("wc", "-c"), input=b"x" * 300_000, timeout=GENEROUS)
        assert int(result.stdout) == 300_000, result

    def timeout(self):
        assert not alive(timed_out(run_sync, DAEMON + "; sleep 30").stdout)

    def others_run_meanwhile(self):
        # The child can end only if another greenlet runs while this one waits for it.
        theirs, ours = os.pipe()
        lines = []

        def answer():
            eventually(lambda: lines)
            os.write(ours, b"answer\n")

        other = self.spawn(answer)
        run_sync(shell("echo up; head -n 1"), stdin=theirs, on_line=lines.append, timeout=GENEROUS)
        self.result_of(other)
        assert lines == ["up", "answer"], lines

    def live_lines(self):
        with start(["cat"], stdin=PIPE, timeout=GENEROUS) as process:
            reader = self.spawn(list, process.lines())
            for word in "abc":
                process.send_sync(word + "\n")
            process.close_stdin()
            lines = self.result_of(reader)
            assert lines == [*"abc"], lines
            assert process.wait_sync().returncode == 0

    def live_callback(self):
        lines = []
        with start(shell("echo up; sleep 30"), on_line=lines.append):
            assert eventually(lambda: lines) == ["up"], lines
