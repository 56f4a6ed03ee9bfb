"""Run the Windows tests under Wine. Needs wine and micromamba on PATH, and uv.

Usage: python tools/under_wine.py WORK_DIRECTORY [PYTEST_ARGUMENT ...]
"""

import os
import subprocess
import sys
from pathlib import Path

work, root = Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[1]
python, packages = work / "python", work / "packages"
env = os.environ | {
    "WINEPREFIX": str(work / "prefix"),
    "WINEDEBUG": "-all",
    "PYTHONPATH": f"Z:{packages};Z:{root}",
}


def call(*argv):
    subprocess.run(argv, env=env, check=True, stdin=subprocess.DEVNULL)


if not packages.exists():
    windows = ["--platform", "win-64", "-c", "conda-forge"]
    call("micromamba", "create", "-q", "-y", "-p", python, *windows, "python=3.12")
    call("wineboot", "-i")
    call("wine", "winecfg", "-v", "win10")
    needed = ["anyio", "psutil", "pytest", "pytest-asyncio", "pytest-timeout"]
    windows = ["--python-platform", "windows", "--python-version", "3.12"]
    call("uv", "pip", "install", "-q", *windows, "--target", packages, *needed)

tests = [f"cuprum/unittests/system/{name}.py" for name in ("test_conformance", "on_windows")]
argv = ["wine", python / "python.exe", "-m", "pytest", "-p", "no:cacheprovider", *tests]
# Through pipes, since Python under Wine cannot use every kind of Unix stream.
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
with subprocess.Popen([*argv, *sys.argv[2:]], env=env, cwd=root, **pipes) as pytest:
    sys.stdout.buffer.writelines(pytest.stdout)
sys.exit(pytest.returncode)
