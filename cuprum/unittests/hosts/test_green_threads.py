"""gevent or eventlet has replaced the host's threads, locks, selectors and subprocess."""

from importlib.util import find_spec

import pytest

from cuprum.unittests.hosts.programs import green_threads as programs
from cuprum.unittests.hosts.second_interpreter import run_function

CHECKS = [
    "exit_codes",
    "pty",
    "pipeline",
    "timeout",
    "others_run_meanwhile",
    "live_lines",
    "live_callback",
]


@pytest.fixture(params=programs.PATCHES)
def library(request):
    # Importing it here would change this interpreter too.
    if find_spec(request.param) is None:
        pytest.skip(f"needs {request.param}")
    return request.param


def test_patched_before_our_import(library):
    patch = programs.PATCHES[library]
    assert run_function(programs.check, library, CHECKS, before_import=patch) == CHECKS


def test_patched_after_our_import(library):
    assert run_function(programs.patch_and_check, library, CHECKS) == CHECKS


def test_patched_after_a_first_run(library):
    assert run_function(programs.run_then_patch_and_check, library, CHECKS) == CHECKS


def test_after_the_patched_subprocess_has_been_used(library):
    """From then on, gevent's event loop reaps every child of the host that it can."""
    patch = programs.PATCHES[library]
    passed = run_function(programs.use_subprocess_and_check, library, CHECKS, before_import=patch)
    assert passed == CHECKS
