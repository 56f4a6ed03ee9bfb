"""What ``via`` costs beside the bare ssh client and fabric, with an sshd of our own on a pipe."""

import getpass
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.rounds import expect, median_ratio, peak_memory, race
from cuprum import DEVNULL, cmd, run_many_sync, run_sync, shell_session
from cuprum.unittests.remote.sides import Sshd

SIZE = int(os.environ.get("CUPRUM_REMOTE_BYTES", 1 << 30))
ZEROS = ["head", "-c", str(SIZE), "/dev/zero"]
STEPS = 20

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


def twenty_steps(round_trip, rounds=9):
    """Short steps in turn, on connections that are already open. The delay is in the proxy."""
    import fabric
    import paramiko

    def steps(run):
        for number in range(STEPS):
            expect(run(f"echo {number}").stdout, f"{number}\n")

    with tempfile.TemporaryDirectory() as folder:
        sshd = Sshd(Path(folder))
        delay = [sys.executable, str(Path(__file__).with_name("delay.py")), str(round_trip)]
        proxy = shlex.join([*(delay if round_trip else []), *sshd.server])
        key = {"key_filename": f"{folder}/user", "look_for_keys": False, "allow_agent": False}
        peer = fabric.Connection(
            "remote",
            getpass.getuser(),
            config=fabric.Config(lazy=True, overrides={"load_ssh_configs": False}),
            connect_kwargs={**key, "sock": paramiko.ProxyCommand(proxy)},
        )
        via = sshd.via(f"-oProxyCommand={proxy}")
        with peer, via.connect() as web, shell_session(via=via) as session:
            contenders = {
                "step": partial(steps, lambda line: run_sync(line.split(), via=web, timeout=60)),
                "script": partial(steps, partial(session.run_sync, timeout=60)),
                "fabric": partial(steps, partial(peer.run, hide=True, in_stream=False, timeout=60)),
            }
            times = race(contenders, rounds)
    each = {name: statistics.median(seconds) * 1000 / STEPS for name, seconds in times.items()}
    return {
        **{f"{name}, ms": round(figure, 1) for name, figure in each.items()},
        "ratio": round(median_ratio(times["step"], times["fabric"]), 2),
        "script over step, ms": round(each["script"] - each["step"], 1),
    }


def memory():
    """The host's peak in MB, while that many bytes go to the remote side and come back."""
    pipeline = "cmd('head', '-c', %d, '/dev/zero') | cmd('cat', via=Via(['env']))"
    code = f"run_sync({pipeline}, stdout=DEVNULL)"
    return {size: round(peak_memory(code % size) / 1e6) for size in (1, SIZE // 8, SIZE)}


BENCHMARKS = {
    "via-short": partial(compare, short_command, 15),
    "via-short-quick-handshake": partial(compare, short_command, 15, QUICK_HANDSHAKE),
    "via-steps": partial(twenty_steps, 0),
    "via-steps-30ms": partial(twenty_steps, 0.03),
    "via-output": partial(compare, output, 3),
    "via-input": partial(compare, input_, 3),
    "via-batch": partial(compare, fifty_at_once, 3),
    "via-memory": memory,
}
