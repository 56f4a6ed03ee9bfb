"""A program's mocks catch the same calls after its move to ``cuprum.subprocess`` as before."""

import os
import subprocess as standard
from functools import wraps
from unittest import mock

import pytest

import cuprum
from cuprum import subprocess as ours
from cuprum.testing import simulate
from cuprum.unittests.hosts.second_interpreter import in_host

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
    code = """
        from unittest import mock
        with mock.patch("subprocess.run") as run, mock.patch("subprocess.Popen"):
            from cuprum import subprocess as ours
            print(ours.check_output(["false"]) is run().stdout)
        seen = []
        with scope(observe=seen.append):
            print(ours.getoutput("echo real"), bool(seen), ours.Popen(["true"]).wait())
    """
    assert in_host(code) == ["True", "real", "True", "0"]


@pytest.mark.parametrize(
    "patch",
    ["from gevent import monkey; monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"],
)
def test_green_threads_do_not_switch_us_off(patch):
    code = f"""
        from cuprum import subprocess as ours
        for name in {SIX}:
            seen = []
            with scope(observe=seen.append):
                getattr(ours, name)("true")
            assert seen, name
        process = ours.Popen("sleep 30 & echo $!; wait", shell=True, stdout=ours.PIPE)
        job = process.stdout.readline()
        process.kill()
        process.communicate(timeout=GENEROUS)
        eventually(lambda: not alive(job))
        print(process.returncode, isinstance(process, subprocess.Popen))
    """
    assert in_host(code, before_import=f"warnings.simplefilter('ignore'); {patch}") == [
        "-9",
        "True",
    ]
