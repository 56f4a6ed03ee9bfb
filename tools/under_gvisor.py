"""Run the conformance, session and ``settle`` tests under gVisor. Needs ``runsc``, and root.

Usage: python tools/under_gvisor.py [PYTEST_ARGUMENT ...]

The sandbox has no network but its own loopback. It sees this machine's files, and whatever it
writes is thrown away.
"""

import subprocess
import sys
from pathlib import Path

SANDBOX = ["runsc", "--network=none", "do"]
TESTS = [
    "system/test_conformance.py",
    "session",
    "live/test_settle.py",
    "run/test_jobs_in_own_groups.py",
]

try:
    subprocess.run([*SANDBOX, "true"], check=True, capture_output=True, text=True, timeout=60)
except (OSError, subprocess.SubprocessError) as error:
    print(f"SKIPPED: runsc cannot start here: {getattr(error, 'stderr', None) or error}")
    sys.exit(0)

tests = [f"cuprum/unittests/{name}" for name in TESTS]
# The first process of the sandbox has to reap orphans, which a shell does and pytest does not.
init = ["sh", "-c", '"$@"; exit', "sh"]
argv = [*SANDBOX, *init, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests]
root = Path(__file__).resolve().parents[1]
sys.exit(subprocess.run([*argv, *sys.argv[1:]], cwd=root, stdin=subprocess.DEVNULL).returncode)
