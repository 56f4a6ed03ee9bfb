from functools import cache

import pytest

from cuprum import Via
from cuprum.unittests.remote.sides import Sshd, with_shell


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    return Sshd(tmp_path_factory.mktemp("sshd"))


@pytest.fixture
def ssh(sshd):
    return sshd.via()


@pytest.fixture
def prefix():
    return Via(["env"])


@pytest.fixture(scope="session")
def prefix_with(tmp_path_factory):
    return cache(lambda shell: with_shell(tmp_path_factory.mktemp("bin"), shell))


@pytest.fixture(params=["ssh", "bash", "busybox", pytest.param("dash", marks=pytest.mark.slow)])
def via(request, prefix_with):
    """A real sshd, and a local prefix with each shell. On Debian, ssh has tried dash already."""
    return request.getfixturevalue("ssh") if request.param == "ssh" else prefix_with(request.param)
