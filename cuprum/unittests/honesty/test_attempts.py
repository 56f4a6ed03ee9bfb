"""The attempt that succeeds has all the input, and its output follows no other's."""

import gzip
import hashlib
import io
import os
import sys
import tempfile
from pathlib import Path

import pytest

import cuprum
from cuprum import CAPTURE, INHERIT, STDOUT, File, Retry, cmd, shell
from cuprum.testing import Script
from cuprum.unittests.support import alive, written

TWICE = Retry(2, backoff=0)
FLAKY = shell(
    "if [ -e tried ]; then echo good; echo second >&2; "
    "else touch tried; echo a long failure; echo first >&2; exit 1; fi"
)


@pytest.mark.parametrize("listed", [False, True], ids=["alone", "in a list"])
@pytest.mark.parametrize(
    ("opener", "header"),
    [
        (lambda: open("out", "w+b"), b"header\n"),  # noqa: SIM115
        (lambda: open("out", "w+"), "header\n"),  # noqa: SIM115
        (lambda: tempfile.NamedTemporaryFile(dir="."), b"header\n"),  # noqa: SIM115
        (io.BytesIO, b"header\n"),
        (io.StringIO, "header\n"),
    ],
    ids=["binary", "text", "temporary", "BytesIO", "StringIO"],
)
def test_an_open_file_gets_the_last_attempt_alone(run, opener, header, listed):
    with opener() as file:
        file.write(header)
        run(FLAKY, stdout=[CAPTURE, file] if listed else file, retry=TWICE)
        file.write(header)
        file.seek(0)
        assert os.fsdecode(file.read()) == "header\ngood\nheader\n"


def test_so_do_a_descriptor_and_a_files_write_method(run):
    with open("out", "wb") as file, io.BytesIO() as memory:
        run(FLAKY, stdout=[file.fileno(), memory.write], retry=TWICE)
        assert Path("out").read_bytes() == memory.getvalue() == b"good\n"


def test_so_does_every_other_place_that_gets_only_stdout(run, via):
    Path("named").write_text("header\n")
    digest, (reader, writer) = hashlib.sha256(), os.pipe()
    with open(reader, "rb") as pipe:
        with open("opened", "ab") as log, gzip.open("gz", "wb") as packed, open(writer, "wb"):
            stdout = [File("named", append=True), log, packed, digest.update, writer]
            run(FLAKY, stdout=stdout, retry=TWICE, via=via)
        assert pipe.read() == Path("opened").read_bytes() == b"good\n"
    assert Path("named").read_text() == "header\ngood\n"
    assert gzip.decompress(Path("gz").read_bytes()) == b"good\n"
    assert digest.digest() == hashlib.sha256(b"good\n").digest()


def test_the_last_attempt_is_passed_on_even_if_it_failed(run):
    asked, count = [], shell("echo x >>tries; wc -l <tries; exit 1")

    def twice(result):
        asked.append(result.error.returncode)
        return len(asked) < 2

    retry = Retry(5, backoff=0, when=twice)
    assert not run(count, stdout=File("out", append=True), retry=retry, check=False).ok
    assert (Path("out").read_text().split(), asked) == (["2"], [1, 1])


def test_a_log_gets_every_attempt(run, capfd):
    lines, errors = [], bytearray()
    stdout, stderr = [CAPTURE, INHERIT, sys.stdout], [errors.extend, Path("errors")]
    run(FLAKY, stdout=stdout, stderr=stderr, echo=True, on_line=lines.append, retry=TWICE)
    assert errors == Path("errors").read_bytes() == b"first\nsecond\n"
    assert sorted(lines) == ["a long failure", "first", "good", "second"]
    assert capfd.readouterr().out == "a long failure\n" * 3 + "good\n" * 3


@pytest.mark.parametrize("stdout", [Path("log"), File("log", append=True), [Path("log"), CAPTURE]])
@pytest.mark.parametrize("merged_by", ["the run", "the command"])
def test_a_file_that_also_gets_stderr_is_a_log(run, stdout, merged_by):
    if merged_by == "the run":
        run(FLAKY, stdout=stdout, stderr=STDOUT, retry=TWICE)
    else:
        run(FLAKY.replace(stderr=STDOUT), stdout=stdout, retry=TWICE)
    assert Path("log").read_text() == "a long failure\nfirst\ngood\nsecond\n"


def test_so_is_an_open_file_that_is_given_for_both(run):
    with open("log", "wb") as log:
        run(FLAKY, stdout=log, stderr=log, retry=TWICE)
    assert sorted(Path("log").read_text().splitlines()) == [
        "a long failure",
        "first",
        "good",
        "second",
    ]


LEAVES_A_DAEMON = shell("""
    if [ -e daemon ]; then
        grep -s '^State:.[^Z]' "/proc/$(cat daemon)/status"; exit 0
    fi
    mkfifo up; setsid sh -c 'echo $$ >daemon; echo >up; exec sleep 30' >/dev/null 2>&1 &
    cat up; exit 1
""")


@pytest.mark.parametrize("options", [{}, {"leftovers": "keep"}])
def test_an_attempt_starts_only_once_the_last_ones_daemon_is_gone(run, via, options):
    result = run(LEAVES_A_DAEMON, retry=TWICE, via=via, drain=0.05, **options)
    assert result.earlier and result.stdout == "" and not alive(*written(Path("daemon")))


def test_no_attempt_follows_one_that_could_not_be_killed(cuprum_world):
    cuprum_world.on("job", script=Script().unkillable().hang())
    with pytest.raises(cuprum.TimeoutExpired, match="could not be confirmed dead"):
        cuprum.run_sync(["job"], timeout=1, retry=TWICE)
    assert len(cuprum_world.calls) == 1


def test_a_log_of_errors_starts_empty_and_keeps_every_attempt(run):
    Path("errors").write_text("from yesterday")
    run(FLAKY, stdout=Path("out"), stderr=Path("errors"), retry=TWICE)
    assert (Path("out").read_text(), Path("errors").read_text()) == ("good\n", "first\nsecond\n")


def test_passed_files_are_rewound_and_a_passed_pipe_is_refused(run):
    Path("in").write_text("data")
    with open("in", "rb") as source, open("out", "wb") as out:
        numbers = source.fileno(), out.fileno()
        script = "cat <&{} >&{}; [ -e tried ] || ! touch tried".format(*numbers)
        assert run(cmd("bash", "-c", script, pass_fds=numbers), retry=TWICE).earlier
    assert Path("out").read_text() == "data"
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"), pytest.raises(ValueError, match="pass_fds"):
        run(["true"], pass_fds=[reader], retry=TWICE)
