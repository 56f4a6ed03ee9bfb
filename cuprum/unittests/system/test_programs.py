"""Which file a program's name stands for, and the error when it cannot be run."""

import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from cuprum import ProgramNotFound, Secret, SpawnError, cmd, run_sync
from cuprum.unittests.support import linux_only

pytestmark = pytest.mark.hazard

RELATIVE = pytest.mark.parametrize(
    "build", [cmd("./bin/build"), cmd("build", env={"PATH": "/none:bin"})], ids=["path", "PATH"]
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bin", "proj/bin"):
        os.makedirs(name)
    return Path.cwd()


def script(name, text="#!/bin/sh\n"):
    (path := Path(name)).write_text(text)
    path.chmod(0o755)
    return path


@RELATIVE
def test_a_program_that_is_only_in_cwd_is_pointed_out(run, here, build):
    script("proj/bin/build")
    with pytest.raises(ProgramNotFound, match="caller's directory") as caught:
        run(build, cwd="proj")
    assert f"'{here}/proj/bin/build' does exist" in str(caught.value)


@RELATIVE
def test_a_program_that_is_in_both_places_gives_a_warning(run, here, build):
    script("bin/build", "#!/bin/sh\necho ours")
    script("proj/bin/build")
    with pytest.warns(UserWarning) as caught:
        assert run(build, cwd="proj").stdout == "ours\n"
    (warning,) = caught
    assert f"'{here}/bin/build'" in str(warning.message)
    assert f"'{here}/proj/bin/build'" in str(warning.message)


def test_the_warning_is_masked_and_points_at_the_caller():
    os.rename("proj", "hunter2")
    script("bin/build")
    script("hunter2/bin/build")
    with pytest.warns(UserWarning, match=r"/\*\*\*/bin/build") as caught:
        run_sync(["./bin/build", Secret("hunter2")], cwd="hunter2")
    assert caught[0].filename == __file__


@RELATIVE
@pytest.mark.filterwarnings("error")
def test_one_file_gives_no_warning(here, build):
    script("bin/build")
    assert run_sync(build, cwd="proj").ok and run_sync(build, cwd=".").ok
    os.symlink(here / "bin/build", "proj/bin/build")
    assert run_sync(build, cwd="proj").ok


@pytest.mark.parametrize(
    "target", [cmd("~/bin/tool"), cmd("tool", env={"PATH": "~/bin"}), cmd("true", cwd="~/proj")]
)
def test_a_tilde_is_said_not_to_be_expanded(target):
    with pytest.raises(FileNotFoundError, match="~ is not expanded"):
        run_sync(target)


def test_no_advice_is_given_that_does_not_apply():
    with pytest.raises(ProgramNotFound, match=r"'./build~' does not exist$"):
        run_sync(["./build~"], cwd="proj")


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("./proj", {}),
        ("proj", {"env": {"PATH": "."}}),
        ("./by-directory", {}),
        ("./locked/tool", {}),
        ("true", {"cwd": "file"}),
        ("true", {"cwd": "file/below"}),
        ("true", {"cwd": "locked/below"}),
        ("true", {"cwd": "loop"}),
    ],
    ids=str,
)
def test_the_error_is_of_the_kind_that_subprocess_raises(program, options):
    script("file")
    script("by-directory", "#!/\n")
    os.symlink("loop", "loop")
    os.mkdir("locked", 0)
    with pytest.raises(OSError) as expected:
        subprocess.run([program], **options)
    for stdout in (subprocess.PIPE, Path("out")):
        with pytest.raises(SpawnError) as caught:
            run_sync([program], stdout=stdout, **options)
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, expected.type) and error.errno == expected.value.errno
    assert not os.path.exists("out")
    os.rmdir("locked")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"stdin": Path("proj")}, IsADirectoryError),
        ({"stdout": Path("proj")}, IsADirectoryError),
        ({"stdout": Path("file/below")}, NotADirectoryError),
    ],
)
def test_a_file_of_the_wrong_kind_raises_what_open_would(options, kind):
    script("file")
    with pytest.raises(kind) as caught:
        run_sync(["true"], **options)
    assert isinstance(caught.value, SpawnError)


# Under qemu-user, posix_spawn reports these as a child that exited with 127.


def test_a_missing_interpreter_is_a_spawn_error(run):
    with pytest.raises(ProgramNotFound, match="interpreter '/no/such/sh'"):
        run([script("tool", "#!/no/such/sh\n")], check=False)


@linux_only
def test_a_missing_loader_is_a_spawn_error(run):
    binary = Path(shutil.which("true")).read_bytes()
    script("tool").write_bytes(binary.replace(b"/ld-", b"/no-", 1))
    with pytest.raises(ProgramNotFound):
        run(["./tool"], check=False)
