"""Run the benchmarks: all of them, or those named."""

import argparse
import json
import resource
import subprocess
import sys
from functools import partial

from benchmarks import (
    atomic,
    conversation,
    durable,
    lateness,
    limits,
    load,
    masking,
    remote,
    rounds,
    scale,
    settling,
    speed,
)

BENCHMARKS = {name: partial(speed.measure, name) for name in speed.WORKLOADS} | {
    "calls": speed.python_calls,
    "pty": speed.pty_from_a_large_program,
    **conversation.BENCHMARKS,
    "durable": durable.measure,
    "atomic": atomic.measure,
    "masking": masking.measure,
    **settling.BENCHMARKS,
    **limits.BENCHMARKS,
    **remote.BENCHMARKS,
    **load.BENCHMARKS,
    "once-a-second": scale.once_a_second,
    "lateness": lateness.measure,
    "growth": scale.growth,
    "soak": scale.soak,
    "batch": scale.batch,
    "simulator": scale.simulator,
    "every-fault": scale.faults,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
parser.add_argument("--chart", metavar="FILE", help="draw the comparisons with peers, as SVG")
parser.add_argument("--rounds", type=int, default=99, help="the most rounds of each comparison")
parser.add_argument("--here", action="store_true", help="run one in this interpreter")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
rounds.most_rounds = options.rounds
if options.here:
    print(json.dumps(BENCHMARKS[options.names[0]]()))
    sys.exit()
results = {}
for name in options.names or BENCHMARKS:
    # In a new interpreter each, since the size of the host changes what some of them measure. It
    # is no worker of multiprocessing, where each run starts a watcher of its own.
    argv = [sys.executable, "-m", "benchmarks", "--here", name, f"--rounds={options.rounds}"]
    results[name] = json.loads(subprocess.check_output(argv).splitlines()[-1])
    print(f"{name}: {json.dumps(results[name])}", flush=True)
if options.chart:
    from benchmarks.chart import draw

    draw([row for row in results.values() if "against" in row], options.chart)
