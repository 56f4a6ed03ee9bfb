"""The directory is a stored format. Those in ``version_1`` are as cuprum 0.2 wrote them.

Never write them again: they stand for the directories that users have on their disks.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuprum
from cuprum import Outcome, RunLost, RunNotFound, attach
from cuprum._durable.directory import Directory
from cuprum._durable.logs import LogWriter, read_log

STORED = Path(__file__).with_name("version_1")


@pytest.fixture
def copy(tmp_path):
    path = shutil.copytree(STORED / "succeeded", tmp_path / "copy")
    return Path(path)


def edit(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))


def test_a_stored_success():
    result = attach(STORED / "succeeded").wait_sync()
    assert (result.ok, result.label, result.stdout) == (True, "greeting", "héllo ***\n")
    assert result.stages[0].argv == ("echo", "héllo", "***")
    stored = json.loads((STORED / "succeeded" / "result.json").read_text())["result"]
    stored["stages"][0]["via"] = None  # This key was added later.
    assert all(value == stored[key] for key, value in result.to_dict().items() if key in stored)


def test_a_stored_pipeline_that_was_retried_under_keep():
    run = attach(STORED / "failed")
    with pytest.raises(
        cuprum.CommandFailed, match=r"code 3 .*attempt 2.*\n  stderr \| two"
    ) as caught:
        run.wait_sync()
    assert caught.value.returncode == 3
    for result in (caught.value.result, *caught.value.result.earlier):
        assert (result.stdout, result.dropped) == ("1\n2\n99\n100\n", 281)
        assert [stage.stderr for stage in result.stages] == ["one\n", "two\n"]
    assert (run.read(), run.read(-4)) == (b"1\n2\n", b"100\n")
    assert run.read(stream="stderr") == b"one\ntwo\none\ntwo\n"


def test_a_stored_timeout():
    with pytest.raises(cuprum.TimeoutExpired) as caught:
        attach(STORED / "timed_out").wait_sync()
    error = caught.value
    assert (error.clock, error.timeout, error.stdout) == ("timeout", 3, "begun\n")
    assert [each.name for each in error.result.tree] == ["sleep"]


def test_a_stored_run_that_was_lost():
    run = attach(STORED / "lost")
    with pytest.raises(RunLost):
        run.poll()
    assert run.read() == b"begun\n"


def test_keys_and_errors_that_a_later_release_adds_are_passed_over(copy):
    def add(stored):
        stored["new"] = stored["result"]["new"] = stored["result"]["usage"]["new"] = 1
        stored["result"]["error"] = {"type": "Result", "message": "what", "attributes": {}}

    edit(copy / "run.json", lambda header: header.update(new=1))
    edit(copy / "result.json", add)
    result = attach(copy).poll()
    assert (result.outcome, type(result.error)) == (Outcome.SUCCEEDED, cuprum.CuprumError)


def test_a_newer_version_is_refused(copy):
    edit(copy / "run.json", lambda header: header.update(version=2))
    with pytest.raises(cuprum.CuprumError, match=r"version 2 of the format.*newer cuprum"):
        attach(copy)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 1}', '{"format":"cuprum-run","version":1}']
)
def test_a_directory_without_a_run_is_refused(copy, text):
    (copy / "run.json").write_text(text)
    os.utime(copy / "run.json", (0, 0))
    for path in (copy, copy / "missing", copy / "run.json", copy.parent):
        with pytest.raises(RunNotFound, match="holds no run"):
            attach(path)


@pytest.mark.parametrize(
    ("words", "damage"),
    [
        ("left no result", lambda path: (path / "result.json").unlink()),
        ("damaged", lambda path: os.truncate(path / "result.json", 100)),
        ("damaged", lambda path: edit(path / "result.json", lambda it: it["result"].clear())),
        ("another run", lambda path: shutil.copy(STORED / "failed" / "result.json", path)),
        ("cut short", lambda path: os.truncate(path / "stdout.log", 3)),
        ("deleted", lambda path: (path / "stdout.log").unlink()),
    ],
)
def test_a_damaged_directory_is_never_a_success(copy, words, damage):
    damage(copy)
    with pytest.raises(RunLost, match=words):
        attach(copy).poll()


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    head=st.integers(0, 6),
    tail=st.integers(0, 6),
    attempts=st.lists(st.lists(st.binary(max_size=8), max_size=7), min_size=1, max_size=3),
)
def test_a_log_keeps_the_ends_of_each_attempt_in_bounded_room(
    tmp_path_factory, head, tail, attempts
):
    path = tmp_path_factory.mktemp("log")
    directory = Directory(str(path))
    writer, everything, places = LogWriter(directory, "out", head, tail), b"", []
    try:
        for count, pieces in enumerate(attempts, 1):
            writer.begin_attempt()
            for piece in pieces:
                writer.write(piece)
                everything += piece
                assert sum(f.stat().st_size for f in path.iterdir()) <= count * (head + 2 * tail)
            places.append(writer.kept())
        for pieces, place in zip(attempts, places, strict=True):
            data = b"".join(pieces)
            ends = [data[:head], data[head:][-tail:] if tail else b""]
            ranges = place["head"], place["tail"]
            assert [read_log(directory, "out", at, end - at) for at, end in ranges] == ends
            assert place["dropped"] == len(data) - len(b"".join(ends))
        offset = 0
        while True:
            try:
                data = read_log(directory, "out", offset, None)
            except cuprum.OutputLimitExceeded as gap:
                assert gap.offset > offset
                offset = gap.offset
                continue
            assert everything[offset:].startswith(data)
            if not data:
                break
            offset += len(data)
    finally:
        writer._file.close()
        directory.close()
