"""Run the conformance suite on Python for aarch64. Needs qemu-aarch64-static, micromamba and uv.

Usage: python tools/under_qemu.py WORK_DIRECTORY [PYTEST_ARGUMENT ...]
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

VERSION, GLIBC = "3.12", "2.34"

work, root = Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[1]
python, packages = work / "python", work / "packages"
env = os.environ | {
    "CONDA_OVERRIDE_GLIBC": GLIBC,
    "QEMU_LD_PREFIX": str(python / "aarch64-conda-linux-gnu" / "sysroot"),
    "PYTHONPATH": f"{packages}:{root}",
}


def call(*argv):
    subprocess.run(argv, env=env, check=True, stdin=subprocess.DEVNULL)


if not packages.exists():
    arm = ["--platform", "linux-aarch64", "--override-channels", "-c", "conda-forge"]
    needed = [f"python={VERSION}", f"sysroot_linux-aarch64={GLIBC}"]
    call("micromamba", "create", "-q", "-y", "-p", python, *arm, *needed)
    needed = ["anyio", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "trio", "uvloop"]
    platform = f"aarch64-manylinux_{GLIBC.replace('.', '_')}"
    arm = ["--python-platform", platform, "--python-version", VERSION]
    call("uv", "pip", "install", "-q", *arm, "--target", packages, *needed)

# The kernel cannot run the interpreter by itself, and the tests start it again and again. So this
# script stands for it: Python takes ``sys.executable`` from the name that ``-0`` gives it.
wrapper = python / "bin" / "python-emulated"  # The watcher looks for a name that starts so.
interpreter = shlex.quote(str(python / "bin" / f"python{VERSION}"))
wrapper.write_text(f'#!/bin/sh\nexec qemu-aarch64-static -0 "$0" {interpreter} "$@"\n')
wrapper.chmod(0o755)

call(wrapper, "-c", "import platform; assert platform.machine() == 'aarch64'")
tests = [f"cuprum/unittests/system/{name}.py" for name in ("test_conformance", "test_programs")]
argv = [wrapper, "-m", "pytest", "-p", "no:cacheprovider", *tests, *sys.argv[2:]]
sys.exit(subprocess.run(argv, env=env, cwd=root).returncode)
