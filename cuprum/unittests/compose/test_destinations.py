"""Several destinations at once, masking, labels, tracing and scope defaults."""

import hashlib
import io
import logging
import os
import pickle
import subprocess
import time

import pytest

import cuprum
from cuprum import CAPTURE, INHERIT, File, Job, Secret, cmd, run_sync, scope, shell
from cuprum.testing import Script, simulate

NUMBERS = "".join(f"{n}\n" for n in range(1, 400_001)).encode()


def test_every_destination_gets_everything_and_keep_cuts_only_the_capture(every_run, tmp_path):
    digest, sink, paths = hashlib.sha256(), io.BytesIO(), [tmp_path / "a", tmp_path / "b"]
    stdout = [CAPTURE, File(paths[0], atomic=True), paths[1], sink, digest.update]
    result = every_run(["seq", 400_000], stdout=stdout, keep=cuprum.Keep(head=2, tail=7))
    assert result.stdout == "1\n400000\n"
    assert [paths[0].read_bytes(), paths[1].read_bytes(), sink.getvalue()] == [NUMBERS] * 3
    assert digest.digest() == hashlib.sha256(NUMBERS).digest()


def test_an_inherited_stream_can_be_one_of_them(capfd):
    result = run_sync(shell("echo out; echo err >&2"), stdout=[INHERIT, CAPTURE], stderr=[INHERIT])
    assert (result.stdout, result.stderr, *capfd.readouterr()) == ("out\n", "", "out\n", "err\n")


def test_a_slow_one_holds_the_child_back_and_loses_nothing(tmp_path):
    got, finished_early = [], []

    def slow(data):
        if not got:
            time.sleep(0.5)
            finished_early.append((tmp_path / "done").exists())
        got.append(data)

    run_sync(shell("seq 400000; touch done"), stdout=[slow, tmp_path / "copy"], cwd=tmp_path)
    assert (
        finished_early == [False] and b"".join(got) == NUMBERS == (tmp_path / "copy").read_bytes()
    )


def test_a_failing_one_fails_the_run_and_commits_no_file(run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(["echo", "a"], stdout=[File(tmp_path / "out", atomic=True), lambda data: 1 / 0])
    assert os.listdir(tmp_path) == []


def test_a_bad_list_is_refused_before_anything_starts(tmp_path, seen):
    path, sink, digest = tmp_path / "out", io.BytesIO(), hashlib.sha256()
    twice = [(path, File(path, atomic=True)), (sink, sink), (digest.update, digest.update)]
    for stdout in [*twice, (CAPTURE, cuprum.PIPE)]:
        with pytest.raises(ValueError, match=r"stdout names .* twice"):
            run_sync(["true"], stdout=stdout)
    for stderr in ([], [cuprum.STDOUT, path]):
        with pytest.raises(ValueError, match="a list for stderr"):
            run_sync(["true"], stderr=stderr)
    assert not seen and not path.exists()
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(cuprum.SpawnError, match="also stdout"):
        run_sync(["true"], stdout=[path, tmp_path / "link"])


def test_masked_output_hides_a_secret_that_is_split_across_reads(run, tmp_path, capsys):
    script = shell("printf 'a hun'; sleep .1; echo 'ter2 b'; printf $1 >&2", Secret("hunter2"))
    got, lines, log = [], [], tmp_path / "log"
    options = {
        "echo": True,
        "on_line": lines.append,
        "stdout": [CAPTURE, got.append],
        "stderr": log,
    }
    result = run(script, mask_output=True, **options)
    assert (b"".join(got), log.read_text()) == (b"a *** b\n", "***")
    assert (sorted(lines), capsys.readouterr().out) == (["***", "a *** b"], "a *** b\n")
    assert result.stdout == "a hunter2 b\n"


def test_labelled_runs_never_share_a_line(capsys):
    script = shell("for n in 1 2 3; do printf $1; sleep .02; echo $1; done; printf $1")
    cuprum.run_many_sync([Job(script(name), label=name) for name in "xy"], limit=2, echo=True)
    expected = ["[x] x", *["[x] xx"] * 3, "[y] y", *["[y] yy"] * 3]
    assert sorted(capsys.readouterr().out.split("\n")) == ["", *expected]


def test_a_line_knows_its_stream_and_label():
    lines = []
    run_sync(shell("echo a; echo b >&2"), on_line=lines.append, label="job")
    found = sorted((line, line.stream, line.label) for line in lines)
    assert found == [("a", "stdout", "job"), ("b", "stderr", "job")]


def test_a_label_names_the_run_everywhere_and_forges_no_line(caplog, capfd):
    caplog.set_level(logging.DEBUG, "cuprum")
    label, shown = "a\nERROR b\x1b[2J", r"[a\nERROR b\x1b[2J] "
    with pytest.raises(cuprum.CommandFailed) as caught:
        run_sync(shell("echo out; exit 1"), label=label, echo=True)
    assert caught.value.result.label == label and capfd.readouterr().out == f"{shown}out\n"
    texts = [str(caught.value), repr(caught.value.result), *caplog.messages]
    assert len(texts) == 4 and all(shown in text and text.isprintable() for text in texts)
    assert {record.label for record in caplog.records} == {shown[1:-2]}


def test_a_trace_is_one_line_that_can_be_pasted(run, tmp_path, capsys):
    command = shell('printf %s "$1|$NAME|"; pwd -P', "a\n+ rm -rf 'é'\x1b\u2028") | cmd("cat")
    result = run(command, trace=True, cwd=tmp_path, env={"NAME": "x\ty"})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("+ ") and line.isprintable()
    pasted = subprocess.run(["bash", "-c", line[2:]], capture_output=True)
    assert pasted.stdout == result.stdout_bytes


def test_a_dry_run_traces_and_touches_nothing(run, tmp_path, capsys, seen):
    (tmp_path / "old").write_text("old")
    files = {"stdout": tmp_path / "old", "stderr": File(tmp_path / "new", atomic=True)}
    result = run(cmd("no-such-program", Secret("hunter2")), dry_run=True, label="job", **files)
    assert (result.outcome, result.label, seen) == (cuprum.Outcome.SKIPPED, "job", [])
    assert (
        capsys.readouterr().err == f"+ no-such-program '***' > {tmp_path}/old 2> {tmp_path}/new\n"
    )
    assert os.listdir(tmp_path) == ["old"] and (tmp_path / "old").read_text() == "old"


def test_a_dry_scope_holds_for_every_entry_point(tmp_path, capsys):
    from cuprum import subprocess as standard

    touch = ["touch", str(tmp_path / "file")]
    with scope(dry_run=True):
        assert cuprum.run_many_sync([touch] * 2).reason == "completed"
        assert standard.run(touch, check=True).returncode == 0
        for live in (cuprum.start, cuprum.detach):
            with pytest.raises(ValueError, match="dry_run"):
                live(touch)
        assert run_sync(["true"], dry_run=False).ok
    assert capsys.readouterr().err.count("+ touch") == 3 and os.listdir(tmp_path) == []


def test_scope_defaults_nest_and_a_runs_own_option_wins():
    def lasts(**options):
        with pytest.raises(cuprum.TimeoutExpired) as caught:
            run_sync(Script().ignore_stop().hang().command(), **options)
        return caught.value.result.duration

    with simulate(), scope(timeout=10, grace=5, echo=True), scope(grace=1):
        assert (lasts(), lasts(timeout=20), lasts(stdout=INHERIT, stderr=INHERIT)) == (11, 21, 11)


@pytest.mark.parametrize("options", [{"stdout": INHERIT}, {"timeout": "soon"}, {"timeuot": 1}])
def test_a_scope_refuses_what_it_cannot_set(options):
    with pytest.raises(TypeError, match=next(iter(options))), scope(**options):
        pass


def test_a_result_carries_no_secret_that_its_output_does_not():
    jobs = [cmd("true", Secret("first-secret")), cmd("echo", Secret("second-secret"))]
    first, second = map(pickle.dumps, cuprum.run_many_sync(jobs).results)
    assert b"first-secret" not in first + second and b"second-secret" not in first
    assert pickle.loads(second).excerpt() == "***\n"


def test_a_text_sink_needs_no_byte_order_mark():
    sink = io.StringIO()
    result = run_sync(
        ["cat"], input="é".encode("utf-16")[2:], encoding="utf-16", stdout=[sink, CAPTURE]
    )
    assert sink.getvalue() == result.stdout == "é"
