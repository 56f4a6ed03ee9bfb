"""Install a wheel, an sdist and a git URL, each afresh and outside the checkout, and use them."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

root = Path(__file__).resolve().parents[1]
with tempfile.TemporaryDirectory() as name:
    work = Path(name)

    def call(*argv):
        done = subprocess.run(argv, cwd=work, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{argv} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    call(sys.executable, "-m", "build", "--outdir", work, root)
    (wheel,), (sdist,) = work.glob("*.whl"), work.glob("*.tar.gz")
    files = zipfile.ZipFile(wheel).namelist()
    assert {"cuprum/py.typed", "_cuprum_pytest.py"} <= set(files)
    shell_files = [*root.glob("cuprum/_*/**/*.sh"), *root.glob("cuprum/_*/**/*.bash")]
    assert {file.relative_to(root).as_posix() for file in shell_files} <= set(files)
    assert not any("unittests" in file for file in files)
    shutil.copy(root / "docs/examples/quickstart.py", work)
    shutil.copy(root / "tools/users_script.py", work)

    for kind, source in (("sdist", sdist), ("git", f"git+{root.as_uri()}"), ("wheel", wheel)):
        call(sys.executable, "-m", "venv", kind)
        programs = work / kind / "bin"
        call(programs / "pip", "install", source)
        assert "survivors: []" in call(programs / "python", "quickstart.py", root / "docs")
        assert call(programs / "cuprum", "--timeout", "1m", "--", "echo", "hi") == "hi\n"
        print(f"{kind}: installs and runs")

    call(programs / "pip", "install", f"{wheel}[hypothesis,otel]", "mypy", "pyright[nodejs]")
    print(call(programs / "mypy", "--strict", "users_script.py"), end="")
    print(
        call(programs / "pyright", "--pythonpath", programs / "python", "users_script.py"), end=""
    )
