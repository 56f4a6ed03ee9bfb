from contextlib import nullcontext
from functools import cache

import pytest

from cuprum import Via
from cuprum.unittests.remote.sides import Sshd, with_shell


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    return Sshd(tmp_path_factory.mktemp("sshd"))


@pytest.fixture
def ssh(request, sshd):
    """``on_each_route`` has a test also get a connection that a run has used, and a nested one."""
    route = getattr(request, "param", "new")
    if route == "new":
        yield sshd.via()
        return
    # timeout stays between the two shells, as sudo does.
    via = (
        sshd.via().then(Via(["timeout", "--foreground", "90"])) if route == "nested" else sshd.via()
    )
    with via.connect() as connected:
        yield connected


@pytest.fixture
def prefix():
    return Via(["env"])


@pytest.fixture(scope="session")
def prefix_with(tmp_path_factory):
    return cache(lambda shell: with_shell(tmp_path_factory.mktemp("bin"), shell))


SLOW_SIDES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("dash", "kept bash", "kept busybox")
]


@pytest.fixture(params=["ssh", "bash", "busybox", *SLOW_SIDES])
def via(request, prefix_with):
    """A real sshd, and a local prefix with each shell. On Debian, ssh has tried dash already."""
    name = request.param.removeprefix("kept ")
    via = request.getfixturevalue("ssh") if name == "ssh" else prefix_with(name)
    with nullcontext(via) if name == request.param else via.connect() as chosen:
        yield chosen
