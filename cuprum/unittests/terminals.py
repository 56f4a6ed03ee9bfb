"""A program, or an interactive bash, on a real pseudo-terminal."""

import fcntl
import os
import re
import select
import subprocess
import termios
from contextlib import contextmanager

from cuprum.unittests.support import GENEROUS


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.screen = descriptor, ""

    def expect(self, text):
        self._search(re.escape(text))

    def value_of(self, name):
        """What a program has printed as ``name=value.``"""
        return self._search(rf"{name}=(\w+)\.")[1]

    def _search(self, pattern):
        while not (found := re.search(pattern, self.screen)):
            assert select.select([self.descriptor], [], [], GENEROUS)[0], self.screen
            self.screen += os.read(self.descriptor, 4096).decode()
        return found

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def echoes(self):
        return bool(termios.tcgetattr(self.descriptor)[3] & termios.ECHO)


@contextmanager
def on_a_new_terminal(argv, **options):
    ours, theirs = os.openpty()
    with subprocess.Popen(
        argv,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        **options,
    ) as process:
        try:
            yield Terminal(ours), process
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@contextmanager
def in_a_shell(line):
    """For what needs job control."""
    argv = ["bash", "--norc", "--noediting", "+o", "history", "-i"]
    with on_a_new_terminal(argv, env={**os.environ, "LINE": line, "LC_ALL": "C"}) as (terminal, _):
        terminal.type('eval "$LINE"\n')
        yield terminal
