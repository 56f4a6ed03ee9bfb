"""Judges a finished run, and builds its Result."""

from collections import defaultdict

from cuprum._command.command import Command
from cuprum._command.composition import flatten
from cuprum._command.secrets import Secret
from cuprum._core.backpressure import BACKLOG
from cuprum._core.state import Outcome
from cuprum._core.verdict import Verdict, verdict
from cuprum._engine.buffer import Buffer, Capture
from cuprum._engine.plan import Plan
from cuprum._engine.shared import SharedRun
from cuprum._options.settings import Settings
from cuprum._results.excerpt import Kept
from cuprum._results.result import Result, StageResult
from cuprum._results.usage import described, usage_from
from cuprum._run.prepare import label_of, secrets_of


def judge(run: SharedRun, dropped: int = 0) -> Verdict:
    return verdict(run.state, run.requests, dropped, run.committed, run.left_a_writer)


def _kept(plan: Plan, capture: Capture, buffer: Buffer) -> Kept:
    """What the result holds of one pipe."""
    head, tail = capture.ends()
    if not plan.keeps_unread or not capture.dropped:
        return Kept(head + tail, len(head), capture.dropped)
    # Our own default must not cost the caller output that it has yet to see. That is still in the
    # buffer, so a process that is read as it runs needs no more memory for this.
    total = len(head) + capture.dropped + len(tail)
    read_up_to = min((cursor.needed for cursor in buffer.cursors), default=total)
    start = max(read_up_to, buffer.start, total - BACKLOG, len(head))
    if start < total - len(tail):
        tail = buffer.between(start, total)
    if len(head) + len(tail) < total and "\n".encode(plan.codec[0]) == b"\n":
        # Joining two half lines would make one that was never printed.
        head = head[: head.rfind(b"\n") + 1 or None]
        tail = tail[tail.find(b"\n", 0, -1) + 1 :]
    return Kept(head + tail, len(head), total - len(head) - len(tail))


def record(run: SharedRun, earlier: tuple[Result, ...]) -> Result:
    plan, state = run.plan, run.state
    processes = {stage: number for number, stage in enumerate(plan.processes)}
    kept: dict[tuple[str, int], Kept] = defaultdict(lambda: Kept(b"", 0, 0))
    for output, capture, buffer in zip(plan.outputs, run.captures, run.buffers, strict=True):
        kept[output.stream, output.stage] = _kept(plan, capture, buffer)
    dropped = sum(each.dropped for each in kept.values())
    stages = tuple(
        StageResult(
            argv=planned.shown,
            pid=stage.pid or None,
            returncode=stage.returncode,
            stderr_bytes=kept["stderr", index].data,
            terminated=stage.terminated,
            killed=stage.killed,
            usage=usage_from(run.ledger.of_stage(processes.get(index, -1))),
            _codec=plan.codec,
            _gap=kept["stderr", index][1:],
            _marks_gap=plan.keeps_unread,
        )
        for index, (planned, stage) in enumerate(zip(plan.stages, state.stages, strict=True))
    )
    exited_at = run.finished_at if state.exited_at is None else state.exited_at
    started = [number for stage, number in processes.items() if state.stages[stage].pid]
    blamed, last = state.failed_stage, state.policy.last
    return Result(
        **judge(run, dropped)._asdict(),
        stdout_bytes=kept["stdout", last].data,
        stages=stages,
        label=plan.label,
        earlier=earlier,
        failed_stage=blamed,
        _substituted=len(stages) - last - 1,
        started_at=run.started_at / 1e9,
        exited_at=exited_at / 1e9,
        duration=(exited_at - run.started_at) / 1e9,
        dropped=dropped,
        usage=usage_from(run.ledger.of_run(started)),
        tree=described(run.tree, plan.secrets) if run.tree else (),
        _codec=plan.codec,
        _gap=kept["stdout", last][1:],
        _marks_gap=plan.keeps_unread,
        _secrets=frozenset(map(Secret, frozenset(plan.secrets))),
    )


def skipped(commands: tuple[Command, ...], settings: Settings, now: int) -> Result:
    secrets = secrets_of(commands, settings)
    listed = [node.command for node in flatten(commands)]
    return Result(
        outcome=Outcome.SKIPPED,
        stages=tuple(StageResult(argv=command._shown(secrets)) for command in listed),
        label=label_of(settings, secrets),
        started_at=now / 1e9,
        exited_at=now / 1e9,
        _substituted=len(listed) - len(commands),
    )
