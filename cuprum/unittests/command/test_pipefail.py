"""A pipeline inside ``shell`` fails if any stage does, whichever shell ``/bin/sh`` is."""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

import cuprum
from cuprum import CommandFailed, File, Secret, Via, as_file, cmd, scope, shell
from cuprum.events import Started
from cuprum.testing import Script, simulate
from cuprum.unittests.remote.sides import Sshd, need
from cuprum.unittests.support import WINDOWS

pytestmark = pytest.mark.skipif(WINDOWS, reason="cmd.exe has no pipefail")

# One that writes nothing cannot die of a broken pipe before it gets to fail.
FAILS = "sh -c 'exit 3'"
FAILING_DUMP = "sh -c 'echo half; exit 3'"
OWN_PIPE_BREAKS = "sh -c 'echo half; kill -PIPE $$'"


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    return Sshd(tmp_path_factory.mktemp("sshd"))


@cache
def with_mount(source, target):
    """A side on which one file takes the place of another, in a mount namespace of its own."""
    mount = f'mount --bind {source} {target} && exec "$@"'
    via = Via([need("unshare"), "-rm", "sh", "-c", mount, "sh"])
    if subprocess.run([*via.prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return via


@pytest.fixture(params=["here", "ssh", "busybox", "bash"])
def place(request, tmp_path):
    """Runs the test's commands here, over ssh, or where ``/bin/sh`` is another shell."""
    if request.param == "ssh":
        via = request.getfixturevalue("sshd").via()
    else:
        via = None if request.param == "here" else with_mount(need(request.param), "/bin/sh")
    with scope(via=via, cwd=tmp_path, timeout=30):
        yield


def test_a_failed_dump_leaves_the_old_archive(run, place):
    Path("archive").write_text("good")
    with pytest.raises(CommandFailed, match=r"^`sh -c 'echo half; exit 3' \| gzip`.* code 3$"):
        run(shell(f"{FAILING_DUMP} | gzip"), stdout=File("archive", atomic=True))
    assert Path("archive").read_text() == "good"


def test_it_can_be_turned_off(run, place):
    assert run(shell(f"{FAILING_DUMP} | cat", pipefail=False)).stdout == "half\n"
    with pytest.raises(TypeError, match="pipefail"):
        shell("true", pipefail="no")


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("seq 99999 | sort -rn | head -1", "99999\n"),
        ("set -eu; cd . && yes 2>&1 | cat | head -1;\n", "y\n"),
        ("false || yes|head -1", "y\n"),
        ("""yes 'a|b' "c;${HOME:+d}" \\| "$(echo e)" $# | head -1""", "a|b c;d | e 0\n"),
        ("# It's a | b.\nyes | # one\n  cat \\\n  | head -1 # two\n# three", "y\n"),
        ('x=$(seq 99999); echo "$x" | head -1', "1\n"),
        ("for x in a b; do echo $x; done\nyes | head -1", "a\nb\ny\n"),
    ],
)
def test_a_reader_may_leave_the_only_pipeline_early(run, place, script, output):
    result = run(shell(script))
    assert (result.stdout, result.stderr) == (output, "")


@pytest.mark.parametrize("prefix", ["", "set -e; "])
@pytest.mark.parametrize(
    ("script", "code"),
    [
        (f"{FAILS} | yes | head -1", 3),
        ("yes | sh -c 'exit 4'", 4),
        (f"yes | {OWN_PIPE_BREAKS}", 141),
        (f"{OWN_PIPE_BREAKS} | cat", 141),
        (f"true | {OWN_PIPE_BREAKS} | cat", 141),
        ("echo \\||false|cat", 1),
        ("eval 'false | cat'", 1),
    ],
)
def test_a_broken_pipe_hides_no_failure(run, place, prefix, script, code):
    assert run(shell(prefix + script), check=False).returncode == code


def test_nor_does_it_when_the_reader_is_a_stage_of_ours(run, place):
    head = cmd("head", "-1")
    assert run(shell("yes | cat") | head).stdout == "y\n"
    assert run(shell(f"{FAILS} | yes") | head, check=False).returncode == 3
    assert run(shell(f"true | {OWN_PIPE_BREAKS}") | cmd("cat"), check=False).returncode == 141


def test_set_e_still_holds_inside_a_stage(run, place):
    Path("library").write_text("dump() { false; echo rest; }")
    result = run(shell("set -e; . ./library; dump | cat"), check=False)
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.parametrize(
    "script",
    [
        "set -e; yes | head -1; echo rest",
        "yes | head -1 && echo rest",
        "echo a | cat; yes | head -1",
        "x=$(yes | head -1)",
        "{ yes; } | head -1",
        "for x in a; do yes; done | head -1",
    ],
)
def test_in_doubt_a_broken_pipe_is_raised_and_explained(run, place, script):
    with pytest.raises(CommandFailed, match=r"code 141, a broken pipe.* pipefail=False") as caught:
        run(shell(script))
    assert "rest" not in caught.value.stdout


@pytest.mark.parametrize(
    "script",
    [
        "cat <<END\na | b\n",
        "echo a >| file; cat file",
        "echo a >|/dev/null",
        "! false | false",
        "if true; then echo a; fi | cat",
        "case a in a|b) echo c;; esac",
        "case a in a) echo c;; esac | cat",
        'echo "$(echo "a|b")"',
        "echo ${x:-a|b}",
        "echo $((1|2))",
        'false; echo "$?" | cat',
        "echo `echo a|cat`",
        "echo a\\ #'\n|b'",
        "echo a # b | c",
        "echo a | cat\necho b",
        "echo -n a | cat; echo 'b\\tc'",
        "echo {a,b}x >/dev/null | cat",
        "alias say=echo\nsay a | cat",
        'printf "[%s]" "$0" "$@" "$#" | cat',
        "set -e; x=$(false; echo a); echo b | cat",
    ],
)
def test_a_script_means_what_it_did(run, place, script):
    on, off = (run(shell(script, "a b", "", pipefail=each), check=False) for each in (True, False))
    assert (on.stdout, on.returncode) == (off.stdout, off.returncode)


def test_set_x_shows_only_the_users_commands(run, place):
    traced = run(shell("set -x; yes | head -1")).stderr
    assert "yes" in traced and "trap" not in traced and "141" not in traced


def test_jobs_still_lists_the_scripts_jobs(run):
    script = shell("sleep 0.1 >/dev/null 2>&1 &\njobs | wc -l")
    assert run(script).stdout.strip() == "1"


def test_a_missing_library_still_ends_the_script(run, place):
    assert run(shell(". ./missing; echo rest | cat"), check=False).stdout == ""


def test_no_start_up_file_is_read_and_no_path_is_needed(run, tmp_path):
    Path(".bashrc").write_text("echo start-up")
    env = {"HOME": tmp_path, "BASH_ENV": ".bashrc", "SSH_CLIENT": "a", "SHLVL": None, "PATH": "/no"}
    result = run(shell("false | true", env=env), check=False)
    assert (result.returncode, result.stdout) == (1, "")


def test_without_bash_the_script_still_runs(run):
    assert run(shell("echo a | cat"), via=with_mount(os.devnull, "/bin/bash")).stdout == "a\n"


def test_arguments_and_input_arrive(run):
    script = shell('cat "$1" - | tr "$2" X', as_file(shell("yes a | head -1")), Secret("b"))
    assert run(script, input="bc").stdout == "a\nXc"
    assert not run(shell("false | cat")("more").replace(cwd="/"), check=False).ok


def test_another_argv_makes_a_plain_command(run):
    assert run(shell("a | b").replace(argv=["echo", "a", "b"])).stdout == "a b\n"


@pytest.mark.parametrize("script", ["ps -o args= -p $$; true", "ps -o args= -p $$ || true"])
def test_a_script_with_no_pipe_is_started_as_it_is(run, script):
    need("ps")
    assert run(shell(script, env={"COLUMNS": "200"})).stdout == f"/bin/sh -c {script} sh\n"


def test_everything_shows_the_users_own_script(run, place, capsys):
    command, argv = shell("yes | head -1"), ("/bin/sh", "-c", "yes | head -1", "sh")
    with scope(allow=["/bin/sh"]):
        result = run(command, trace=True)
    assert command.argv == result.stages[0].argv == argv
    trace = capsys.readouterr().err
    assert "yes | head -1" in trace and "pipefail" not in trace + str(command)


def test_so_do_events(run, seen):
    run(command := shell("yes | head -1"))
    assert [event.argv for event in seen if isinstance(event, Started)] == [command.argv]


@pytest.mark.parametrize("via", [None, Via.ssh("web")], ids=["here", "remote"])
def test_so_does_a_simulation(run, via):
    command = shell("dump | gzip", via=via)
    with simulate() as world:
        world.on(command, script=Script().exit(141))
        with pytest.raises(CommandFailed, match="pipefail=False"):
            run(command)
    assert [call.argv for call in world.calls] == [command.argv]


def test_a_durable_run_has_it(place):
    with pytest.raises(CommandFailed, match="code 3"):
        cuprum.submit(shell(f"{FAILS} | yes | head -1"), "run").wait_sync()


def test_sessions_and_the_drop_in_stay_as_they_are():
    from cuprum import subprocess as drop_in

    with cuprum.shell_session() as session:
        assert session.run_sync("false | true").ok
    assert drop_in.run("false | true", shell=True).returncode == 0
