"""``Result.error`` and ``Result.to_dict``."""

import errno
import gc
import json
import pickle
import threading
import weakref
from datetime import UTC, datetime

import pytest

import cuprum
from cuprum import Job, Limits, Retry, Secret, as_file, cmd, run_many_sync, run_sync, shell


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (shell("echo why >&2; exit 3"), {}),
        (["true"], {"timeout": 0}),
        (["no-such-program"], {}),
        (["true"], {"cwd": "/no/such/place"}),
    ],
)
def test_error_is_what_check_would_raise(target, options):
    with pytest.raises(cuprum.CuprumError) as caught:
        run_sync(target, **options)
    raised = caught.value
    (result,) = run_many_sync([Job(target, **options)], check=False).results
    for each in (result, raised.result, pickle.loads(pickle.dumps(result))):
        error = each.error
        assert (type(error), str(error), error.result) == (type(raised), str(raised), each)
        for name in ("returncode", "cmd", "stderr", "clock", "timeout", "errno", "filename"):
            assert getattr(error, name, None) == getattr(raised, name, None)


def test_there_is_no_error_without_a_failure():
    with cuprum.start(["sleep", 30]) as process:
        stopped = process.stop_sync()
    results = run_sync(["true"]), run_sync(["true"], dry_run=True), stopped
    assert [(each.error, each.to_dict()["error"]) for each in results] == [(None, None)] * 3


def test_looking_at_the_error_does_not_keep_the_output_in_memory():
    gc.disable()
    try:
        result = run_sync(["false"], check=False)
        assert result.error.returncode == 1
        reference = weakref.ref(result)
        del result
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("error", "stand_in"),
    [
        (ValueError("bad hunter22", threading.Lock()), cuprum.CuprumError),
        (OSError(errno.EACCES, "denied", "/hunter22"), PermissionError),
    ],
)
def test_the_callers_own_exception_is_kept_but_not_pickled(error, stand_in):
    def sink(data):
        raise error

    with cuprum.start(cmd("echo", Secret("hunter22")), stdout=sink) as process:
        with pytest.raises(type(error)):
            process.wait_sync()
    result = process.poll()
    assert result.error is error and b"hunter22" not in (data := pickle.dumps(result))
    assert type(pickle.loads(data).error) is stand_in and "***" in str(pickle.loads(data).error)
    assert type(error).__name__ in result.to_dict()["error"]["message"]


def test_to_dict_is_plain_masked_and_without_output():
    script = "cat $2 >/dev/null; echo abc | tr a-c A-C | tee /dev/stderr; exit 3"
    target = shell(script, Secret("hunter22"), as_file(cmd("true"))) | cmd("cat")
    before = datetime.now(UTC)
    result = run_sync(target, label="a", check=False, retry=Retry(2, 0), fail_fast=False)
    data = result.to_dict()
    assert json.loads(text := json.dumps(data)) == data
    assert "hunter22" not in text and "ABC" not in text and "ABC" in str(result.error)
    assert (data["outcome"], data["returncode"], data["label"]) == ("failed", 3, "a")
    assert (data["argv"][0], data["pid"]) == ("/bin/sh", result.stages[0].pid)
    assert [stage["returncode"] for stage in data["stages"]] == [3, 0, 0]
    assert data["error"] == {"type": "CommandFailed", "message": str(result.error).split("\n")[0]}
    times = [datetime.fromisoformat(each["start_time"]) for each in (*data["earlier"], data)]
    assert before <= times[0] < times[1] <= datetime.now(UTC)
    data["usage"].clear()
    assert result.to_dict()["usage"]


def test_to_dict_masks_a_secret_that_was_sent_later():
    with cuprum.start(shell("read a", "hunter22"), stdin=cuprum.PIPE, label="hunter22") as process:
        process.send_sync(Secret("hunter22") + "\n")
        assert "hunter22" not in json.dumps(process.wait_sync().to_dict())


def test_to_dict_names_the_limit_and_has_no_start_for_a_skipped_run():
    jobs = [Job(shell("sleep 30 & wait"), limits=Limits(processes=1)), ["true"]]
    first, second = (each.to_dict() for each in run_many_sync(jobs, limit=1, check=False).results)
    assert (first["limit"], first["error"]["type"]) == ("processes", "LimitExceeded")
    assert json.loads(json.dumps(first)) == first and first["tree"]
    assert (second["outcome"], second["start_time"], second["argv"]) == ("skipped", None, ["true"])
