"""The pytest plugin. Its fixtures are all opt-in."""

from collections.abc import Iterator

import pytest

from cuprum.testing._standard import serving_subprocess
from cuprum.testing._world import World, simulate


@pytest.fixture
def cuprum_world() -> Iterator[World]:
    """A simulated world, to which every run in the test goes."""
    with simulate() as world:
        yield world


@pytest.fixture
def cuprum_subprocess(cuprum_world: World) -> Iterator[World]:
    """The same world, to which the standard ``subprocess`` module's functions go as well."""
    with serving_subprocess():
        yield cuprum_world


@pytest.fixture
def cuprum_no_leaks() -> Iterator[None]:
    """Fails a test that leaves a process, a zombie, a descriptor or a thread."""
    from cuprum.testing._leaks import no_leaks

    with no_leaks():
        yield
