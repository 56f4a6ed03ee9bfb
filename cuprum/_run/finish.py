"""Builds a Result from a finished job."""

from cuprum._command.command import Command
from cuprum._command.frozen import frozen
from cuprum._core.state import Outcome, Stage
from cuprum._core.verdict import Verdict
from cuprum._engine.shared import SharedRun
from cuprum._options.options import Settings
from cuprum._options.scope import current_scope
from cuprum._results.result import Result, StageResult
from cuprum._run.prepare import secrets_of


def record(job: SharedRun, settings: Settings, verdict: Verdict, started_at: int) -> Result:
    plan, state = job.plan, job.state
    stdout, stderr, dropped = b"", {}, 0
    for index, capture in job.captures.items():
        stream, stage = plan.sources[index]
        head, tail = capture.ends()
        dropped += capture.dropped
        if stream:
            stderr[stage] = head + tail
        else:
            stdout = head + tail
    codec = (settings.encoding, settings.errors)
    stages = []
    for index, ended in enumerate(state.stages):
        stages.append(_stage_result(plan.stages[index].shown, ended, stderr.get(index, b""), codec))
    exited_at = job.finished_at if state.exited_at is None else state.exited_at
    return _result(
        verdict, stages, state.failed_stage, stdout, dropped, started_at, exited_at, codec
    )


def skipped(commands: tuple[Command, ...], settings: Settings, now: int) -> Result:
    codec = (settings.encoding, settings.errors)
    secrets = secrets_of(commands, settings, current_scope.get())
    stages = [_stage_result(command._shown(secrets), Stage(), b"", codec) for command in commands]
    verdict = Verdict(Outcome.SKIPPED, None, False, False, ())
    return _result(verdict, stages, None, b"", 0, now, now, codec)


def _stage_result(
    argv: tuple[str, ...], stage: Stage, stderr: bytes, codec: tuple[str, str]
) -> StageResult:
    return frozen(
        StageResult,
        {
            "argv": argv,
            "pid": stage.pid,
            "returncode": stage.returncode,
            "stderr_bytes": stderr,
            "terminated": stage.terminated,
            "killed": stage.killed,
            "_codec": codec,
        },
    )


def _result(
    verdict: Verdict,
    stages: list[StageResult],
    failed_stage: int | None,
    stdout: bytes,
    dropped: int,
    started_at: int,
    exited_at: int,
    codec: tuple[str, str],
) -> Result:
    return frozen(
        Result,
        {
            "outcome": verdict.outcome,
            "returncode": verdict.returncode,
            "stdout_bytes": stdout,
            "stages": tuple(stages),
            "failed_stage": failed_stage,
            "started_at": started_at / 1e9,
            "exited_at": exited_at / 1e9,
            "duration": (exited_at - started_at) / 1e9,
            "truncated": verdict.truncated or dropped > 0,
            "dropped": dropped,
            "late": verdict.late,
            "survivors": verdict.survivors,
            "_codec": codec,
        },
    )
