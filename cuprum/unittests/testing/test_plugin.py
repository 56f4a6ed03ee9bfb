"""The pytest plugin is loaded by every pytest in the environment, whether or not it is wanted."""

import os
import subprocess
import sys


def pytest_passes(directory, test, before=""):
    (directory / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    (directory / "test_it.py").write_text(test)
    code = f"{before}\nimport pytest\nraise SystemExit(pytest.main(['-p', 'cuprum', '-Werror']))"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


def test_nothing_of_ours_is_imported_until_a_fixture_is_used(tmp_path):
    test = """
import sys
def test(request):
    assert not {"cuprum", "psutil"} & sys.modules.keys()
    assert request.getfixturevalue("cuprum_subprocess").now == 0
"""
    pytest_passes(tmp_path, test)


def test_the_tests_run_if_we_were_imported_first(tmp_path):
    test = "def test(cuprum_world): assert cuprum_world.now == 0"
    pytest_passes(tmp_path, test, before="import cuprum.subprocess, cuprum.testing")
