"""What ``via`` costs beside the bare ssh client, against an sshd of our own on a pipe."""

import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.rounds import expect, median_ratio, peak_memory, race
from cuprum import DEVNULL, cmd, run_many_sync, run_sync
from cuprum.unittests.remote.sides import Sshd

SIZE = int(os.environ.get("CUPRUM_REMOTE_BYTES", 1 << 30))
ZEROS = ["head", "-c", str(SIZE), "/dev/zero"]

USUAL_HANDSHAKE = "-oKexAlgorithms=+curve25519-sha256"  # The plus keeps ssh's own default first.
QUICK_HANDSHAKE = "-oKexAlgorithms=curve25519-sha256"


def short_command(via):
    return {
        "via": lambda: expect(run_sync(["echo", "hi"], via=via).stdout, "hi\n"),
        "bare": lambda: expect(subprocess.check_output([*via.prefix, "echo hi"]), b"hi\n"),
    }


def output(via):
    def counted(producer):
        expect(int(run_sync(producer | cmd("wc", "-c")).stdout), SIZE)

    return {
        "via": partial(counted, cmd(*ZEROS, via=via)),
        "bare": partial(counted, cmd(*via.prefix, *ZEROS)),
    }


def input_(via):
    def counted(consumer):
        expect(int(run_sync(cmd(*ZEROS) | consumer).stdout), SIZE)

    return {
        "via": partial(counted, cmd("wc", "-c", via=via)),
        "bare": partial(counted, cmd(*via.prefix, "wc -c")),
    }


def fifty_at_once(via):
    def batch(command):
        expect(run_many_sync([command] * 50, limit=50, stdout=DEVNULL).ok, True)

    return {
        "via": partial(batch, cmd("true", via=via)),
        "bare": partial(batch, cmd(*via.prefix, "true")),
    }


def compare(workload, rounds, option=USUAL_HANDSHAKE):
    with tempfile.TemporaryDirectory() as folder:
        times = race(workload(Sshd(Path(folder)).via(option)), rounds)
    seconds = {f"{name}, s": round(statistics.median(each), 3) for name, each in times.items()}
    return {**seconds, "ratio": round(median_ratio(times["via"], times["bare"]), 2)}


def memory():
    """The host's peak in MB, while that many bytes go to the remote side and come back."""
    pipeline = "cmd('head', '-c', %d, '/dev/zero') | cmd('cat', via=Via(['env']))"
    code = f"run_sync({pipeline}, stdout=DEVNULL)"
    return {size: round(peak_memory(code % size) / 1e6) for size in (1, SIZE // 8, SIZE)}


BENCHMARKS = {
    "via-short": partial(compare, short_command, 15),
    "via-short-quick-handshake": partial(compare, short_command, 15, QUICK_HANDSHAKE),
    "via-output": partial(compare, output, 3),
    "via-input": partial(compare, input_, 3),
    "via-batch": partial(compare, fifty_at_once, 3),
    "via-memory": memory,
}
