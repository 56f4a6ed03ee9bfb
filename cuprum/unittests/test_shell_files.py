"""The shell code that cuprum ships in files passes shellcheck, and is there when it is needed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cuprum
from cuprum.unittests.support import GENEROUS, linux_only

PACKAGE = Path(cuprum.__file__).parent
SHELL_FILES = sorted([*PACKAGE.glob("_*/**/*.sh"), *PACKAGE.glob("_*/**/*.bash")])


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_finds_nothing():
    checked = subprocess.run(["shellcheck", *SHELL_FILES], capture_output=True, text=True)
    assert (checked.returncode, checked.stdout) == (0, "")


@pytest.fixture
def copy(tmp_path):
    """A folder that holds a copy of the package."""
    ignored = shutil.ignore_patterns("unittests")
    return shutil.copytree(PACKAGE, tmp_path / "copy/cuprum", ignore=ignored).parent


def output_of(code, place):
    """Run a line of Python that imports cuprum from ``place``."""
    start = "import sys; sys.path.insert(0, sys.argv[1]); import cuprum"
    check = "assert cuprum.__file__.startswith(sys.argv[1])"
    argv = [sys.executable, "-c", f"{start}; {check}\n{code}", place]
    return subprocess.check_output(argv, text=True, timeout=GENEROUS)


@linux_only
@pytest.mark.parametrize("via", ["None", "cuprum.Via(['env'])"])
def test_a_session_runs_from_a_zip_file(copy, via):
    archive = shutil.make_archive(copy, "zip", copy)
    code = f"with cuprum.shell_session(via={via}) as sh: print(sh.run_sync('echo hi').stdout)"
    assert output_of(code, archive) == "hi\n\n"


@linux_only
def test_an_open_session_needs_no_shell_file_on_disk(copy):
    script = f"find {copy} -name '*sh' -type f -delete", "trap : USR1; true &", "wait $!; echo $?"
    code = f"with cuprum.shell_session() as sh: print([sh.run_sync(s).stdout for s in {script}])"
    assert output_of(code, copy) == "['', '', '0\\n']\n"


@linux_only
def test_a_bundle_that_has_only_python_files_still_runs_commands(copy):
    for file in SHELL_FILES:
        (copy / "cuprum" / file.relative_to(PACKAGE)).unlink()
    archive = shutil.make_archive(copy, "zip", copy)
    code = "print(cuprum.run_sync(cuprum.shell('echo hi | cat')).stdout)"
    assert output_of(code, archive) == "hi\n\n"
