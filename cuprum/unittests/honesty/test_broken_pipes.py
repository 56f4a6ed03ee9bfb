"""A broken pipe is excused only if the stage's own reader has left."""

import shutil
from pathlib import Path

import pytest

from cuprum import CommandFailed, File, TimeoutExpired, as_file, cmd, shell, transform
from cuprum.testing import Script
from cuprum.unittests.support import SOON, python

OWN_PIPE_BREAKS = "set -eo pipefail; echo half; x=$(seq 1000000 | head -1); echo rest"
DUMPS = {141: cmd("bash", "-c", OWN_PIPE_BREAKS), -13: shell("echo half; kill -PIPE $$")}
UPLOAD = shell("trap '' TERM; cat; touch committed")


@pytest.mark.parametrize("code", DUMPS)
def test_a_dump_that_dies_of_its_own_broken_pipe_fails_the_run(every_run, code):
    Path("archive").write_text("good")
    with pytest.raises(CommandFailed) as caught:
        every_run(DUMPS[code] | UPLOAD, stdout=File("archive", atomic=True), grace=0.1)
    assert (caught.value.returncode, caught.value.result.failed_stage) == (code, 0)
    assert Path("archive").read_text() == "good" and not Path("committed").exists()


@pytest.mark.parametrize(
    ("target", "options", "blamed"),
    [
        (DUMPS[141] | cmd("cat"), {"fail_fast": False}, 0),
        (DUMPS[141] | transform(iter), {}, 0),
        (cmd("true") | DUMPS[141] | cmd("cat"), {}, 1),
        (cmd("cat", as_file(DUMPS[141])), {}, 1),
    ],
    ids=["without fail_fast", "before a function", "in the middle", "as a file"],
)
def test_it_does_so_wherever_it_stands(run, target, options, blamed):
    result = run(target, check=False, **options)
    assert (result.ok, result.failed_stage) == (False, blamed)


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize(
    "reader",
    [
        cmd("head", "-1"),
        shell("head -1; exec <&-; sleep 0.1"),
        transform(lambda lines: [next(lines)]),
        cmd("cat") | cmd("head", "-1"),
    ],
    ids=["exits", "closes its input", "is a function", "is further on"],
)
def test_a_reader_that_has_had_enough_still_excuses_it(run, reader, fail_fast):
    assert run(shell("yes; exit") | reader, fail_fast=fail_fast).stdout == "y\n"


def test_the_simulator_agrees(run, cuprum_world):
    dump, reader = Script().out("half").exit(141).command(), Script().copy_stdin().command()
    assert run(dump | reader, check=False).failed_stage == 0


def test_without_fail_fast_a_timeout_is_still_no_end_of_input(run):
    with pytest.raises(TimeoutExpired):
        run(shell("echo half; sleep 30") | UPLOAD, fail_fast=False, timeout=SOON, grace=0.1)
    assert not Path("committed").exists()


WRITERS = {
    "python": (python("for _ in range(10**7): print('y')").argv, (1, 120)),
    "node": (["node", "-e", "for (let i = 0; i < 1e5; i++) process.stdout.write('yyy\\n')"], (1,)),
    "curl": (["curl", "-sS", "file:///dev/zero"], (23,)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_code_of_its_own_for_a_broken_pipe_fails_and_is_explained(run, name):
    (argv, codes), head = WRITERS[name], cmd("head", "-c1")
    if not shutil.which(argv[0]):
        pytest.skip(f"needs {name}")
    with pytest.raises(CommandFailed, match="after its reader had left") as caught:
        run(cmd(*argv) | head, timeout=30)
    code = caught.value.returncode
    assert code in codes and f"ok_codes=(0, {code})" in str(caught.value)
    assert run(cmd(*argv, ok_codes=(0, *codes)) | head, timeout=30).ok
    if name != "node":  # Its stack trace is longer than what we quote.
        with pytest.raises(CommandFailed, match=r"perhaps for a broken pipe.*ok_codes"):
            run(shell('"$@" | head -c1', *argv), timeout=30)


@pytest.mark.parametrize("target", [shell("exit 1") | cmd("cat"), shell("false | cat")])
def test_another_failure_is_not_put_down_to_the_reader(run, target):
    with pytest.raises(CommandFailed) as caught:
        run(target)
    assert "reader" not in str(caught.value)
