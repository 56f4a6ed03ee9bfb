"""Scopes, events, secrets, logs and spans."""

import inspect
import logging
import pickle
import threading
import traceback

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import cuprum
from cuprum import CommandFailed, Keep, ProgramNotAllowed, Secret, cmd, run_sync, scope, shell
from cuprum._command.secrets import mask
from cuprum.events import Finished
from cuprum.otel import SpanObserver
from cuprum.testing import Script
from cuprum.unittests.support import SOON, run_host


def attempt(run, target, **options):
    with pytest.raises(cuprum.CuprumError) as caught:
        run(target, **options)
    return caught.value


def test_allow_compares_paths_and_only_narrows(tmp_path):
    (impostor := tmp_path / "echo").write_text("#!/bin/sh\n")
    impostor.chmod(0o755)
    with scope(allow=["echo", "sh", "not-installed"]):
        assert run_sync(cmd("/usr/bin/../bin/echo") | shell("true"), fail_fast=False).ok
        assert isinstance(attempt(run_sync, ["echo"], env={"PATH": tmp_path}), ProgramNotAllowed)
        with scope(allow=["echo", "true"]):
            assert run_sync(["echo"]).ok
            for target in (["true"], shell("true"), cmd("echo") | cmd("cat")):
                error = attempt(run_sync, target)
                assert isinstance(error, ProgramNotAllowed) and error.result.stages[0].pid is None
    with pytest.raises(TypeError, match="allow"), scope(allow="git"):
        pass


def test_events_of_a_timeout(run, seen):
    error = attempt(run, shell("trap '' TERM; exec sleep 30"), timeout=SOON, grace=0.05)
    started, told, killed, exited, finished = seen
    pid = error.result.stages[0].pid
    assert (started.pid, started.stage, started.argv[0]) == (pid, 0, "/bin/sh")
    assert (told.signal, killed.signal, exited.returncode, finished.result) == (
        15,
        9,
        -9,
        error.result,
    )
    assert len({event.run_id for event in seen}) == 1
    assert [event.time for event in seen] == sorted(event.time for event in seen)
    with pytest.raises(AttributeError):
        started.pid = 1


def test_an_observer_runs_on_the_callers_side_and_cannot_harm_the_run(run, caplog, seen):
    threads = set()

    def broken(event):
        threads.add(threading.current_thread())
        raise ZeroDivisionError

    with scope(observe=broken):
        assert run(["true"]).ok
    assert threads == {threading.current_thread()} and len(seen) == 3
    assert caplog.text.count("ZeroDivisionError\n") >= 3


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    observer = SpanObserver(provider, record_args=True)
    with scope(observe=observer), provider.get_tracer("test").start_as_current_span("parent"):
        yield exporter.get_finished_spans
    assert not observer._spans and not observer._exits


def test_a_secret_reaches_the_child_and_nobody_else(run, caplog, seen, spans):
    caplog.set_level(logging.DEBUG, "cuprum")
    script = 'echo "$1 $TOKEN" | tee /dev/stderr; exit 1'
    target = shell(
        script, Secret("hunter2"), "--key=hunter2", env={"TOKEN": Secret(b"it's\nme-too")}
    )
    error = attempt(run, target)
    assert error.stdout == "hunter2 it's\nme-too\n"
    shown = [
        *map(repr, [target, target | target, error, error.cmd]),
        *map(repr, [error.result, error.result.stages, seen]),
        *[str(target), caplog.text, "".join(traceback.format_exception(error))],
        str(pickle.loads(pickle.dumps(error))),
        *(span.to_json() for span in spans()),
    ]  # fmt: skip
    assert [text for text in shown if "hunter2" in text or "me-too" in text] == []
    assert "stderr | *** ***" in str(error)


@pytest.mark.parametrize("keep", [Keep(tail=12), Keep(head=12), Keep(12, 12)])
def test_a_secret_that_keep_cut_in_two_is_not_quoted(keep):
    target = shell('printf "$1--$1" >&2; exit 1', Secret("ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    message = str(attempt(run_sync, target, keep=keep))
    assert "ABC" not in message and "XYZ" not in message


def test_secrets_that_overlap():
    assert mask("xabcdx aaa", ["abc", "bcd", "aa", ""]) == "x***x ***"


def test_a_child_can_neither_forge_a_line_nor_drive_the_terminal(caplog):
    caplog.set_level(logging.DEBUG, "cuprum")
    nasty = "a\nWARNING forged\r\x1b[2J\x9b\u2028\u202e %s"
    with pytest.raises(CommandFailed) as caught:
        run_sync(shell('printf %s "$1" >&2; exit 1', nasty))
    assert len(caplog.records) == 2 and all(r.getMessage().isprintable() for r in caplog.records)
    first, *quoted = str(caught.value).split("\n")
    assert first.isprintable() and all(line.isprintable() and line[9] == "|" for line in quoted)


@pytest.mark.parametrize(
    ("script", "warnings"),
    [
        (Script(), []),
        (Script().hang(), ["timed out"]),
        (Script().ignore_stop().hang(), ["timed out", "SIGKILL"]),
        (Script().unkillable().hang(), ["timed out", "SIGKILL", "survivors", "pipe closed"]),
        (Script().hold_pipes(), ["background jobs", "pipe closed"]),
    ],
)
def test_what_is_logged(cuprum_world, caplog, seen, script, warnings):
    caplog.set_level(logging.DEBUG, "cuprum")
    cuprum_world.on("job", script=script)
    cuprum.run_many_sync([["job"]], timeout=1, check=False)
    levels = [record.levelname for record in caplog.records]
    assert levels == ["DEBUG", *["WARNING"] * len(warnings), "DEBUG"]
    assert all(
        word in r.getMessage() for word, r in zip(warnings, caplog.records[1:], strict=False)
    )
    assert {(record.name, record.run_id) for record in caplog.records} == {
        ("cuprum", seen[0].run_id)
    }


def test_logging_is_silent_until_configured():
    code = """
        import logging
        print(run_sync(shell('sleep 30 & true'), drain=0.01, leftovers='group').truncated)
    """
    assert run_host(code) == ["True"]


def test_spans_follow_the_cli_conventions(run, spans):
    result = run(cmd("/bin/echo", b"\xff") | shell("cat; exit 3"), check=False)
    first, second = spans()
    assert (first.name, first.kind, first.status.status_code) == (
        "echo",
        SpanKind.CLIENT,
        StatusCode.UNSET,
    )
    assert {name: value for name, value in first.attributes.items() if "cuprum" not in name} == {
        "process.executable.name": "echo",
        "process.command_args": ("/bin/echo", "\ufffd"),
        "process.pid": result.stages[0].pid,
        "process.exit.code": 0,
    }
    assert (second.attributes["process.exit.code"], second.attributes["error.type"]) == (
        3,
        "failed",
    )
    assert second.status.status_code is StatusCode.ERROR
    assert first.parent.span_id == second.parent.span_id and first.start_time < second.end_time


def test_spans_and_log_records_carry_the_usage(cuprum_world, spans, caplog):
    caplog.set_level(logging.DEBUG, "cuprum")
    run_sync(Script().use_memory(5000).work(2).command())
    (span,), record = spans(), caplog.records[-1]
    assert [span.attributes[f"cuprum.{name}"] for name in ("cpu_time", "peak_memory")] == [2, 5000]
    assert (record.cpu_time, record.peak_memory) == (2, 5000)
    assert record.getMessage().endswith("2.000s of CPU, 5.0 kB at most")


def test_a_limit_is_logged_as_such(cuprum_world, caplog):
    attempt(run_sync, Script().use_memory(9).hang().command(), limits=cuprum.Limits(memory=8))
    assert ["passed its limit on memory" in each for each in caplog.messages] == [True]


def test_no_span_calls_a_timeout_or_a_missing_program_fine(spans):
    attempt(run_sync, shell("trap 'exit 0' TERM; sleep 30 & wait"), timeout=SOON)
    attempt(run_sync, ["no-such-program"])
    assert [span.attributes["error.type"] for span in spans()] == ["timed_out", "spawn_failed"]


def test_an_observer_that_raises_while_it_holds_its_callers_frame_does_no_harm(caplog):
    def observe(event):
        caller = inspect.currentframe().f_back
        raise ValueError(caller.f_code.co_name)

    with scope(observe=observe):
        assert cuprum.run_sync(["echo", "fine"]).stdout == "fine\n"
    assert sum("has an observer that failed" in each for each in caplog.messages) == 3


def test_ctrl_c_in_an_observer_reaches_the_caller():
    def observe(event):
        if isinstance(event, Finished):
            raise KeyboardInterrupt

    with scope(observe=observe), pytest.raises(KeyboardInterrupt):
        cuprum.run_sync(["true"])
