"""``Result``, ``Batch`` and the values inside them, and their conversion to plain data.

All of them are immutable, so any thread may use them. A few properties cache what they decode. Two
threads may both compute such a value, which is harmless, since they get equal answers.

Where output was dropped, a result keeps the start and the end of the stream as one ``bytes``. The
*gap* is the place where the two meet.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal, TypeAlias, cast

from cuprum._command.display import describe, escape
from cuprum._command.secrets import Secret, mask, mask_arguments, reveal
from cuprum._core.batch import Reason
from cuprum._core.state import Outcome
from cuprum._core.usage import Figures, ProcessSample
from cuprum._results.excerpt import KeptOutput, excerpt, omission_note, secrets_shown


class ErrorRecord:
    """A run's error, in the form in which its result keeps it. ``Result.error`` is made from this.

    Our exceptions refer to their result. If the result referred to its exception too, that cycle
    would keep all the output in memory until the next garbage collection. So the result holds the
    parts of the exception, and builds it when asked.
    """

    def __init__(
        self, kind: type[Exception], message: str, attributes: Any, original: Any = None
    ) -> None:
        """The message and the attributes have their secrets masked, and ``result`` is left out.

        ``original`` is given for an exception that we did not build, such as one from a sink. That
        exception is handed back as it is, and the parts replace it only in a pickle.
        """
        self.parts = kind, message, attributes
        self._original: BaseException | None = original

    def exception(self, result: object) -> BaseException:
        """The original exception if there is one, or else a new one that refers to ``result``."""
        if self._original is not None:
            return self._original
        kind, message, attributes = self.parts
        if kind is OSError:
            return OSError(attributes["errno"], attributes["strerror"], attributes["filename"])
        return kind(message, **attributes | {"result": result})

    def __reduce__(self) -> tuple[object, ...]:
        # The original is left out. A result must always pickle, and an exception from other code
        # may not, or may hold a secret that nobody has masked.
        return ErrorRecord, self.parts


Wait: TypeAlias = Literal["input", "child", "pipe", "socket", "lock", "sleep"]


@dataclass(frozen=True)
class Usage:
    """The CPU time and memory that a run or a stage used, with all its descendants.

    A figure is None if it is not known.
    """

    cpu_time: float | None = None
    """The user and system CPU time, in seconds."""
    peak_memory: int | None = None
    """The peak memory of the largest process, in bytes. With ``limits``, cuprum also measures all
    the processes together from time to time, and gives the highest total if that is more. The
    figure includes unmodified pages of mapped files, although those do not count towards a
    limit."""


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A snapshot of one process of a run, from :meth:`Process.tree` or :attr:`Result.tree`."""

    pid: int
    """The process id."""
    parent: int
    """The process id of its parent."""
    name: str
    """The program's name. A process can choose its own, so escape it before you print it."""
    argv: tuple[str, ...] = field(repr=False)
    """Its arguments, with the run's secrets masked. Empty if they could not be read."""
    cpu_time: float
    """The seconds of CPU that it has used so far, without those of its children."""
    memory: int
    """Its resident memory in bytes, including all the pages that it shares with other processes."""
    waiting_for: Wait | None
    """What the process is waiting for: ``"input"`` (from the run's stdin or terminal), ``"child"``,
    ``"pipe"``, ``"socket"``, ``"lock"`` or ``"sleep"``. None if it is running, or if cuprum cannot
    tell."""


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


class _OnDemand:
    """The default of a field that the result of a run works out only when it is first read.

    Few callers look at ``stages`` or ``usage``, and building them takes a twentieth of a short run.
    The result of a durable run puts off reading a long log in the same way.
    Once a result has its own value for the field, Python no longer comes here.
    """

    def __init__(self, name: str, default: object) -> None:
        self._name, self._default = name, default

    def __get__(self, result: object, owner: type) -> object:
        if result is None:
            return self._default
        # Threads may race to get here. Each stores its values before it removes ``_details``.
        if details := vars(result).get("_details"):
            vars(result).update(details())
            vars(result).pop("_details", None)
        return vars(result)[self._name]


@dataclass(frozen=True, repr=False, kw_only=True)
class StageResult:
    """What happened to one stage of a run. A run of a single command has one stage."""

    argv: tuple[str, ...]
    """The program and its arguments, with secrets masked."""
    pid: int | None = None
    """The process id. None if the stage never started, is a :func:`transform`, or ran through a
    :class:`Via`."""
    returncode: int | None = None
    """The exit code, or minus the number of the signal that ended the stage. None if it has no
    code, or the code cannot be known."""
    stderr_bytes: bytes = cast(Any, _OnDemand("stderr_bytes", b""))
    """The captured stderr of this stage, as bytes."""
    terminated: bool = False
    """True if cuprum told the stage to stop."""
    killed: bool = False
    """True if cuprum then had to kill the stage."""
    usage: Usage = _UNKNOWN
    """The :class:`Usage` of the stage and its descendants."""
    _codec: tuple[str, str] = ("utf-8", "replace")
    _gap: tuple[int, int] = (0, 0)
    """Where in ``stderr_bytes`` output was dropped, and how much."""
    _marks_gap: bool = False
    """Whether ``stderr`` has a note at the gap. See ``Result._marks_gap``."""
    _via: str | None = None
    """What messages call the ``Via`` through which it ran, with secrets masked."""

    @cached_property
    def stderr(self) -> str:
        """The captured stderr of this stage, as text."""
        return _decoded(self.stderr_bytes, self, self._codec[1])

    def __getstate__(self) -> dict[str, Any]:
        return {"stderr_bytes": self.stderr_bytes, **vars(self)}

    def __repr__(self) -> str:
        fate = " killed" if self.killed else " terminated" if self.terminated else ""
        command = describe([self.argv])
        return f"<StageResult {command} pid={self.pid} returncode={self.returncode}{fate}>"


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """What happened in one run, with its output. A result is immutable, and can be pickled."""

    outcome: Outcome
    """How the run ended, as an :class:`Outcome`."""
    returncode: int | None = None
    """The exit code of the stage that ``failed_stage`` names. If there is no such stage, it is the
    exit code of the main pipeline's last stage."""
    stages: tuple[StageResult, ...] = cast(Any, _OnDemand("stages", ()))
    """A :class:`StageResult` for each stage of the main pipeline, and then for each command that
    was given to :func:`as_file`."""
    label: str | None = None
    """The run's ``label`` option, or None."""
    earlier: "tuple[Result, ...]" = ()
    """With ``retry``, the results of the failed attempts before this one."""
    failed_stage: int | None = None
    """The index in ``stages`` of the stage that made the run fail, or None."""
    started_at: float = 0.0
    """When the run started, in seconds on the monotonic clock."""
    exited_at: float = 0.0
    """When the last stage ended, or cuprum gave up waiting for it, on the same clock."""
    duration: float = 0.0
    """The seconds from ``started_at`` to ``exited_at``. This leaves out the ``drain``
    afterwards."""
    truncated: bool = False
    """True if some output may be missing. That is so if cuprum closed a pipe before its end,
    stopped a background job that could write to the pipe, or dropped some bytes."""
    dropped: int = 0
    """How many bytes of output cuprum read but did not keep."""
    late: bool = False
    """True if the run ended by itself, but only after its deadline, or after your program had
    stopped waiting for it."""
    survivors: tuple[int, ...] = ()
    """The pids of processes that cuprum tried to stop, but could not confirm to be dead."""
    leftovers: tuple[int, ...] = ()
    """The pids of background jobs that cuprum stopped after the stages had ended by themselves."""
    search_failed: bool = False
    """True if ``survivors`` may be incomplete. Either cuprum could not search for the run's other
    processes in time, or it could not tell whether an orphaned process belonged to the run, or a
    remote machine did not confirm that the run's processes had gone."""
    usage: Usage = cast(Any, _OnDemand("usage", _UNKNOWN))  # noqa: RUF009
    """The :class:`Usage` of all the run's processes."""
    tree: tuple[ProcessInfo, ...] = ()
    """If a timeout or a limit ended the run, a :class:`ProcessInfo` for each process that it had
    just before. Each parent comes before its children."""
    not_carried: tuple[str, ...] = ()
    """For a script in a :doc:`shell session <sessions>`, the changes that could not be passed on
    exactly to the next script: ``"everything"``, ``"ulimit"`` or ``"DEBUG"``. :ref:`The details
    <sessions-details>` explain each of these."""
    _codec: tuple[str, str] = ("utf-8", "replace")
    _stdout: bytes = cast(Any, _OnDemand("_stdout", b""))
    _gap: tuple[int, int] = (0, 0)
    """Where in ``_stdout`` output was dropped, and how much."""
    _stdout_error: ErrorRecord | None = field(default=None, compare=False)
    """The error that reading ``stdout`` raises, if we dropped output that nobody had read."""
    _marks_gap: bool = False
    """Whether the text of ``stdout`` has a note at the gap, which says how much is missing. The
    note is for a caller who did not ask for output to be dropped, and so would not expect a gap."""
    _substituted: int = 0
    """How many of the last ``stages`` come from ``as_file``."""
    _secrets: frozenset[Secret] = field(default=frozenset(), compare=False)
    """The run's secrets, for ``excerpt`` and ``to_dict`` to mask."""
    _error: ErrorRecord | None = field(default=None, compare=False)
    _start_time: float | None = field(default=None, compare=False)
    """When the run started, in seconds since the epoch."""
    _clock: str | None = None
    """The name of the clock that ran out, as in ``TimeoutExpired.clock``."""
    _limit: str | None = None
    """The name of the resource limit that was passed, as in ``LimitExceeded.limit``."""

    @property
    def ok(self) -> bool:
        """True if the outcome is ``SUCCEEDED``."""
        return self.outcome is Outcome.SUCCEEDED

    @property
    def error(self) -> BaseException | None:
        """The exception that ``check=True`` would raise, or None.

        An exception that your own code raised does not survive when the result is pickled. It is
        replaced by a :class:`CuprumError` that names it, or by a plain ``OSError``.
        """
        return None if self._error is None else self._error.exception(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a dictionary for JSON, without the output and with secrets masked.

        It has the keys of :ref:`the command line's report <report>`, except ``exit_code``.
        """
        # ``--report`` and a durable run's directory store this. So a key may be added here, but
        # must never change its meaning.
        #
        # Input that was sent while it ran may have added secrets since the arguments were masked.
        secrets = [reveal(each) for each in self._secrets]
        stages: list[dict[str, Any]] = [
            {
                "argv": [str(mask(word, secrets)) for word in stage.argv],
                "via": stage._via and str(mask(stage._via, secrets)),
                "pid": stage.pid,
                "returncode": stage.returncode,
                "terminated": stage.terminated,
                "killed": stage.killed,
                "usage": {**vars(stage.usage)},
            }
            for stage in self.stages
        ]
        blamed = self.failed_stage
        # The top-level ``argv`` and ``pid`` are those of the stage to blame, or else of the main
        # pipeline's last stage.
        deciding = stages[len(stages) - self._substituted - 1 if blamed is None else blamed]
        error = None
        if self._error is not None:
            kind, message, _ = self._error.parts
            error = {"type": kind.__name__, "message": message.partition("\n")[0]}
        return {
            "argv": [*deciding["argv"]],
            "via": deciding["via"],
            "pid": deciding["pid"],
            "label": self.label,
            "outcome": self.outcome.value,
            "ok": self.ok,
            "returncode": self.returncode,
            "error": error,
            "clock": self._clock,
            "limit": self._limit,
            "start_time": None if self._start_time is None else timestamp(self._start_time),
            "duration": self.duration,
            "terminated": any(stage.terminated for stage in self.stages),
            "killed": any(stage.killed for stage in self.stages),
            "late": self.late,
            "survivors": [*self.survivors],
            "leftovers": [*self.leftovers],
            "search_failed": self.search_failed,
            "truncated": self.truncated,
            "dropped": self.dropped,
            "usage": {**vars(self.usage)},
            "tree": [{**vars(process), "argv": [*process.argv]} for process in self.tree],
            "failed_stage": blamed,
            "stages": stages,
            "earlier": [attempt.to_dict() for attempt in self.earlier],
        }

    @property
    def stdout_bytes(self) -> bytes:
        """The captured stdout, exactly as it was written. It is empty if stdout was not captured.

        cuprum may have dropped output of a :class:`Process` that nobody had read. Unless you asked
        for that with ``keep``, this attribute then raises :class:`OutputLimitExceeded`, and so do
        ``stdout`` and ``json()``.
        """
        if self._stdout_error is not None:
            raise self._stdout_error.exception(self)
        return self._stdout

    @cached_property
    def stdout(self) -> str:
        """The captured stdout as text. It is decoded on first use."""
        return _decoded(self.stdout_bytes, self, self._codec[1])

    @cached_property
    def stderr(self) -> str:
        """The captured stderr of all stages, in order, as text."""
        return "".join(stage.stderr for stage in self.stages)

    @cached_property
    def stderr_bytes(self) -> bytes:
        """The captured stderr of all stages, in order, as bytes."""
        return b"".join(stage.stderr_bytes for stage in self.stages)

    def excerpt(
        self, limit: int = 4000, stream: Literal["stdout", "stderr", "both"] = "stdout"
    ) -> str:
        """Return at most ``limit`` characters of the output, to show to a person or an AI model.

        Escape sequences are removed, and secrets are masked. A line that was redrawn, such as a
        progress bar, is shown in its last state. If the output is too long, you get its start and
        its end, with a note that says how much was left out.
        """
        stdout = [KeptOutput(self._stdout, *self._gap)]
        stderr = [KeptOutput(stage.stderr_bytes, *stage._gap) for stage in self.stages]
        choices = {"stdout": stdout, "stderr": stderr, "both": stdout + stderr}
        if stream not in choices:
            raise ValueError(f"stream must be 'stdout', 'stderr' or 'both', not {stream!r}")
        return excerpt(choices[stream], limit, self._codec[0], [*map(reveal, self._secrets)])

    def __getstate__(self) -> dict[str, Any]:
        """Leave out of a pickle each secret that does not occur in the output.

        ``excerpt`` needs the others in order to mask them, and the output gives those away anyway.
        """
        pipes = [KeptOutput(self._stdout, *self._gap)]
        pipes += [KeptOutput(stage.stderr_bytes, *stage._gap) for stage in self.stages]
        shown = secrets_shown(pipes, self._codec[0], [*map(reveal, self._secrets)])
        return {**vars(self), "_secrets": frozenset(map(Secret, shown))}

    def json(self) -> Any:
        """Parse ``stdout`` as JSON, and return the value."""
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
        size = f"stdout={len(self._stdout)}B " if "_stdout" in vars(self) else ""
        facts = f"returncode={self.returncode} {size}duration={self.duration:.3f}s{notes}"
        return f"<Result {label}{self.outcome.name} {describe([s.argv for s in main])} {facts}>"


# CPython lets the instances of a class share their attributes' names, which halves a result's
# memory. It learns the names from the first instances, so one of those has to be made as usual.
Result(outcome=Outcome.SKIPPED)


def new_result(fields: dict[str, Any]) -> Result:
    """Make a result quickly. A frozen class's constructor sets each field by a slow call.

    In place of ``stages`` and ``usage``, a result may have ``_details``. That function returns them
    by name, and is called when either is first read.
    """
    result = object.__new__(Result)
    vars(result).update(fields)
    return result


def partial_text(result: Result, stream: str) -> str:
    """The captured stdout or stderr as text, for the attribute of an exception.

    Unlike ``Result.stdout``, this does not raise if output was dropped or cannot be decoded. Nobody
    expects an exception to hold all the output.
    """

    def decoded(errors: str) -> str:
        if stream == "stdout":
            return _decoded(result._stdout, result, errors)
        return "".join(_decoded(stage.stderr_bytes, stage, errors) for stage in result.stages)

    try:
        return decoded(result._codec[1])
    except UnicodeError:  # Undecodable output must not hide the error that it belongs to.
        return decoded("replace")


def _decoded(data: bytes, result: Result | StageResult, errors: str) -> str:
    """Decode a stream of ``result``, with a note at the gap if the result calls for one."""
    (gap, dropped), codec = result._gap, (result._codec[0], errors)
    if not (dropped and result._marks_gap):
        return data.decode(*codec)
    head, tail = data[:gap].decode(*codec), data[gap:].decode(*codec)
    return head.removesuffix("\n") + omission_note(dropped) + tail


@dataclass(frozen=True, repr=False)
class Batch:
    """The results of a call of :func:`run_many`."""

    results: tuple[Result, ...]
    """A :class:`Result` for each target, in the order in which you gave them. A target that never
    started has the outcome ``SKIPPED``."""
    reason: Reason
    """``"completed"``, unless the batch stopped early. Then it is ``"failure"`` if any run failed,
    and otherwise ``"budget"``, which means that time ran out."""

    @property
    def ok(self) -> bool:
        """True if every target ran and succeeded."""
        return all(result.ok for result in self.results)

    @property
    def failures(self) -> list[int]:
        """The indexes in ``results`` of the runs that did not succeed. Runs that the batch skipped
        or stopped are left out."""
        fine = (Outcome.SUCCEEDED, Outcome.SKIPPED, Outcome.STOPPED)
        return [index for index, result in enumerate(self.results) if result.outcome not in fine]

    def __repr__(self) -> str:
        return f"<Batch {self.reason}: {len(self.results)} runs, {len(self.failures)} failed>"


def private_fields(result: Any) -> dict[str, Any]:
    """What a durable run stores on top of ``Result.to_dict``, so that the result can be rebuilt."""
    fields = {"substituted": result._substituted}
    fields["encoding"], fields["errors"] = result._codec
    if result._error is not None:
        kind, message, attributes = result._error.parts
        fields["error"] = {"type": kind.__name__, "message": message, "attributes": attributes}
    return fields


def timestamp(seconds_since_epoch: float) -> str:
    return datetime.fromtimestamp(seconds_since_epoch, UTC).isoformat(timespec="microseconds")
