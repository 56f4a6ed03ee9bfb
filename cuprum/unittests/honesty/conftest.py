import sys

import pytest

from cuprum import scope
from cuprum.unittests.remote.conftest import sshd  # noqa: F401


@pytest.fixture(params=["here", "over ssh"])
def via(request, tmp_path):
    """None, or a real sshd. Either way, commands start in the test's own directory."""
    if request.param != "here" and sys.platform != "linux":
        pytest.skip("the scripts need setsid and /proc, and an ssh session has no stand-ins")
    with scope(cwd=tmp_path):
        yield None if request.param == "here" else request.getfixturevalue("sshd").via()


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
