"""With the default SIGPIPE, sends to a child that has closed its input, "here" or on "macOS"."""

import fcntl
import os
import signal
import sys
import time
import types

from cuprum import PIPE, shell, start
from cuprum._system.posix import pipes
from cuprum.unittests.in_program import prepare

prepare()


def imitate_macos_before_python_3_13():
    def control(end, command, value=0, real=fcntl.fcntl):
        return spared.add(end) if (command, value) == (73, 1) else real(end, command, value)

    def write(end, data, real=os.write):
        try:
            return real(end, data)
        except BrokenPipeError:
            if end not in spared:
                os.kill(os.getpid(), signal.SIGPIPE)
                time.sleep(5)
            raise

    spared = set()
    vars(fcntl).pop("F_SETNOSIGPIPE", None)
    fcntl.fcntl, pipes.native.os.write = control, write
    pipes.sys = types.SimpleNamespace(platform="darwin")


if sys.argv[1] == "macOS":
    imitate_macos_before_python_3_13()
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
with start(shell("exec <&-; echo deaf; sleep 30"), stdin=PIPE) as process:
    process.expect_sync("deaf", timeout=30)
    try:
        while True:
            process.send_sync("x")
    except BrokenPipeError:
        print("refused")
