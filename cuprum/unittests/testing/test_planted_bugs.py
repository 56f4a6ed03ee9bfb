"""``every_fault`` finds each bug that is planted in a deploy tool, and passes the mended tool."""

import re
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from cuprum.testing import Script, every_fault
from cuprum.unittests.testing import deploy_tools

FILES = "app.py\nsetup.py\n"
WAYS = ["blocking", "asyncio", "trio", "standard"]
# Each bug, with a finding that it has to cause.
BUGS = {
    "missing timeout": "call 1, `make`, hangs: this would wait for ever",
    "ignored failure": "call 1, `make`, exits 1 at once: assert is_sound(site, done)",
    "unsafe retry": "call 2, `charge`, does its work and then exits 1: assert is_sound",
    "clean-up skipped on cancellation": "call 1, `make`, is interrupted: assert is_sound",
    "lock left after a failure": "call 3, `switch`, exits 1 at once: assert is_sound",
    "partial output": "call 0, `git ls-files`, is killed half way: assert is_sound",
}


def is_sound(site, done):
    """What must hold however a deploy ends."""
    manifest = site / "manifest"
    return (
        not (site / "lock").exists()
        and (not manifest.exists() or manifest.read_text() == FILES)
        and done.count("charge") <= 1
        and ("switch" not in done or "make" in done)
    )


@contextmanager
def happy_path(world):
    def step(call):
        done.append(call.argv[0])
        return Script().sleep(30)

    done = []
    world.on("git", script=Script().out(FILES))
    world.on(re.compile("make|charge|switch"), script=step)
    with TemporaryDirectory() as folder:
        try:
            yield (site := Path(folder))
        finally:
            assert is_sound(site, done)


def try_every_fault(way, bug):
    def blocking(world):
        with happy_path(world) as site:
            getattr(deploy_tools, way)(site, bug)

    async def awaiting(world):
        with happy_path(world) as site:
            await deploy_tools.awaiting(site, bug)

    if way in ("asyncio", "trio"):
        every_fault(awaiting, backend=way)
    else:
        every_fault(blocking, subprocess=way == "standard")


@pytest.mark.each_loop
@pytest.mark.parametrize("way", WAYS)
def test_the_mended_tool_passes(way):
    try_every_fault(way, None)


def findings(way, bug):
    with pytest.raises(AssertionError) as caught:
        try_every_fault(way, bug)
    return str(caught.value)


@pytest.mark.parametrize(("way", "bug"), [(way, bug) for way in WAYS for bug in BUGS])
def test_each_bug_is_found(way, bug):
    assert f"fails when {BUGS[bug]}" in findings(way, bug)


@pytest.mark.each_loop
@pytest.mark.parametrize("way", WAYS)
def test_the_findings_are_the_same_each_time(way):
    assert findings(way, "lock left after a failure") == findings(way, "lock left after a failure")
