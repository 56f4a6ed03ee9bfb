"""A program's mocks catch the same calls after its move to ``cuprum.subprocess`` as before."""

import os
import subprocess as standard
from functools import partial, wraps
from unittest import mock

import pytest

import cuprum
from cuprum import subprocess as ours
from cuprum.testing import simulate
from cuprum.unittests.support import SOON, alive, eventually, in_time, run_program

SIX = ["run", "call", "check_call", "check_output", "getoutput", "getstatusoutput"]
each_module = pytest.mark.parametrize("module", ["subprocess", "cuprum.subprocess"])


class Caught(Exception):
    pass


@pytest.fixture(autouse=True)
def _everything_is_restored():
    def state():
        return dict(vars(standard)), [getattr(ours, name) for name in [*SIX, "Popen"]]

    before = state()
    yield
    assert state() == before


def what_happens(module, function, target, path):
    """The calls that the mock got, and whether the real program ran."""
    with mock.patch(target, side_effect=Caught) as fake:
        try:
            getattr(module, function)(f": >'{path}'", **({} if "get" in function else SHELL))
        except Caught:
            assert fake.called
    ran = path.exists()
    path.unlink(missing_ok=True)
    return fake.call_args_list, ran


SHELL = {"shell": True, "timeout": 60}


@each_module
@pytest.mark.parametrize("patched", [*SIX, "Popen", "Popen.__init__"])
def test_a_patch_catches_what_it_did_before(module, patched, tmp_path):
    for function in [*SIX, "Popen"] if "Popen" in patched else SIX:
        if function == "Popen":
            with mock.patch(f"{module}.{patched}", side_effect=Caught), pytest.raises(Caught):
                ours.Popen(["true"])
            continue
        before = what_happens(standard, function, f"subprocess.{patched}", tmp_path / "f")
        assert what_happens(ours, function, f"{module}.{patched}", tmp_path / "f") == before


@each_module
def test_a_mocks_answers_are_used(module):
    with mock.patch(f"{module}.run", autospec=True) as fake:
        ours.run.return_value = standard.CompletedProcess([], 0, "mocked\n")
        assert ours.getoutput("false") == "mocked" and ours.run == fake
        ours.run.assert_called_once()
    with mock.patch(f"{module}.Popen.communicate", return_value=(b"mocked", None)):
        with mock.patch(f"{module}.Popen.poll", return_value=0):
            assert ours.check_output(["true"]) == b"mocked"


@pytest.mark.parametrize("name", ["run", "Popen", "PIPE", "TimeoutExpired"])
def test_a_patch_of_ours_also_catches_code_that_has_not_moved(name, monkeypatch):
    with mock.patch.object(ours, name) as fake:
        assert getattr(standard, name) is fake
    monkeypatch.setattr(ours, name, fake)
    assert getattr(standard, name) is fake
    monkeypatch.undo()


@each_module
@pytest.mark.parametrize("inner", ["subprocess", "cuprum.subprocess"])
def test_patches_nest(module, inner):
    with mock.patch(f"{module}.call", return_value=1):
        with mock.patch(f"{inner}.call", return_value=2):
            assert ours.call("true") == standard.call("true") == 2
        assert ours.call("true") == standard.call("true") == 1


@each_module
@pytest.mark.parametrize("name", ["run", "check_output", "Popen"])
def test_a_patch_that_calls_us_back_does_not_recurse(module, name):
    def spy(*args, **options):
        return getattr(ours, name)(*args, **options)

    with mock.patch(f"{module}.{name}", side_effect=spy) as fake:
        assert ours.getoutput("echo real") == "real" and fake.call_count == 1


def test_a_class_in_place_of_popen_stays_a_class(monkeypatch):
    class Spy(ours.Popen):
        def wait(self, timeout=None):
            return super().wait(timeout) + 40 + ours.call(["true"])

    monkeypatch.setattr(standard, "Popen", Spy)
    assert ours.Popen is Spy and ours.call(["false"]) == 41
    monkeypatch.undo()


POPEN = standard.Popen


class Decoding(POPEN):
    """What libraries do most often: it changes the arguments, and looks at the new process."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options | {"encoding": "utf-8"})
        assert self.pid > 0 and self.args == args[0]


class WithoutSuper(POPEN):
    def __init__(self, *args, **options):
        POPEN.__init__(self, *args, **options)


class Waiting(POPEN):
    def wait(self, timeout=None):
        return super().wait(timeout)


SUBCLASSES = [Decoding, WithoutSuper, Waiting, type("Empty", (ours.Popen,), {})]
WRAPPERS = [partial(POPEN, text=True), lambda *a, **k: POPEN(*a, **k), mock.Mock(wraps=POPEN)]


def jobs_after_a_timeout(function, script, path):
    with in_time(), pytest.raises(standard.TimeoutExpired):
        getattr(ours, function)(["sh", "-c", script, path], timeout=SOON)
    return path.read_text().split()


@pytest.mark.parametrize("function", ["run", "call", "check_call", "check_output"])
@pytest.mark.parametrize("popen", SUBCLASSES + WRAPPERS)
def test_a_timeout_ends_the_tree_whatever_stands_in_for_popen(popen, function, tmp_path):
    script = 'sleep 30 & echo $! >"$0"; '
    if popen in SUBCLASSES:
        script += '(setsid sleep 30 & echo $! >>"$0"); '
    with mock.patch("subprocess.Popen", popen):
        jobs = jobs_after_a_timeout(function, script + "wait", tmp_path / "pids")
    assert jobs and eventually(lambda: not any(map(alive, jobs)))


def test_a_subclass_has_its_say_and_the_call_stays_ours(seen, tmp_path):
    with mock.patch("subprocess.Popen", Decoding):
        assert ours.run(["cat"], input="ä", capture_output=True).stdout == "ä" and seen
        assert ours.getstatusoutput("echo no; exit 3") == (3, "no")
        script = """trap 'echo trapped >"$0"; exit' TERM; sleep 30 & wait"""
        assert jobs_after_a_timeout("run", script, tmp_path / "log") == ["trapped"]
        with in_time(), cuprum.budget(SOON), pytest.raises(standard.TimeoutExpired):
            ours.call(["sleep", "30"])
        with cuprum.scope(allow=["true"]), pytest.raises(cuprum.ProgramNotAllowed):
            ours.call(["false"])
        with pytest.raises(FileNotFoundError) as caught:
            ours.call([tmp_path / "missing"])
        assert type(caught.value) is FileNotFoundError


def test_a_subclass_may_wait_and_raise_after_the_spawn(monkeypatch):
    # The constructor has to be woken by the spawn itself, and not by a wait's regular wake-up.
    monkeypatch.setattr("cuprum._host.threads.LONGEST_WAIT", 3600)
    pids = []

    class Impatient(POPEN):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            pids.append(self.pid)
            assert self.poll() is None
            self.wait(0.01)

    with mock.patch("subprocess.Popen", Impatient), pytest.raises(standard.TimeoutExpired):
        ours.call(["sleep", "30"])
    assert not alive(*pids)


def recording_popen(instances):
    class Recording(POPEN):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            instances.append(self)

    return mock.patch("subprocess.Popen", Recording)


def test_an_instance_of_a_subclass_can_still_be_used_after_its_timeout():
    with recording_popen(instances := []), pytest.raises(standard.TimeoutExpired):
        ours.run(["sleep", "30"], timeout=0.05)
    (process,) = instances
    process.kill()
    assert process.poll() == process.wait() == process.returncode < 0


def test_under_a_subclass_a_mock_of_any_method_is_called():
    with recording_popen(instances := []), mock.patch.object(POPEN, "_wait", return_value=7):
        assert ours.call(["true"]) == 7
    assert instances[0].wait() == 0


def test_a_subclass_that_starts_nothing_keeps_the_call(tmp_path):
    class Fake(POPEN):
        def __init__(self, args):
            self.stdin = self.stdout = self.stderr = None
            self.returncode = 7

    with mock.patch("subprocess.Popen", Fake):
        assert ours.call(["touch", tmp_path / "ran"]) == 7
    assert not os.listdir(tmp_path)


def test_a_mock_comes_before_the_simulator():
    with simulate(subprocess=True), mock.patch("subprocess.run") as fake:
        assert ours.check_output(["true"]) is standard.check_output(["true"]) is fake().stdout


def test_a_dry_run_starts_nothing_through_a_wrapper_of_popen(tmp_path):
    with mock.patch("subprocess.Popen", wraps=standard.Popen), cuprum.scope(dry_run=True):
        ours.run(["touch", tmp_path / "ran"])
    assert not os.listdir(tmp_path)


def test_a_tracers_wrapper_does_not_switch_us_off(seen):
    real = standard.Popen.wait
    with mock.patch("subprocess.Popen.wait", wraps(real)(lambda *a, **k: real(*a, **k))):
        assert ours.call(["true"]) == 0 and seen


def test_a_patch_from_before_our_import_is_honoured_and_can_end():
    assert run_program("standard/patch_before_import") == ["True", "real", "True", "0"]


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_green_threads_do_not_switch_us_off(library):
    assert run_program("standard/green_threads", library, *SIX) == ["-9", "True"]
