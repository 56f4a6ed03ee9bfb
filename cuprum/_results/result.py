"""What a run or a batch leaves behind. These are immutable values, which any thread may use."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from cuprum._command.display import describe, escape
from cuprum._command.secrets import Secret, mask, mask_arguments, reveal
from cuprum._core.batch import Reason
from cuprum._core.state import Outcome
from cuprum._core.usage import Figures, ProcessSample
from cuprum._results.excerpt import KeptOutput, excerpt, omission_note, secrets_shown

# A run's error in the form that its result keeps.


class PlainError(NamedTuple):
    """An exception as plain data, with its secrets masked and without its ``result``."""

    kind: type[Exception]
    message: str
    attributes: dict[str, Any]


class ErrorRecord:
    """What ``Result.error`` is made from.

    Our errors refer to their result. If the result held one, that cycle would keep all the output
    in memory until the next collection. So it holds the parts, and builds the error when asked.
    """

    def __init__(self, plain: PlainError, original: BaseException | None = None) -> None:
        """``original`` is an exception that is not the run's own, such as that of a sink."""
        self.plain = plain
        self._original = original

    def exception(self, result: object) -> BaseException:
        if self._original is not None:
            return self._original
        kind, message, attributes = self.plain
        if kind is OSError:
            return OSError(attributes["errno"], attributes["strerror"], attributes["filename"])
        error = kind(message)
        for name, value in {**attributes, "result": result}.items():
            setattr(error, name, value)
        return error

    def __reduce__(self) -> tuple[object, ...]:
        # A result always pickles. Another's exception may not, and may hold a secret.
        return ErrorRecord, (self.plain,)


# What a run used, and what its processes were doing. These are values, for any thread.

Wait: TypeAlias = Literal["input", "child", "pipe", "socket", "lock", "sleep"]


@dataclass(frozen=True)
class Usage:
    """What a run or a stage used, descendants included. A figure that is not known is None."""

    cpu_time: float | None = None
    """Seconds of user and system time."""
    peak_memory: int | None = None
    """Bytes: the peak of its largest process or, if that is more, the most that a sample under
    ``limits`` found in all of them together. It includes the clean pages of mapped files, which
    do not count towards a limit."""


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """One process of a run, at one moment."""

    pid: int
    parent: int
    name: str
    """The program's name. A process can choose its own, so escape it before you print it."""
    argv: tuple[str, ...] = field(repr=False)
    """With the run's secrets masked. Empty if it could not be read."""
    cpu_time: float
    """Its own seconds so far, without those of its children."""
    memory: int
    """Its resident bytes, with all the pages that it shares."""
    waiting_for: Wait | None
    """``"input"`` (the run's stdin or terminal), ``"child"``, ``"pipe"``, ``"socket"``, ``"lock"``
    or ``"sleep"``. None if it is running, or if that cannot be told."""


def usage_from(figures: Figures) -> Usage:
    cpu, peak = figures
    return Usage(None if cpu is None else cpu / 1e9, peak)


def process_infos(
    samples: Sequence[ProcessSample], secrets: Collection[str]
) -> tuple[ProcessInfo, ...]:
    """Turn samples into public records, with each parent followed by its descendants."""
    return tuple(
        ProcessInfo(
            pid=each.pid,
            parent=each.parent,
            name=mask(each.name, secrets),
            argv=mask_arguments(each.argv, secrets),
            cpu_time=each.counters.cpu / 1e9,
            memory=each.counters.resident,
            waiting_for=cast(Wait | None, each.waiting_for),
        )
        for each in _depth_first(samples)
    )


def _depth_first(samples: Sequence[ProcessSample]) -> list[ProcessSample]:
    pids, children = {each.pid for each in samples}, defaultdict(list)
    for each in samples:
        children[each.parent].append(each)
    stack = [each for each in reversed(samples) if each.parent not in pids]
    ordered = []
    while stack:
        ordered.append(stack.pop())
        stack += reversed(children.pop(ordered[-1].pid, []))
    return ordered


_UNKNOWN = Usage()


@dataclass(frozen=True, repr=False, kw_only=True)
class StageResult:
    """One stage of a run. A command is a pipeline of one stage."""

    argv: tuple[str, ...]
    """With secrets masked."""
    pid: int | None = None
    """None if it never started, is a :func:`transform`, or ran somewhere else."""
    returncode: int | None = None
    """Negative for a signal; None where there is none, or it cannot be known."""
    stderr_bytes: bytes = b""
    terminated: bool = False
    """Whether we told it to stop."""
    killed: bool = False
    """Whether we went on to kill it."""
    usage: Usage = _UNKNOWN
    """What it used, with its descendants."""
    _codec: tuple[str, str] = ("utf-8", "replace")
    _gap: tuple[int, int] = (0, 0)
    """Where in ``stderr_bytes`` output was dropped, and how much."""
    _marks_gap: bool = False

    @cached_property
    def stderr(self) -> str:
        return _decoded(self.stderr_bytes, self, self._codec[1])

    def __repr__(self) -> str:
        fate = " killed" if self.killed else " terminated" if self.terminated else ""
        return (
            f"<StageResult {describe([self.argv])} pid={self.pid} "
            f"returncode={self.returncode}{fate}>"
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """The record of one run. It is immutable, and it pickles."""

    outcome: Outcome
    returncode: int | None = None
    """The code of the stage to blame, or else of the main pipeline's last stage."""
    stages: tuple[StageResult, ...] = ()
    """The main pipeline's, and then the commands that :func:`as_file` put in."""
    label: str | None = None
    earlier: "tuple[Result, ...]" = ()
    """Under ``retry``, the failed attempts before this one."""
    failed_stage: int | None = None
    """The index of the stage to blame."""
    started_at: float = 0.0
    """Monotonic seconds."""
    exited_at: float = 0.0
    """When the last stage ended, or was given up on."""
    duration: float = 0.0
    """Seconds from the start to ``exited_at``, which leaves out the ``drain``."""
    truncated: bool = False
    """Output may be incomplete: a pipe was closed before its end, a background job that could
    write to it was stopped, or bytes were dropped."""
    dropped: int = 0
    """How many bytes were read and not kept."""
    late: bool = False
    """The run ended by itself, but after its deadline or after its waiter had given up."""
    survivors: tuple[int, ...] = ()
    """Pids that were signalled and could not be confirmed dead."""
    leftovers: tuple[int, ...] = ()
    """Pids of background jobs that were stopped after the stages had ended by themselves."""
    search_failed: bool = False
    """We could not look for the run's other processes in time, or could not tell whether an orphan
    was one of them, or a remote side did not confirm that its tree is gone. So ``survivors`` may
    miss some."""
    usage: Usage = _UNKNOWN
    """What all its processes used."""
    tree: tuple[ProcessInfo, ...] = ()
    """Its processes just before a timeout or a limit ended it, each parent before its children."""
    not_carried: tuple[str, ...] = ()
    """For a script of a :doc:`session <sessions>`, what it changed that the next script will not
    have as one bash would: ``"everything"``, ``"ulimit"`` or ``"DEBUG"``."""
    _codec: tuple[str, str] = ("utf-8", "replace")
    _stdout: bytes = b""
    _gap: tuple[int, int] = (0, 0)
    """Where in ``_stdout`` output was dropped, and how much."""
    _stdout_error: ErrorRecord | None = field(default=None, compare=False)
    """What asking for stdout raises, if we dropped some of it that nobody had read."""
    _marks_gap: bool = False
    """Whether ``stdout`` has a note at the gap, as it does if the caller did not ask for a cut."""
    _substituted: int = 0
    """How many of the last ``stages`` come from ``as_file``."""
    _secrets: frozenset[Secret] = field(default=frozenset(), compare=False)
    _error: ErrorRecord | None = field(default=None, compare=False)
    _start_time: float | None = field(default=None, compare=False)
    """Seconds since the epoch."""
    _clock: str | None = None
    _limit: str | None = None
    """These two name the clock that ran out, and the resource limit that was passed."""

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.SUCCEEDED

    @property
    def error(self) -> BaseException | None:
        """The exception that ``check=True`` would raise, or None.

        In a pickle, one that your own code raised becomes a :class:`CuprumError` that names it, or
        a plain ``OSError``.
        """
        return None if self._error is None else self._error.exception(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, without the output and with secrets masked.

        It has the keys of :ref:`the command line's report <report>`, except ``exit_code``.
        """
        return result_as_dict(self)

    @property
    def stdout_bytes(self) -> bytes:
        """The exact bytes; empty where not captured.

        If a live process had output dropped that nobody had read, and there was no ``keep``, this
        raises :class:`OutputLimitExceeded`. So do ``stdout`` and ``json``.
        """
        if self._stdout_error is not None:
            raise self._stdout_error.exception(self)
        return self._stdout

    @cached_property
    def stdout(self) -> str:
        """Decoded on first use."""
        return _decoded(self.stdout_bytes, self, self._codec[1])

    @cached_property
    def stderr(self) -> str:
        """Of all stages, in order."""
        return "".join(stage.stderr for stage in self.stages)

    @cached_property
    def stderr_bytes(self) -> bytes:
        return b"".join(stage.stderr_bytes for stage in self.stages)

    def excerpt(
        self, limit: int = 4000, stream: Literal["stdout", "stderr", "both"] = "stdout"
    ) -> str:
        """At most ``limit`` characters of the output, for a person or a model.

        Escape sequences are removed, a redrawn line is shown as it ended, and secrets are masked.
        Longer output gives its two ends, around a note of how much was left out.
        """
        stdout = [KeptOutput(self._stdout, *self._gap)]
        stderr = [KeptOutput(stage.stderr_bytes, *stage._gap) for stage in self.stages]
        choices = {"stdout": stdout, "stderr": stderr, "both": stdout + stderr}
        if stream not in choices:
            raise ValueError(f"stream must be 'stdout', 'stderr' or 'both', not {stream!r}")
        return excerpt(choices[stream], limit, self._codec[0], [*map(reveal, self._secrets)])

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets only the secrets that the output gives away anyway."""
        pipes = [KeptOutput(self._stdout, *self._gap)]
        pipes += [KeptOutput(stage.stderr_bytes, *stage._gap) for stage in self.stages]
        shown = secrets_shown(pipes, self._codec[0], [*map(reveal, self._secrets)])
        return {**vars(self), "_secrets": frozenset(map(Secret, shown))}

    def json(self) -> Any:
        """``stdout``, parsed."""
        import json

        try:
            return json.loads(self.stdout.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            if not self.truncated:
                raise
            message = f"the output was truncated, and is not JSON: {error.msg}"
            raise json.JSONDecodeError(message, error.doc, error.pos) from None

    def __repr__(self) -> str:
        notes = "".join(f" {name}" for name in ("truncated", "late") if getattr(self, name))
        label = "" if self.label is None else f"[{escape(self.label)}] "
        main = self.stages[: len(self.stages) - self._substituted]
        return (
            f"<Result {label}{self.outcome.name} {describe([stage.argv for stage in main])} "
            f"returncode={self.returncode} stdout={len(self._stdout)}B "
            f"duration={self.duration:.3f}s{notes}>"
        )


def partial_text(result: Result, stream: str) -> str:
    """What there is of a stream, for an error, which nobody expects to have all the output."""

    def decoded(errors: str) -> str:
        if stream == "stdout":
            return _decoded(result._stdout, result, errors)
        return "".join(_decoded(stage.stderr_bytes, stage, errors) for stage in result.stages)

    try:
        return decoded(result._codec[1])
    except UnicodeError:  # Undecodable output must not hide the error that it belongs to.
        return decoded("replace")


def _decoded(data: bytes, result: Result | StageResult, errors: str) -> str:
    (gap, dropped), codec = result._gap, (result._codec[0], errors)
    if not (dropped and result._marks_gap):
        return data.decode(*codec)
    head, tail = data[:gap].decode(*codec), data[gap:].decode(*codec)
    return head.removesuffix("\n") + omission_note(dropped) + tail


@dataclass(frozen=True, repr=False)
class Batch:
    """What :func:`run_many` returns."""

    results: tuple[Result, ...]
    """One per target, in input order; ``SKIPPED`` for one that never started."""
    reason: Reason
    """``"completed"``, or why it stopped early: ``"failure"`` if any was found, or ``"budget"``."""

    @property
    def ok(self) -> bool:
        """Whether every target ran and succeeded."""
        return all(result.ok for result in self.results)

    @property
    def failures(self) -> list[int]:
        """The input indices of the runs that did not succeed, other than those that the batch
        skipped or stopped."""
        fine = (Outcome.SUCCEEDED, Outcome.SKIPPED, Outcome.STOPPED)
        return [index for index, result in enumerate(self.results) if result.outcome not in fine]

    def __repr__(self) -> str:
        return f"<Batch {self.reason}: {len(self.results)} runs, {len(self.failures)} failed>"


# A result as plain data, for ``Result.to_dict``, ``--report`` and a durable run's directory.
#
# The last two are stored formats, so a key may be added here but never changes its meaning.


def result_as_dict(result: Any) -> dict[str, Any]:
    # Input that was sent while it ran may have added secrets since the arguments were masked.
    secrets = [reveal(each) for each in result._secrets]
    stages = [
        {
            "argv": [str(mask(word, secrets)) for word in stage.argv],
            "pid": stage.pid,
            "returncode": stage.returncode,
            "terminated": stage.terminated,
            "killed": stage.killed,
            "usage": {**vars(stage.usage)},
        }
        for stage in result.stages
    ]
    blamed = result.failed_stage
    deciding = stages[len(stages) - result._substituted - 1 if blamed is None else blamed]
    error = None
    if result._error is not None:
        kind, message, _ = result._error.plain
        error = {"type": kind.__name__, "message": message.partition("\n")[0]}
    return {
        "argv": [*deciding["argv"]],
        "pid": deciding["pid"],
        "label": result.label,
        "outcome": result.outcome.value,
        "ok": result.ok,
        "returncode": result.returncode,
        "error": error,
        "clock": result._clock,
        "limit": result._limit,
        "start_time": None if result._start_time is None else timestamp(result._start_time),
        "duration": result.duration,
        "terminated": any(stage.terminated for stage in result.stages),
        "killed": any(stage.killed for stage in result.stages),
        "late": result.late,
        "survivors": [*result.survivors],
        "leftovers": [*result.leftovers],
        "search_failed": result.search_failed,
        "truncated": result.truncated,
        "dropped": result.dropped,
        "usage": {**vars(result.usage)},
        "tree": [{**vars(process), "argv": [*process.argv]} for process in result.tree],
        "failed_stage": blamed,
        "stages": stages,
        "earlier": [result_as_dict(attempt) for attempt in result.earlier],
    }


def private_fields(result: Any) -> dict[str, Any]:
    """What a durable run stores beside those keys, so that the whole result can be rebuilt."""
    fields = {"substituted": result._substituted}
    fields["encoding"], fields["errors"] = result._codec
    if result._error is not None:
        kind, message, attributes = result._error.plain
        fields["error"] = {"type": kind.__name__, "message": message, "attributes": attributes}
    return fields


def timestamp(seconds_since_epoch: float) -> str:
    return datetime.fromtimestamp(seconds_since_epoch, UTC).isoformat(timespec="microseconds")
