"""Which pages count towards a memory limit."""

import os

import psutil
import pytest

from cuprum import Limits, shell
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.limits.helpers import MB, exceeded, needs_proc
from cuprum.unittests.support import bare_program, python

pytestmark = needs_proc

LIMIT, SIZE = 40 * MB, 80 * MB
READ = """
import mmap, sys, time
file = open(sys.argv[1], "rb")
pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
pages[::4096]
"""
MAPPINGS = [
    "dirty pages of a file",
    "private copies of a file's pages",
    "shared memory",
    "anonymous memory",
]
TREES = pytest.mark.parametrize("script", ['exec "$@"', '"$@"; exit'], ids=["alone", "in a tree"])


@pytest.fixture
def file(tmp_path):
    """It has just been written, so its pages are still dirty in the system's cache."""
    mounts = [m for m in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(m.mountpoint)]
    if max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs":
        pytest.skip("needs temporary files to be on a disk")
    path = tmp_path / "file"
    with path.open("wb") as opened:
        opened.writelines([b"x" * MB] * (SIZE // MB))
    yield path
    path.unlink()


@TREES
@pytest.mark.parametrize("is_synced", [True, False])
def test_a_file_that_is_only_read_does_not_count(run, script, file, is_synced):
    if is_synced:
        with file.open("rb") as opened:
            os.fsync(opened)
    reader = shell(script, *python(READ + "time.sleep(0.3)", file).argv)
    assert run(reader, limits=Limits(memory=LIMIT)).ok


def test_nor_does_the_peak_that_it_leaves_behind(run, file):
    reader = python(READ + "pages.close(); time.sleep(0.3)", file)
    assert run(reader, limits=Limits(memory=LIMIT)).ok


def test_nor_does_the_peak_at_the_exit_though_it_is_reported(host_call, file):
    """In a small host, since an exit tells no peak that is below the host's own."""
    code = f"""
        result = call([sys.executable, "-Sc", *sys.argv[1:]], limits=Limits(memory={LIMIT}))
        print(result.usage.peak_memory > {SIZE})
    """
    assert in_host(host_call, code, args=[READ, file]) == ["True"]


@TREES
@pytest.mark.parametrize("kind", MAPPINGS)
def test_what_is_written_counts(run, script, file, kind):
    writer = shell(script, *bare_program("limits/write_pages", kind, file).argv)
    assert LIMIT < exceeded(run, writer, memory=LIMIT).used < SIZE + 20 * MB


def test_a_mapped_file_hides_no_other_memory(run, file):
    both = python(READ + f"held = b'x' * {LIMIT}; time.sleep(30)", file)
    assert exceeded(run, both, memory=LIMIT).used < SIZE
