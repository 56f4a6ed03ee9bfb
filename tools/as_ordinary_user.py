"""As root, run some tests again as ``nobody``, since root may signal and inspect every process.

They are those with the mark ``permissions``.

Usage: python tools/as_ordinary_user.py PYTEST_ARGUMENT ...
"""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

if os.geteuid() != 0:
    print("Not root, so the tests have run as an ordinary user already.")
    sys.exit()

nobody = pwd.getpwnam("nobody")
root, base = Path(__file__).resolve().parents[1], Path(sys.base_prefix)
with tempfile.TemporaryDirectory() as name:
    # The checkout, its packages and Python itself may all lie where only root can read.
    home = Path(name)
    shutil.copytree(sysconfig.get_path("purelib"), home / "packages")
    shutil.copytree(root / "cuprum", home / "cuprum")
    for file in ("pyproject.toml", "_cuprum_pytest.py"):
        shutil.copy(root / file, home)
    python = Path(sys.executable).resolve()
    env = {
        "PATH": os.defpath,
        "HOME": name,
        "LANG": "C.UTF-8",
        "PYTHONPATH": f"{home}:{home}/packages",
    }
    if not all(folder.stat().st_mode & 1 for folder in python.parents):
        bulky = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
        shutil.copytree(base / "lib", home / "python/lib", symlinks=True, ignore=bulky)
        (home / "python/bin").mkdir()
        python = shutil.copy(python, home / "python/bin")
        env["LD_LIBRARY_PATH"] = str(home / "python/lib")
    subprocess.run(["chown", "-R", f"{nobody.pw_uid}:{nobody.pw_gid}", home], check=True)
    identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    # Collecting the other files would take longer than these tests do.
    files = [f for f in home.glob("cuprum/**/test_*.py") if b"mark.permissions" in f.read_bytes()]
    chosen = ["-m", "permissions and not slow", *sorted(files)]
    argv = [python, "-m", "pytest", "--basetemp", home / "tmp", *sys.argv[1:], *chosen]
    code = subprocess.run(argv, cwd=home, env=env, **identity).returncode
sys.exit(code)
