"""Judges a finished run, and builds its Result."""

from cuprum._command.command import Command
from cuprum._command.composition import DataSource, flatten
from cuprum._command.secrets import Secret
from cuprum._core.state import Outcome
from cuprum._core.verdict import Verdict, verdict
from cuprum._engine.shared import SharedRun
from cuprum._options.settings import Settings
from cuprum._results.result import Result, StageResult
from cuprum._results.usage import described, usage_from
from cuprum._run.prepare import label_of, secrets_of


def judge(run: SharedRun) -> Verdict:
    dropped = sum(capture.dropped for capture in run.captures)
    return verdict(run.state, run.requests, dropped, run.committed)


def record(run: SharedRun, earlier: tuple[Result, ...]) -> Result:
    plan, state = run.plan, run.state
    processes = {stage: number for number, stage in enumerate(plan.processes)}
    kept, gaps = {}, {}
    for output, capture in zip(plan.outputs, run.captures, strict=True):
        head, tail = capture.ends()
        kept[output.stream, output.stage] = head + tail
        gaps[output.stream, output.stage] = len(head), capture.dropped
    stages = tuple(
        StageResult(
            argv=planned.shown,
            pid=stage.pid or None,
            returncode=stage.returncode,
            stderr_bytes=kept.get(("stderr", index), b""),
            terminated=stage.terminated,
            killed=stage.killed,
            usage=usage_from(run.ledger.of_stage(processes.get(index, -1))),
            _codec=plan.codec,
            _gap=gaps.get(("stderr", index), (0, 0)),
        )
        for index, (planned, stage) in enumerate(zip(plan.stages, state.stages, strict=True))
        if planned.listed
    )
    exited_at = run.finished_at if state.exited_at is None else state.exited_at
    started = [number for stage, number in processes.items() if state.stages[stage].pid]
    blamed, last = state.failed_stage, state.policy.last
    return Result(
        **judge(run)._asdict(),
        stdout_bytes=kept.get(("stdout", last), b""),
        stages=stages,
        label=plan.label,
        earlier=earlier,
        failed_stage=blamed if blamed is None or blamed < len(stages) else None,
        _substituted=len(stages) - last - 1,
        started_at=run.started_at / 1e9,
        exited_at=exited_at / 1e9,
        duration=(exited_at - run.started_at) / 1e9,
        dropped=sum(capture.dropped for capture in run.captures),
        usage=usage_from(run.ledger.of_run(started)),
        tree=described(run.tree, plan.secrets) if run.tree else (),
        _codec=plan.codec,
        _gap=gaps.get(("stdout", last), (0, 0)),
        _secrets=frozenset(map(Secret, frozenset(plan.secrets))),
    )


def skipped(commands: tuple[Command, ...], settings: Settings, now: int) -> Result:
    secrets = secrets_of(commands, settings)
    listed = [node.command for node in flatten(commands) if type(node.command) is not DataSource]
    return Result(
        outcome=Outcome.SKIPPED,
        stages=tuple(StageResult(argv=command._shown(secrets)) for command in listed),
        label=label_of(settings, secrets),
        started_at=now / 1e9,
        exited_at=now / 1e9,
        _substituted=len(listed) - len(commands),
    )
