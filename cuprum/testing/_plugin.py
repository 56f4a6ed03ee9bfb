"""The pytest plugin. Both fixtures are opt-in."""

from collections.abc import Iterator

import pytest

from cuprum.testing._world import World, simulate


@pytest.fixture
def cuprum_world() -> Iterator[World]:
    """A simulated world, to which every run in the test goes."""
    with simulate() as world:
        yield world


@pytest.fixture
def cuprum_no_leaks() -> Iterator[None]:
    """Fails a test that leaves a process, a zombie, a descriptor or a thread."""
    from cuprum.testing._leaks import no_leaks

    with no_leaks():
        yield
