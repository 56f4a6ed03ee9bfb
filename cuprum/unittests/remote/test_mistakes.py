import psutil
import pytest

from cuprum import DEVNULL, Via, run_sync, scope
from cuprum.testing import Script, simulate
from cuprum.unittests.support import eventually, linux_only

pytestmark = linux_only


@pytest.mark.parametrize("emptying", [{"input": ""}, {"stdin": DEVNULL}])
def test_a_file_is_emptied_only_on_purpose(run, tmp_path, emptying):
    (file := tmp_path / "app.conf").write_text("old")
    with pytest.raises(ValueError, match="write_file needs input"):
        run(Via(["env"]).write_file(file))
    assert file.read_text() == "old"
    run(Via(["env"]).write_file(file), **emptying)
    assert file.read_text() == ""


def test_a_simulation_shows_how_another_mode_differs():
    web = Via.ssh("web1")
    with pytest.raises(AssertionError, match=r"chmod 640 .*the scripts: .*cat > app"):
        with simulate() as world:
            world.on(web.write_file("app.conf"), script=Script())
            run_sync(web.write_file("app.conf", mode=0o640), input="new")


def test_a_connection_is_not_kept_without_a_block_to_close_it():
    pid = run_sync(["sh", "-c", "echo $PPID"], via=Via(["env"]).connect()).stdout
    eventually(lambda: not psutil.pid_exists(int(pid)))


def test_the_first_step_of_a_chain_cannot_take_the_whole_chains_place():
    first = Via(["env", "A=1"])
    with scope(via=first.then(Via(["env"]))), pytest.raises(ValueError, match="join the two"):
        run_sync(["true"], via=first)
