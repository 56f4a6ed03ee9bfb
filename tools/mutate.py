"""Mutate cuprum/_core, list the survivors, and fail unless at least 95% of the mutants die."""

import os
import shutil
import subprocess
import sys
from collections import Counter

# mutmut signals each worker's pid when its time is up, even if the worker ended long before. In a
# pid namespace of its own, that cannot hit a stranger who has been given the pid since.
CONFINED = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
if os.geteuid():
    CONFINED.append("--map-root-user")

shutil.rmtree("mutants", ignore_errors=True)
subprocess.run([*CONFINED, "mutmut", "run"], check=True, stdout=subprocess.DEVNULL)
report = subprocess.check_output(["mutmut", "results", "--all", "true"], text=True)
fates = dict(line.strip().split(": ") for line in report.splitlines() if ": " in line)
dead = sum(fate in ("killed", "timeout") for fate in fates.values())
for mutant, fate in fates.items():
    if fate != "killed":
        print(f"{fate}: mutmut show {mutant}")
print(f"{dead} of {len(fates)} mutants died: {dict(Counter(fates.values()))}")
sys.exit(not fates or dead < 0.95 * len(fates))
