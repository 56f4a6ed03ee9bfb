"""Builds the ``Result`` of a run that has ended, or that was skipped.

The output in a result comes from two places. A pipe's *capture* is what the supervisor has kept for
the result: everything, or only a head and a tail. Its *buffer* holds what readers, such as
``Process.lines``, have yet to read.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from cuprum._command.secrets import Secret, mask
from cuprum._core.backpressure import BACKLOG
from cuprum._core.cuts import drops_unasked
from cuprum._core.state import Outcome, State
from cuprum._core.usage import Ledger
from cuprum._core.verdict import Verdict
from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.shared import Buffer, Capture
from cuprum._results import failures
from cuprum._results.excerpt import KeptOutput
from cuprum._results.result import Result, StageResult, Usage, new_result, process_infos, usage_from
from cuprum._run.launcher import Launcher
from cuprum._run.planning import PlannedRun, label_of

_Judge = Callable[[int], Verdict]
"""Returns the verdict, given how many bytes of output were not kept."""
_Fields = dict[str, Any]
"""Some fields of a ``Result`` or a ``StageResult``, by name."""
_Kept = tuple[bytes, int, int]
"""A ``KeptOutput``, or a plain tuple of the same fields."""
Builder = Callable[[int, Sequence[_Kept], Ledger], Result]
"""Builds a run's result from the time of its last exit, what was kept of each output pipe, and its
accounts."""
_Ending = tuple[State, Sequence[_Kept], Ledger]
"""The final state of a run, what was kept of each output pipe, and the run's accounts."""
_NOTHING = KeptOutput(b"", 0, 0)
_NO_SECRETS = frozenset[Secret]()
"""Results share this, since even an empty set is a tenth of a result's memory."""


def record(launcher: Launcher, judge: _Judge, earlier: tuple[Result, ...]) -> Result:
    """Build the result of a run from what the supervisor has published."""
    shared, request = launcher.shared, launcher.planned.request
    plan, settings, state = shared.plan, request.settings, shared.state
    keeps_unread = request.live and not settings.is_set("keep")
    outputs, stdout_error = [], None
    for output, capture, buffer in zip(plan.outputs, shared.captures, shared.buffers, strict=True):
        if keeps_unread and capture.dropped:
            kept = _with_unread_output(capture, buffer, settings.encoding)
        else:
            head, tail = capture.ends()
            kept = KeptOutput(head + tail, len(head), capture.dropped)
        outputs.append(kept)
        if output.stream == "stdout" and request.live and kept.dropped:
            positions = _first_unread(capture, buffer), _oldest_kept(buffer)
            if drops_unasked(*positions, settings.is_set("keep")):
                stdout_error = failures.stdout_dropped(kept.dropped)
    dropped = sum(each.dropped for each in outputs)
    exited_at = shared.finished_at if state.exited_at is None else state.exited_at
    verdict = judge(0 if plan.logged else dropped)
    tree = process_infos(shared.tree, frozenset(launcher.planned.secrets))
    clock, limit = state.fired and state.fired.clock.value, state.exceeded and state.exceeded.limit
    more = {"earlier": earlier, "dropped": dropped, "tree": tree, "_clock": clock, "_limit": limit}
    build = builder(launcher, state, verdict, keeps_unread, **more, _stdout_error=stdout_error)
    return build(exited_at, outputs, shared.ledger)


def builder(
    launcher: Launcher, state: State, verdict: Verdict, marks_gap: bool = False, **more: Any
) -> Builder:
    """Begin the result of any run. ``more`` has the fields that only a supervised run needs.

    There are two steps, so that an unsupervised run can take this one while its process still runs.
    """
    plan, settings = launcher.planned.plan, launcher.planned.request.settings
    secrets, pids = frozenset(launcher.planned.secrets), [c.pid for c in launcher.launch.children]
    decoding = {"_codec": (settings.encoding, settings.errors), "_marks_gap": marks_gap}
    fields = {
        **verdict._asdict(),
        **decoding,
        "label": label_of(settings, secrets),
        "failed_stage": state.failed_stage,
        "started_at": launcher.started_at / 1e9,
        "_start_time": launcher.start_time,
        "_substituted": state.policy.substituted,
        "_secrets": frozenset(map(Secret, secrets)) if secrets else _NO_SECRETS,
    }
    result = new_result(fields | more)  # It is frozen, but nobody sees it until it is complete.

    def build(exited_at: int, outputs: Sequence[_Kept], ledger: Ledger) -> Result:
        stdout = outputs[0] if outputs and plan.outputs[0].stream == "stdout" else _NOTHING
        details = partial(_details, plan, secrets, (state, outputs, ledger), pids, decoding)
        # Putting the details off saves time and costs memory, which pays only for the shortest
        # runs. The result then keeps the plan, so it must not be one that has secrets.
        rest: _Fields = details() if more or secrets else {"_details": details}
        rest.update(exited_at=exited_at / 1e9, duration=(exited_at - launcher.started_at) / 1e9)
        vars(result).update(rest, _stdout=stdout[0], _gap=stdout[1:])
        return result

    return build


def _shown(stage: StagePlan, secrets: Collection[str]) -> _Fields:
    """What a result says of a stage whether it started or not: its arguments, and where."""
    return {"argv": stage.shown, "_via": stage.via and mask(str(stage.via), secrets)}


def _details(
    plan: Plan, secrets: frozenset[str], ending: _Ending, pids: list[int], decoding: _Fields
) -> _Fields:
    """Build a result's ``stages`` and ``usage``. ``pids`` has those of the stages that started."""
    (state, outputs, ledger), stages, started = ending, [], list[int]()
    stderrs = {o.stage: outputs[n] for n, o in enumerate(plan.outputs) if o.stream == "stderr"}
    for index, (stage, pid) in enumerate(zip_longest(state.stages, pids)):
        # The ledger of resource usage numbers only the stages that are local processes.
        number = state.policy.processes.index(index) if pid else -1
        started += [number] if pid else []
        stderr = stderrs.get(index, _NOTHING)
        result = StageResult(
            **_shown(plan.stages[index], secrets),
            **decoding,
            pid=pid or None,
            returncode=stage.returncode,
            stderr_bytes=stderr[0],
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
        stages=tuple(StageResult(**_shown(s, planned.secrets)) for s in planned.plan.stages),
        label=label_of(planned.request.settings, planned.secrets),
        started_at=now / 1e9,
        exited_at=now / 1e9,
        _substituted=planned.plan.policy.substituted,
    )
