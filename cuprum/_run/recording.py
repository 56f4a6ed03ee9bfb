"""Builds the ``Result`` of a run that has ended, or that was skipped.

The output in a result comes from two places. A pipe's *capture* is what the supervisor has kept for
the result: everything, or only a head and a tail. Its *buffer* holds what readers, such as
``Process.lines``, have yet to read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cuprum._command.secrets import Secret, mask
from cuprum._core.backpressure import BACKLOG
from cuprum._core.cuts import drops_unasked
from cuprum._core.state import Outcome, State
from cuprum._core.usage import Ledger
from cuprum._core.verdict import Verdict
from cuprum._engine.shared import Buffer, Capture, SharedRun
from cuprum._results import failures
from cuprum._results.excerpt import KeptOutput
from cuprum._results.result import Result, StageResult, Usage, new_result, process_infos, usage_from
from cuprum._run.planning import PlannedRun, label_of

_Judge = Callable[[int], Verdict]
"""Returns the verdict, given how many bytes of output were not kept."""
_Fields = dict[str, Any]
"""Some fields of a ``Result`` or a ``StageResult``, by name."""
_NOTHING = KeptOutput(b"", 0, 0)
_NO_SECRETS = frozenset[Secret]()
"""Results share this, since even an empty set is a tenth of a result's memory."""


def record(
    planned: PlannedRun, shared: SharedRun, judge: _Judge, started_at: int, given: _Fields
) -> Result:
    """Build the result of a run from what the supervisor has published.

    ``started_at`` is on the engine's clock. ``given`` has the fields that only the caller knows.
    """
    plan, settings = planned.plan, planned.request.settings
    state, codec = shared.state, (settings.encoding, settings.errors)
    keeps_unread = planned.request.live and not settings.is_set("keep")
    stdout, stderrs, dropped, lost_unread = _NOTHING, {}, 0, False
    for output, capture, buffer in zip(plan.outputs, shared.captures, shared.buffers, strict=True):
        if keeps_unread and capture.dropped:
            kept = _with_unread_output(capture, buffer, settings.encoding)
        else:
            head, tail = capture.ends()
            kept = KeptOutput(head + tail, len(head), capture.dropped)
        dropped += kept.dropped
        if output.stream == "stdout":
            stdout = kept
            if planned.request.live and kept.dropped:
                positions = _first_unread(capture, buffer), _oldest_kept(buffer)
                lost_unread = drops_unasked(*positions, settings.is_set("keep"))
        else:
            stderrs[output.stage] = kept
    exited_at = shared.finished_at if state.exited_at is None else state.exited_at
    secrets = frozenset(planned.secrets)
    shown = _shown(planned, _codec=codec, _marks_gap=keeps_unread)
    details = partial(_details, shown, state, shared.ledger, stderrs)
    # Putting the details off saves time and costs memory, which pays only for the shortest runs.
    make = partial(new_result, _details=details) if shared.verdict else partial(Result, **details())
    return make(
        **judge(0 if plan.logged else dropped)._asdict(),
        **given,
        _stdout=stdout.data,
        _stdout_error=failures.stdout_dropped(stdout.dropped) if lost_unread else None,
        label=label_of(settings, secrets),
        failed_stage=state.failed_stage,
        started_at=started_at / 1e9,
        exited_at=exited_at / 1e9,
        duration=(exited_at - started_at) / 1e9,
        dropped=dropped,
        tree=process_infos(shared.tree, secrets) if shared.tree else (),
        _codec=codec,
        _gap=stdout[1:],
        _marks_gap=keeps_unread,
        _substituted=plan.policy.substituted,
        _secrets=frozenset(map(Secret, secrets)) or _NO_SECRETS,
        _clock=None if state.fired is None else state.fired.clock.value,
        _limit=None if state.exceeded is None else state.exceeded.limit,
    )


def _shown(planned: PlannedRun, **common: object) -> list[_Fields]:
    """What a result says of each stage whether it started or not: its arguments, and where.

    ``common`` has further fields, which are the same for all the stages.
    """
    return [
        {"argv": each.shown, "_via": each.via and mask(str(each.via), planned.secrets), **common}
        for each in planned.plan.stages
    ]


def _details(
    shown: list[_Fields], state: State, ledger: Ledger, stderrs: dict[int, KeptOutput]
) -> _Fields:
    """Build a result's ``stages`` and ``usage``. The result keeps these arguments, so they must
    hold no secret that it does not show, and no buffer."""
    stages, started = [], list[int]()
    for index, stage in enumerate(state.stages):
        # The ledger of resource usage numbers only the stages that are local processes.
        number = state.policy.processes.index(index) if stage.pid else -1
        started += [number] if stage.pid else []
        stderr = stderrs.get(index, _NOTHING)
        result = StageResult(
            **shown[index],
            pid=stage.pid or None,
            returncode=stage.returncode,
            stderr_bytes=stderr.data,
            terminated=stage.terminated,
            killed=stage.program_was_killed,
            usage=usage_from(ledger.of_stage(number)),
            _gap=stderr[1:],
        )
        stages.append(result)
    usage = Usage() if state.policy.remote else usage_from(ledger.of_run(started))
    return {"stages": tuple(stages), "usage": usage}


def _with_unread_output(capture: Capture, buffer: Buffer, encoding: str) -> KeptOutput:
    """The output to keep of a live process: its capture, with the tail widened to all unread bytes.

    By default we capture only the two ends of a live process's output. The caller did not ask for
    that limit, so it must not lose output that it has yet to see. Those bytes are still in the
    buffer, so this takes no more memory for a process that is read as it runs.
    """
    head, tail = capture.ends()
    total = len(head) + capture.dropped + len(tail)
    start = max(_first_unread(capture, buffer), _oldest_kept(buffer))
    if start < total - len(tail):
        tail = buffer.between(start, total)
    if len(head) + len(tail) < total and "\n".encode(encoding) == b"\n":
        # Joining two half lines would make one that was never printed.
        head = head[: head.rfind(b"\n") + 1 or None]
        tail = tail[tail.find(b"\n", 0, -1) + 1 :]
    return KeptOutput(head + tail, len(head), total - len(head) - len(tail))


def _first_unread(capture: Capture, buffer: Buffer) -> int:
    """The position of the first byte after the capture's head that some reader has yet to see."""
    read_up_to = min((cursor.needed for cursor in buffer.cursors), default=buffer.end)
    return max(read_up_to, len(capture.ends()[0]))


def _oldest_kept(buffer: Buffer) -> int:
    """The position of the oldest byte that a result may take from the buffer."""
    return max(buffer.start, buffer.end - BACKLOG)


def skipped(planned: PlannedRun, now: int) -> Result:
    """Build the result of a run that a dry run or a batch has left out."""
    return Result(
        outcome=Outcome.SKIPPED,
        stages=tuple(StageResult(**each) for each in _shown(planned)),
        label=label_of(planned.request.settings, planned.secrets),
        started_at=now / 1e9,
        exited_at=now / 1e9,
        _substituted=planned.plan.policy.substituted,
    )
