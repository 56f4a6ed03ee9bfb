"""Judges a finished run, and builds its Result."""

from cuprum._command.command import Command
from cuprum._command.secrets import Secret
from cuprum._core.state import Outcome
from cuprum._core.verdict import Verdict, verdict
from cuprum._engine.shared import SharedRun
from cuprum._options.settings import Settings
from cuprum._results.result import Result, StageResult
from cuprum._results.usage import described, usage_from
from cuprum._run.prepare import secrets_of


def judge(run: SharedRun) -> Verdict:
    return verdict(run.state, run.requests, sum(capture.dropped for capture in run.captures))


def record(run: SharedRun) -> Result:
    plan, state = run.plan, run.state
    kept, gaps = {}, {}
    for output, capture in zip(plan.outputs, run.captures, strict=True):
        head, tail = capture.ends()
        kept[output.stream, output.stage] = head + tail
        gaps[output.stream, output.stage] = len(head), capture.dropped
    stages = tuple(
        StageResult(
            argv=planned.shown,
            pid=stage.pid,
            returncode=stage.returncode,
            stderr_bytes=kept.get(("stderr", index), b""),
            terminated=stage.terminated,
            killed=stage.killed,
            usage=usage_from(run.ledger.of_stage(index)),
            _codec=plan.codec,
            _gap=gaps.get(("stderr", index), (0, 0)),
        )
        for index, (planned, stage) in enumerate(zip(plan.stages, state.stages, strict=True))
    )
    exited_at = run.finished_at if state.exited_at is None else state.exited_at
    started = [index for index, stage in enumerate(stages) if stage.pid is not None]
    return Result(
        **judge(run)._asdict(),
        stdout_bytes=kept.get(("stdout", len(stages) - 1), b""),
        stages=stages,
        failed_stage=state.failed_stage,
        started_at=run.started_at / 1e9,
        exited_at=exited_at / 1e9,
        duration=(exited_at - run.started_at) / 1e9,
        dropped=sum(capture.dropped for capture in run.captures),
        usage=usage_from(run.ledger.of_run(started)),
        tree=described(run.tree, plan.secrets) if run.tree else (),
        _codec=plan.codec,
        _gap=gaps.get(("stdout", len(stages) - 1), (0, 0)),
        _secrets=frozenset(map(Secret, frozenset(plan.secrets))),
    )


def skipped(commands: tuple[Command, ...], settings: Settings, now: int) -> Result:
    secrets = secrets_of(commands, settings)
    stages = tuple(StageResult(argv=command._shown(secrets)) for command in commands)
    return Result(outcome=Outcome.SKIPPED, stages=stages, started_at=now / 1e9, exited_at=now / 1e9)
