"""The host runs short of threads, memory or rights, or a run gives it a lot to hold."""

import os
import shutil
from pathlib import Path

import pytest

import cuprum
from cuprum.unittests.hosts.programs import scarcity as programs
from cuprum.unittests.hosts.second_interpreter import permitted, run_function
from cuprum.unittests.support import linux_only

pytestmark = pytest.mark.permissions


@pytest.fixture
def limited_user():
    """The limit on processes does not bind root, who becomes a user with access to all files."""
    if os.geteuid():
        return ()
    identity = [f"--reuid={programs.NOBODY}", f"--regid={programs.NOBODY}", "--clear-groups"]
    return permitted(
        "setpriv", *identity, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    )


@linux_only
@pytest.mark.parametrize("refused", ["thread", "fork"])
def test_a_timeout_holds_at_the_limit_on_processes(way, refused, limited_user, tmp_path):
    args = [way, tmp_path / "out", refused]
    assert run_function(programs.time_out_at_the_limit, *args, under=limited_user) == ["False"] * 2
    assert list(tmp_path.iterdir()) == []


@linux_only
@pytest.mark.parametrize("refused", ["thread", "fork"])
def test_a_file_is_committed_at_the_limit_on_processes(way, refused, limited_user, tmp_path):
    args = [way, tmp_path / "out", refused]
    assert run_function(programs.commit_at_the_limit, *args, under=limited_user) == ["True"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "new\n"}


@linux_only
def test_a_timeout_holds_once_the_library_can_no_longer_be_read(way, tmp_path):
    # The library's files are a copy, which an ordinary user can lock away too.
    private, tests = tmp_path / "private", shutil.ignore_patterns("unittests")
    shutil.copytree(Path(cuprum.__file__).parent, private / "cuprum", ignore=tests)
    try:
        words = run_function(programs.lock_the_library_away_and_time_out, way, cwd=private)
        assert words == ["False"]
    finally:
        private.chmod(0o700)


def test_a_timeout_does_not_decode_the_output_unasked(way):
    """Decoding holds the GIL, so it would delay this error and the signals of every other run.

    Random bytes take four times their size as text, so the memory used shows whether it happened.
    """
    assert run_function(programs.measure_the_memory_of_a_timeout, way) == ["True"]


@linux_only
def test_capture_that_runs_out_of_memory_says_so_and_keeps_the_output(way):
    assert run_function(programs.capture_more_than_fits_in_memory, way) == ["True"] * 4 + ["False"]
