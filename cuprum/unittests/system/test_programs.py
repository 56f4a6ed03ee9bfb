"""Which file a program's name stands for, and the error when it cannot be run."""

import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from cuprum import (
    ProgramNotAllowed,
    ProgramNotFound,
    SpawnError,
    cmd,
    run_sync,
    scope,
    shell_session,
)
from cuprum import subprocess as drop_in
from cuprum.unittests.support import linux_only

pytestmark = pytest.mark.permissions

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
def test_a_relative_program_is_found_from_cwd(run, build):
    script("bin/build", "#!/bin/sh\necho ours")
    script("proj/bin/build", "#!/bin/sh\necho theirs")
    assert (run(build).stdout, run(build, cwd="proj").stdout) == ("ours\n", "theirs\n")
    with scope(cwd="proj"):
        assert run(build | cmd("cat")).stdout == "theirs\n"


@RELATIVE
def test_a_program_that_is_only_in_the_callers_directory_is_pointed_out(run, here, build):
    script("bin/build")
    with pytest.raises(ProgramNotFound, match="found from cwd") as caught:
        run(build, cwd="proj")
    assert f"'{here}/bin/build' does exist" in str(caught.value)


def test_a_scope_allows_a_relative_program_from_its_own_directory():
    for name in ("bin/build", "proj/bin/build"):
        script(name)
    with scope(cwd="proj", allow=["bin/build"]):
        assert run_sync(["./bin/build"]).ok
        with pytest.raises(ProgramNotAllowed):
            run_sync(["./bin/build"], cwd="..")


def test_relative_directories_add_up_as_after_cd(run, here):
    os.makedirs("proj/bin/a/b")
    with scope(cwd="proj"), scope(cwd="bin"):
        assert run(cmd("pwd", cwd="b"), cwd="a").stdout == f"{here}/proj/bin/a/b\n"
        assert run(cmd("pwd", cwd="/dev"), cwd="a").stdout == "/dev\n"
        assert drop_in.check_output("pwd", cwd="a", text=True) == f"{here}/proj/bin/a\n"
        with shell_session(cwd="a") as session:
            assert session.run_sync("pwd").stdout == f"{here}/proj/bin/a\n"


def test_a_directory_that_is_only_beside_the_caller_is_pointed_out(run, here):
    os.mkdir("docs")
    with scope(cwd="proj"), pytest.raises(FileNotFoundError, match="proj/docs' does not") as caught:
        run(["./anything"], cwd="docs")
    assert f"'{here}/docs' does exist" in str(caught.value)


def test_files_for_input_and_output_stay_relative_to_the_caller(run):
    Path("in").write_text("data")
    run(["cat"], cwd="proj", stdin=Path("in"), stdout=Path("out"))
    assert Path("out").read_text() == "data"


@pytest.mark.parametrize(
    "target", [cmd("~/bin/tool"), cmd("tool", env={"PATH": "~/bin"}), cmd("true", cwd="~/proj")]
)
def test_a_tilde_is_said_not_to_be_expanded(target):
    with pytest.raises(FileNotFoundError, match="~ is not expanded"):
        run_sync(target)


def test_no_advice_is_given_that_does_not_apply():
    with pytest.raises(ProgramNotFound, match=r"/proj/build~' does not exist$"):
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
