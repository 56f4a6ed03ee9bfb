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
from cuprum import CAPTURE, INHERIT, File, Retry, cmd, shell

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
def test_a_file_that_can_seek_is_rewound(run, opener, header, listed):
    with opener() as file:
        file.write(header)
        run(FLAKY, stdout=[CAPTURE, file] if listed else file, retry=TWICE)
        file.write(header)
        file.seek(0)
        assert os.fsdecode(file.read()) == "header\ngood\nheader\n"


def test_so_is_a_descriptor_and_a_files_write_method(run):
    with open("out", "wb") as file, io.BytesIO() as memory:
        run(FLAKY, stdout=[file.fileno(), memory.write], retry=TWICE)
        assert Path("out").read_bytes() == memory.getvalue() == b"good\n"


def test_a_sink_that_cannot_be_rewound_is_refused(run):
    os.mkfifo("fifo")
    Path("old").write_text("old")
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb") as pipe, gzip.open("gz", "wb") as packed:
        with open("old", "r+b") as middle:
            hashed = [File("out", atomic=True), hashlib.sha256().update]
            for stdout in (hashed, pipe, writer, packed, middle, Path("fifo")):
                with pytest.raises(ValueError, match="retry cannot take a failed attempt's output"):
                    run(FLAKY, stdout=stdout, retry=TWICE)
        with cuprum.scope(retry=TWICE), pytest.raises(ValueError, match="retry cannot"):
            run(FLAKY, stdout=pipe)
    assert sorted(os.listdir()) == ["fifo", "gz", "old"] and Path("old").read_text() == "old"


def test_what_is_for_watching_gets_every_attempt(run, capfd):
    lines, errors = [], bytearray()
    with open("opened", "ab") as log:
        stdout = [CAPTURE, INHERIT, sys.stdout, log, File("named", append=True)]
        stderr = [errors.extend, Path("errors")]
        run(FLAKY, stdout=stdout, stderr=stderr, echo=True, on_line=lines.append, retry=TWICE)
    both = "a long failure\ngood\n"
    assert Path("opened").read_text() == Path("named").read_text() == both
    assert errors == Path("errors").read_bytes() == b"first\nsecond\n"
    assert sorted(lines) == ["a long failure", "first", "good", "second"]
    assert capfd.readouterr().out == "a long failure\n" * 3 + "good\n" * 3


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
