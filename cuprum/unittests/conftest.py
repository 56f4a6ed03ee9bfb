import gc
import os
import signal
import zlib
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import pytest

import cuprum
from cuprum._host import threads
from cuprum.testing._leaks import no_leaks
from cuprum.unittests import portable
from cuprum.unittests.support import HOST_CALLS, NO_WAKE_UP, WINDOWS, on_loop

if "MUTANT_UNDER_TEST" in os.environ:
    from hypothesis import Phase, settings

    # A mutant is dead at its first failure, and shrinking that would take minutes.
    settings.register_profile("mutation", phases=[Phase.explicit, Phase.generate])
    settings.load_profile("mutation")

# Hundreds of tests start a second interpreter, and each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

if NO_WAKE_UP:
    threads.LONGEST_WAIT = 3600

_NOT_THINNED = ("slow", "skip")
LOOPS = ["asyncio", "selector"] if WINDOWS else ["asyncio", "uvloop", "trio"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test's grid of parameters, run by default only enough cases to try each value once.

    The other combinations are marked slow. Each test gets a different choice, and always the same.
    The event loops count as one value, except in tests with the mark ``each_loop``.
    """
    grids = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not any(map(item.get_closest_marker, _NOT_THINNED)):
            grids[item.nodeid.partition("[")[0]].append(item)
    for cases in grids.values():
        values = {case: _values_of(case) for case in cases}
        untried = set().union(*values.values())
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))
        while untried:
            cases.remove(best := max(cases, key=lambda case: len(values[case] & untried)))
            untried -= values[best]
        for case in cases:
            case.add_marker(pytest.mark.slow)


def _values_of(case):
    """The row that it takes from each ``parametrize``, and from each fixture with parameters."""
    loops_are_alike = not case.get_closest_marker("each_loop")
    # Not every value can be hashed or compared, but the cases that share one hold the same object.
    values = {
        name: "an event loop" if loops_are_alike and _is_a_loop(value) else id(value)
        for name, value in case.callspec.params.items()
    }
    rows = set()
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        rows.add(tuple((name, values.pop(name)) for name in names))
    # The values that no mark has named are those of fixtures.
    return rows | set(values.items())


def _is_a_loop(value):
    return isinstance(value, str) and value in LOOPS


@pytest.fixture(scope="session", autouse=True)
def _ordinary_interpreter(tmp_path_factory):
    # A background job inherits these as ignored, and so would all our children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not WINDOWS:
        for number in (signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.environ["PATH"] = os.pathsep.join(["/usr/bin", "/bin", os.environ["PATH"]])
        if bash := os.environ.get("CUPRUM_TEST_BASH"):  # The path of another bash to test with.
            directory = tmp_path_factory.mktemp("bash")
            (directory / "bash").symlink_to(os.path.realpath(bash, strict=True))
            os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"
        on_loop("uvloop", _nothing)  # libuv opens a pipe once, and keeps it.
    # Otherwise each full collection would go through thousands of collected tests.
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        if portable.ALWAYS:
            portable.switch_off(patch)
        yield


async def _nothing():
    pass


@pytest.fixture(autouse=True)
def _nothing_left(request):
    pure = ".test_core_" in request.module.__name__
    with nullcontext() if pure else no_leaks():
        yield


@pytest.fixture(params=LOOPS)
def loop(request):
    """Runs an async function on each event loop."""
    return partial(on_loop, request.param)


def _entry_point(name, monkeypatch):
    if name == "portable":
        portable.switch_off(monkeypatch)
    if name in ("blocking", "portable"):
        return cuprum.run_sync
    return lambda *args, **options: on_loop(name, partial(cuprum.run, *args, **options))


@pytest.fixture(params=["blocking", *LOOPS] + ["portable"] * (not WINDOWS))
def every_run(request, monkeypatch):
    """The blocking call, the async one on each loop, and the path without Linux's features."""
    return _entry_point(request.param, monkeypatch)


@pytest.fixture(params=["blocking", "asyncio"])
def run(request, monkeypatch):
    return _entry_point(request.param, monkeypatch)


@pytest.fixture(params=HOST_CALLS)
def host_call(request):
    return HOST_CALLS[request.param]


@pytest.fixture
def seen():
    """The events of every run in the test."""
    events = []
    with cuprum.scope(observe=events.append):
        yield events
