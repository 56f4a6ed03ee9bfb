"""Run the Windows tests under Wine. Needs wine and micromamba on PATH, and uv.

Usage: python tools/under_wine.py WORK_DIRECTORY [PYTEST_ARGUMENT ...]
"""

import os
import subprocess
import sys
from pathlib import Path

work, root = Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[1]
python, venv = work / "python", work / "venv"
env = os.environ | {"WINEPREFIX": str(work / "prefix"), "WINEDEBUG": "-all"}
env["PYTHONPATH"] = f"Z:{root}"


def call(*argv):
    """Through pipes, since Python under Wine cannot use every kind of Unix stream."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, env=env, cwd=root, **pipes) as process:
        sys.stdout.buffer.writelines(process.stdout)
    if process.returncode:
        sys.exit(process.returncode)


if not python.exists():
    windows = ["--platform", "win-64", "-c", "conda-forge"]
    call("micromamba", "create", "-q", "-y", "-p", python, *windows, "python=3.12")
    call("wineboot", "-i")
    call("wine", "winecfg", "-v", "win10")
if not venv.exists():
    # As under tox, the tests run in a virtual environment, whose python.exe is only a launcher.
    call("wine", python / "python.exe", "-m", "venv", "--without-pip", f"Z:{venv}")
    needed = ["anyio", "gevent", "psutil", "pytest", "pytest-asyncio", "pytest-timeout"]
    windows = ["--python-platform", "windows", "--python-version", "3.12"]
    call("uv", "pip", "install", "-q", *windows, "--target", venv / "Lib/site-packages", *needed)

tests = [f"cuprum/unittests/system/{name}.py" for name in ("test_conformance", "on_windows")]
pytest = ["wine", venv / "Scripts/python.exe", "-m", "pytest", "-p", "no:cacheprovider"]
call(*pytest, *tests, *sys.argv[2:])
