"""Hands a shell script over to the person at its terminal, twice."""

import signal

from cuprum import Secret, start
from cuprum.unittests.in_program import prepare

prepare()


def fail(*_):
    raise RuntimeError("boom")


signal.signal(signal.SIGUSR1, fail)
child = """
    trap 'echo interrupted' INT; trap 'echo "size=$(stty size | tr " " x)."' WINCH
    echo "early $1"
    for n in $(seq 30); do read -t 2 x && { [ "$x" = end ] && exit 3; echo "got $x"; }; done
"""
with start(["bash", "-c", child, "bash", Secret("hunter2")], pty=True, check=False) as process:
    process.ready_sync(line="early", timeout=50)
    for number in range(2):
        try:
            result = process.interact()
            print(f"back{number}={result and result.returncode}.")
        except RuntimeError as error:
            print(f"back{number}={error}.")
        input()
