"""cuprum's pytest plugin. Its fixtures are all opt-in.

Pytest loads this plugin wherever cuprum is installed, whether or not the tests use cuprum. So it
lives outside the package, and imports nothing from cuprum until a fixture is used.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from cuprum.testing import World


@pytest.fixture
def cuprum_world() -> Iterator["World"]:
    """A simulated world, to which every run in the test goes."""
    from cuprum.testing import simulate

    with simulate() as world:
        yield world


@pytest.fixture
def cuprum_subprocess(cuprum_world: "World") -> Iterator["World"]:
    """The same world, to which the standard ``subprocess`` module goes as well."""
    from cuprum.testing._standard import serving_subprocess

    with serving_subprocess():
        yield cuprum_world


@pytest.fixture
def cuprum_no_leaks() -> Iterator[None]:
    """Fails a test that leaves a process, a zombie, a descriptor or a thread."""
    from cuprum.testing._leaks import no_leaks

    with no_leaks():
        yield
