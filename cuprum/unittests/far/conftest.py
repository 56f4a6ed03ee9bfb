import pytest

from cuprum import Via
from cuprum.unittests.far.sides import Sshd, with_shell


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    return Sshd(tmp_path_factory.mktemp("sshd"))


@pytest.fixture
def ssh(sshd):
    return sshd.via()


@pytest.fixture
def prefix():
    return Via(["env"])


@pytest.fixture(scope="session", params=["ssh", "dash", "bash", "busybox"])
def via(request, tmp_path_factory):
    """A real sshd, and a local prefix with each shell."""
    if request.param == "ssh":
        return request.getfixturevalue("sshd").via()
    return with_shell(tmp_path_factory.mktemp("bin"), request.param)
