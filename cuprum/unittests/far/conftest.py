from functools import cache

import pytest

from cuprum import Via
from cuprum.unittests.far.sides import Sshd, with_shell

SHELLS = ["dash", "bash", "busybox"]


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


@pytest.fixture(params=SHELLS)
def each_shell(request, prefix_with):
    """A local prefix with each shell, for what the far script does whatever carries it."""
    return prefix_with(request.param)


@pytest.fixture(params=["ssh", *SHELLS])
def via(request, prefix_with):
    """A real sshd too, for what passes through the client."""
    return request.getfixturevalue("ssh") if request.param == "ssh" else prefix_with(request.param)
